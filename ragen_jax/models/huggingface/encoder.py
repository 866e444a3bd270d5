"""Reads a sentence encoder of the BERT family, such as all-MiniLM-L6-v2."""

from pathlib import Path

import jax.numpy as jnp
import tokenizers

from ragen_jax.errors import InputError
from ragen_jax.models.encoder import SentenceEncoder
from ragen_jax.models.huggingface.fields import Fields
from ragen_jax.models.huggingface.files import locate_model, read_json, unusable
from ragen_jax.models.huggingface.weights import read_tensors
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.text.wordpiece import build_wordpiece

_LIKE = "like sentence-transformers/all-MiniLM-L6-v2"
_BERT = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def load_encoder(path: str, setting: str) -> SentenceEncoder:
    """From a folder or a hub id. An error names the `setting` that gave it."""
    try:
        return _read(locate_model(path))
    except InputError as error:
        raise InputError(str(error).replace("model.path", setting)) from error


def _read(folder: Path) -> SentenceEncoder:
    fields = Fields(folder / "config.json", read_json(folder / "config.json"))
    for name, value in _BERT.items():
        if fields.get(name, value) != value:
            raise fields.unsupported(name, _LIKE)
    backend = Tokenizer.load(folder).backend
    if not (
        isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
        and isinstance(backend.model, tokenizers.models.WordPiece)
        and len(backend.encode("")) == 2
    ):
        raise unusable(folder, f"does not have BERT's WordPiece tokenizer. Choose a model {_LIKE}.")

    width, inner = fields.count("hidden_size"), fields.count("intermediate_size")
    if width % (heads := fields.count("num_attention_heads")):
        raise fields.invalid("num_attention_heads", f"a divisor of hidden_size={width}")
    tables = {
        "word_embeddings.weight": (
            fields.count("vocab_size", least=backend.get_vocab_size()),
            width,
        ),
        "position_embeddings.weight": (fields.count("max_position_embeddings", least=3), width),
        "token_type_embeddings.weight": (fields.count("type_vocab_size", 2), width),
        "LayerNorm.weight": (width,),
        "LayerNorm.bias": (width,),
    }
    modules = {
        **{f"attention.self.{name}": (width, width) for name in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
        "output.LayerNorm": (width,),
    }
    layer = {f"{name}.weight": shape for name, shape in modules.items()}
    layer |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    layers = [
        read_tensors(folder, f"encoder.layer.{index}.", layer)
        for index in range(fields.count("num_hidden_layers"))
    ]
    return SentenceEncoder(
        embeddings={
            k: jnp.asarray(x) for k, x in read_tensors(folder, "embeddings.", tables).items()
        },
        layers={name: jnp.stack([x[name] for x in layers]) for name in layer},
        tokenizer=build_wordpiece(backend),
        heads=heads,
        epsilon=fields.number("layer_norm_eps", 1e-12),
    )
