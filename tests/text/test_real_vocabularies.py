"""The device BPE at full size, on the vocabularies that the models' makers publish."""

import base64
import importlib.metadata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from ragen_jax.text.codec import check_codec
from ragen_jax.text.tokenizer import Tokenizer, byte_symbols

pytestmark = pytest.mark.full

RANK_FILES = {
    "llama3": ("llama-models", "llama_models/llama3/tokenizer.model"),
    "qwen": ("dashscope", "dashscope/resources/qwen.tiktoken"),
}


def model_from_ranks(package, name):
    """In a tiktoken file any two tokens merge if they spell a third, at that token's rank."""
    try:
        path = importlib.metadata.distribution(package).locate_file(name)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs `pip install --no-deps {package}`")
    symbols = byte_symbols()
    vocab = {
        "".join(symbols[byte] for byte in base64.b64decode(token)): int(rank)
        for token, rank in map(str.split, path.read_text().splitlines())
    }
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.get)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))


def smollm2():
    for name in ("tokenizer.json", "tokenizer_config.json"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Tokenizer.load(Path(path).parent)


@pytest.mark.parametrize("family", ["smollm2", "llama3", "qwen"])
def test_device_ids_equal_the_library(
    family, finish_tokenizer, codec_of, device_ids, random_texts, environment_texts
):
    if family == "smollm2":
        tokenizer = smollm2()
    else:
        tokenizer = finish_tokenizer(model_from_ranks(*RANK_FILES[family]), family)
    codec = codec_of(tokenizer)
    assert codec.host_tokenizer is None
    words = [token.decode() for token in tokenizer.token_bytes if token.isascii()]
    vocabulary = [" ".join(words[start::2000])[:300] for start in range(256)]
    for samples in (random_texts(1), vocabulary, environment_texts):
        for sample, ids in zip(samples, device_ids(tokenizer, samples), strict=True):
            assert ids == tokenizer.encode_plain(sample), repr(sample)
    if family == "smollm2":
        check_codec(codec, tokenizer, 0, "Play.", environment_texts, enable_think=True)
