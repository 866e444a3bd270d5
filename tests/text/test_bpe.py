import json

import jax
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from ragen_jax.text.codec import Codec, build_codec, check_codec
from ragen_jax.text.pair_table import MISSING, build_pair_table, look_up
from ragen_jax.text.span import stack_rows
from ragen_jax.text.tokenizer import Tokenizer, byte_symbols

# For a few rows, optimising the program costs more than it saves.
encode = jax.jit(Codec.encode)


def texts(*strings):
    return stack_rows([string.encode() for string in strings], np.uint8)


def tiny_model(words, merges, first_id=256):
    vocab = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    vocab |= {f"unused{id_}": id_ for id_ in range(256, first_id)}
    vocab |= {word: first_id + index for index, word in enumerate(words)}
    return tokenizers.Tokenizer(models.BPE(vocab, merges))


def test_device_ids_equal_the_library(tokenizer, codec_of, device_ids, random_texts):
    assert codec_of(tokenizer).host_tokenizer is None
    for seed in (0, 1):
        samples = random_texts(seed)
        samples[:3] = ["a" * 320, " " * 319 + "a", "1234567" * 45]
        for sample, ids in zip(samples, device_ids(tokenizer, samples), strict=True):
            assert ids == tokenizer.encode_plain(sample), repr(sample)


def test_special_tokens_stay_text_and_added_tokens_do_not(small_tokenizer, device_ids):
    tokenizer = small_tokenizer("qwen")
    [ids] = device_ids(tokenizer, ["<think><|im_end|>"])
    assert ids[0] == tokenizer.backend.token_to_id("<think>")
    assert tokenizer.backend.token_to_id("<|im_end|>") not in ids
    assert tokenizer.decode(ids) == "<think><|im_end|>"


@pytest.mark.parametrize(("family", "expected"), [("gpt2", ["a", "bc"]), ("llama3", ["abc"])])
def test_a_word_that_merges_cannot_reach_needs_ignore_merges(
    family, expected, finish_tokenizer, codec_of, rows
):
    # Ids above 65,536, whose pairs do not fit one 32-bit key.
    model = tiny_model(
        ["bc", "ab", "abc", "bcbc"], [("b", "c"), ("a", "b"), ("ab", "c"), ("bc", "bc")], 70_000
    )
    tokenizer = finish_tokenizer(model, family)
    found = rows(encode(codec_of(tokenizer), texts("abc", "abcbc")))
    assert [[model.id_to_token(id_) for id_ in ids] for ids in found] == [expected, ["a", "bcbc"]]


def test_a_hash_collision_does_not_change_the_ids(small_tokenizer, codec_of, rows):
    tokenizer = small_tokenizer("phrase")
    codec = codec_of(tokenizer)
    [the] = tokenizer.encode("the")
    every_word_is_the = codec.tables.replace(
        hash_weights=codec.tables.hash_weights * 0, whole_words=build_pair_table({(0, 0): the})
    )
    samples = ["the", "tha", "th", "thee"]
    found = rows(encode(codec.replace(tables=every_word_is_the), texts(*samples)))
    assert found == [tokenizer.encode(sample) for sample in samples]


def test_pair_table_finds_exactly_its_entries():
    pairs = np.unique(np.random.default_rng(0).integers(0, 150_000, (40_000, 2), np.int32), axis=0)
    table = build_pair_table({tuple(pair): n for n, pair in enumerate(pairs[::2].tolist())})
    found = np.asarray(jax.jit(look_up)(table, *pairs.T))
    assert found[::2].tolist() == list(range(len(pairs[::2])))
    assert (found[1::2] == MISSING).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda b: setattr(b, "normalizer", normalizers.Lowercase()), "normalizer"),
        (lambda b: b.add_tokens(["aa", "aaa"]), "overlap"),
        (lambda b: b.add_tokens([tokenizers.AddedToken("box", lstrip=True)]), "neighbours"),
        (
            lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
            "pre-tok",
        ),
    ],
)
def test_other_tokenizers_run_on_the_host(change, reason, small_tokenizer, codec_of, rows):
    base = small_tokenizer("gpt2")
    backend = tokenizers.Tokenizer.from_str(base.backend.to_str())
    change(backend)
    tokenizer = Tokenizer(backend, base.settings)
    with pytest.warns(UserWarning, match=f"on the host.*{reason}"):
        codec = codec_of(tokenizer)
    samples = ["Player at the box aaaaa", "", "√ <|im_end|>"]
    assert rows(encode(codec, texts(*samples))) == [tokenizer.encode_plain(s) for s in samples]


def test_an_alphabet_that_nfc_changes_runs_on_the_host(small_tokenizer):
    with pytest.warns(UserWarning, match="NFC"):
        build_codec(
            small_tokenizer("qwen"), instructions=["A"], alphabet="\u0301", enable_think=True
        )


def test_sentencepiece_style_tokenizer_round_trips(small_tokenizer, codec_of, rows):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False
    )
    backend.train_from_iterator(
        ["push the box", "Play.", "system user assistant <think> A", "\n"], trainer
    )
    description = json.loads(backend.to_str())
    vocab = description["model"]["vocab"]
    vocab["<0x21>"], description["model"]["byte_fallback"] = len(vocab), True
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    tokenizer = Tokenizer(backend, small_tokenizer("gpt2").settings)
    with pytest.warns(UserWarning, match="on the host"):
        codec = codec_of(tokenizer)
    check_codec(codec, tokenizer, 0, "Play.", ["push the box!"], enable_think=True)
    [decoded] = rows(jax.jit(Codec.decode)(codec, encode(codec, texts("push the box!"))))
    assert bytes(decoded) == b"push the box!"


@pytest.mark.full
def test_environment_messages_equal_the_library(tokenizer, device_ids, environment_texts):
    expected = [tokenizer.encode(text) for text in environment_texts]
    assert device_ids(tokenizer, environment_texts) == expected


def test_ranks_too_many_to_pack_with_positions(small_tokenizer, codec_of, random_texts, rows):
    tokenizer = small_tokenizer("phrase")
    codec = codec_of(tokenizer)
    tables = codec.tables.replace(merged_ids=np.pad(codec.tables.merged_ids, (0, 2**21)))
    samples = [*random_texts(1, 8), "a" * 1024]
    found = rows(encode(codec.replace(tables=tables), texts(*samples)))
    assert found == [tokenizer.encode_plain(sample) for sample in samples]
