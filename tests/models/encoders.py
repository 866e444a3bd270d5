"""A small sentence encoder with random weights, saved as transformers would."""

import json
import string

import numpy as np
import safetensors.numpy
from tokenizers import BertWordPieceTokenizer

WIDTH, INNER = 8, 12
PIECES = ["goal", "go", "##al", "down", "right", "##ight", "left", "up", "holes", "中", "ᄒ", "σ"]


def save_encoder(folder, **changes):
    letters = [*string.ascii_lowercase[:-1], *string.digits]  # a word with a z is unknown
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *PIECES, *letters, *";,|[]"]
    pieces += [f"##{x}" for x in letters]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    config = {
        "model_type": "bert",
        "vocab_size": len(pieces),
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": 24,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))

    tables = {"word": len(pieces), "position": 24, "token_type": 2}
    shapes = {f"embeddings.{k}_embeddings.weight": (n, WIDTH) for k, n in tables.items()}
    square = [f"attention.{x}" for x in ("self.query", "self.key", "self.value", "output.dense")]
    modules = dict.fromkeys(square, (WIDTH, WIDTH))
    modules |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    modules |= dict.fromkeys(["attention.output.LayerNorm", "output.LayerNorm"], (WIDTH,))
    modules = {f"encoder.layer.0.{name}": shape for name, shape in modules.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=x).astype(np.float32) for name, x in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder)
