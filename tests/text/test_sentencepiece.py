"""Gemma's kind of tokenizer on the device, and the trie that finds its many added tokens."""

import json
import random

import jax
import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken

from ragen_jax.text.codec import Codec
from ragen_jax.text.span import stack_rows
from ragen_jax.text.tokenizer import Tokenizer
from tests.text.gemma import TAGS


def mixtures(fragments, count=500):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randint(0, 6))) for _ in range(count)]


def test_runs_tags_and_unknown_characters_equal_the_library(small_tokenizer, device_ids):
    tokenizer = small_tokenizer("gemma")
    runs = [blank * count for blank in "\n\t ▁" for count in (1, 2, 3, 13)]
    tags = [*TAGS, "<unused1>", "<unused17>", "<unused", "<", "<end_of_turn>", "<0x41>"]
    samples = mixtures([*runs, *tags, "the", "a", "🙂", "\x04", "Ж", "é", "中"])
    samples += ["\n" * 320, "▁" * 100, " " * 320]
    for sample, ids in zip(samples, device_ids(tokenizer, samples), strict=True):
        assert ids == tokenizer.encode_plain(sample), repr(sample)


def test_replies_are_spelt_as_the_library_decodes_them(small_tokenizer, codec_of, rows):
    tokenizer = small_tokenizer("gemma")
    ids = [[id_] for id_ in range(tokenizer.size)]
    ids.append(tokenizer.encode(" a▁▁▁b🙂\x04\n\n<b><end_of_turn>"))
    spelt = rows(jax.jit(Codec.decode)(codec_of(tokenizer), stack_rows(ids)))
    expected = tokenizer.backend.decode_batch(ids, skip_special_tokens=True)
    assert [bytes(row).decode(errors="replace") for row in spelt] == expected
    assert expected[-1] == " a   b🙂\x04\n\n<b>"


def test_the_leftmost_and_longest_added_token_wins(small_tokenizer, device_ids):
    base = small_tokenizer("gpt2")
    backend = tokenizers.Tokenizer.from_str(base.backend.to_str())
    overlapping = "aa", "aaa", "ab", "bab", "abbba", "im_", "é中"
    backend.add_tokens([AddedToken(token, normalized=False) for token in overlapping])
    tokenizer = Tokenizer(backend, base.settings)
    samples = mixtures(["a", "aa", "b", "bb", "ab", "<|im_end|>", "im_", "é", "中", " "])
    for sample, ids in zip(samples, device_ids(tokenizer, samples), strict=True):
        assert ids == tokenizer.encode_plain(sample), repr(sample)


def merge_bytes(description):
    description["model"]["vocab"]["<0xF0><0x9F>"] = 9000
    description["model"]["merges"].append(["<0xF0>", "<0x9F>"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x["model"].update(byte_fallback=False), "cannot fall back"),
        (lambda x: x["model"]["vocab"].pop("<0x04>"), "cannot fall back"),
        (lambda x: x["model"].update(ignore_merges=True), "ignore_merges"),
        (lambda x: x["pre_tokenizer"].update(pattern={"String": "▁"}), "pre-tokenizer"),
        (lambda x: [token.update(normalized=True) for token in x["added_tokens"]], "normalizer"),
        (merge_bytes, "merges the bytes"),
    ],
)
def test_what_the_device_would_get_wrong_runs_on_the_host(
    change, reason, small_tokenizer, codec_of
):
    base = small_tokenizer("gemma")
    change(description := json.loads(base.backend.to_str()))
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), base.settings)
    with pytest.warns(UserWarning, match=f"on the host.*{reason}"):
        assert codec_of(tokenizer).tables is None


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_it_lowers_with_no_callback(platform, small_tokenizer, codec_of):
    inputs = codec_of(small_tokenizer("gemma")), stack_rows([b"a b"], np.uint8)
    lowered = jax.jit(Codec.encode).trace(*inputs).lower(lowering_platforms=(platform,))
    assert "callback" not in lowered.as_text()
