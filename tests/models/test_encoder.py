"""The sentence encoder, against tokenizers and transformers."""

import random

import jax
import numpy as np
import pytest
import tokenizers

from ragen_jax.errors import InputError
from ragen_jax.models.huggingface import locate_model
from ragen_jax.models.huggingface.encoder import load_encoder
from ragen_jax.text.span import stack_rows, take, to_list
from tests.models.encoders import save_encoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "",
    "goal down 2 right 1; holes none;\nDown || Right",
    "First search for a mug, then heat it in the microwave and put it on the table.",
    "  Café ÉTÉ naïve\tΣ 한국어 中文 … “quoted” 🙂 zigzag [CLS] ##al a\u200bb\x00c\u00a0d",
    "a" * 100 + " " + "a" * 101 + " goalight",
    "go, " * 200,
]


def as_text(texts):
    return stack_rows(texts, np.uint8)


def assert_tokenizes_alike(folder, encoder, capacity):
    reference = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    reference.no_padding()
    reference.enable_truncation(capacity)
    reference.encode_special_tokens = True
    rng, parts = random.Random(0), [*"".join(TEXTS[1:4]), "goal", "right", " ", " "]
    texts = [*TEXTS, *("".join(rng.choices(parts, k=40)) for _ in range(100))]
    texts = [x.encode() for x in texts]
    texts += [rng.randbytes(60) for _ in range(50)]  # a policy can end within a character
    found = jax.jit(jax.vmap(lambda x: encoder.tokenizer.encode(x, capacity)))(as_text(texts))
    for index, text in enumerate(texts):
        read = "".join(x for x in text.decode(errors="replace") if ord(x) < 0x30000)
        assert to_list(take(found, index)) == reference.encode(read).ids, text


def test_its_tokens_are_those_of_tokenizers(tmp_path):
    assert_tokenizes_alike(tmp_path, load_encoder(save_encoder(tmp_path), "it"), 128)


@pytest.mark.full
def test_minilm_has_the_tokens_and_embeddings_of_transformers():
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder, encoder = locate_model(MINILM), load_encoder(MINILM, "it")
    assert_tokenizes_alike(folder, encoder, 256)
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * inputs.attention_mask[..., None]).sum(1))
    embed = jax.jit(jax.vmap(type(encoder).embed, (None, 0)))
    found = embed(encoder, as_text([x.encode() for x in TEXTS]))
    print("Largest difference:", np.abs(found - expected.numpy()).max())
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mpnet"}, "model_type='mpnet'.*all-MiniLM-L6-v2"),
        ({"num_hidden_layers": 2}, "lacks the tensor encoder.layer.1"),
        ({"num_attention_heads": 3}, "a divisor of hidden_size"),
        ({"intermediate_size": 5}, r"intermediate.dense.weight of shape \(12, 8\)"),
    ],
)
def test_another_kind_of_model_is_refused_by_its_setting(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"^strata.encoder: .*{message}"):
        load_encoder(save_encoder(tmp_path, **changes), "strata.encoder")
