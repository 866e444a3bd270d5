"""The device BPE at full size, on the vocabularies that the models' makers publish."""

import base64
import importlib.metadata

import pytest
import tokenizers

from ragen_jax.models.huggingface import locate_model
from ragen_jax.text.codec import check_codec
from ragen_jax.text.tokenizer import Tokenizer, byte_symbols
from tests.text.gemma import in_gemmas_format

pytestmark = pytest.mark.full

ON_THE_HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
RANK_FILES = {
    "llama3": ("llama-models", "llama_models/llama3/tokenizer.model"),
    "qwen": ("dashscope", "dashscope/resources/qwen.tiktoken"),
}


def ranked_tokens(package, name):
    try:
        path = importlib.metadata.distribution(package).locate_file(name)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs `pip install --no-deps {package}`")
    return [base64.b64decode(line.split()[0]) for line in path.read_text().splitlines()]


def merges_of(vocab):
    """In a tiktoken file any two tokens merge if they spell a third, at that token's rank."""
    return [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def model_from_ranks(package, name):
    symbols, tokens = byte_symbols(), ranked_tokens(package, name)
    vocab = {"".join(symbols[byte] for byte in token): rank for rank, token in enumerate(tokens)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges_of(vocab)))


def qwen_in_gemmas_format():
    """Gemma's own vocabulary is gated. This one has thousands of added tokens too."""
    texts = (token.decode(errors="ignore") for token in ranked_tokens(*RANK_FILES["qwen"]))
    vocab = dict.fromkeys(text.replace(" ", "▁") for text in texts if text)
    return in_gemmas_format(vocab, merges_of(vocab), unused=6300)


@pytest.mark.parametrize("family", [*ON_THE_HUB, *RANK_FILES, "gemma"])
def test_device_ids_equal_the_library(
    family, finish_tokenizer, codec_of, device_ids, random_texts, environment_texts
):
    if family in ON_THE_HUB:
        tokenizer = Tokenizer.load(locate_model(ON_THE_HUB[family], weights=False))
    elif family == "gemma":
        tokenizer = qwen_in_gemmas_format()
    else:
        tokenizer = finish_tokenizer(model_from_ranks(*RANK_FILES[family]), family)
    codec = codec_of(tokenizer)
    assert codec.host_tokenizer is None
    words = [token.decode() for token in tokenizer.token_bytes if token.isascii()]
    vocabulary = [" ".join(words[start::2000])[:300] for start in range(256)]
    for samples in (random_texts(1), vocabulary, environment_texts):
        for sample, ids in zip(samples, device_ids(tokenizer, samples), strict=True):
            assert ids == tokenizer.encode_plain(sample), repr(sample)
    if family not in RANK_FILES:
        check_codec(codec, tokenizer, 0, "Play.", environment_texts, enable_think=True)
