"""Turns a tokenizer.json into the tables of the device BPE, or says why it cannot."""

import itertools
import json
import unicodedata
from typing import Any

import jax.numpy as jnp
import numpy as np

from ragen_jax.text.added_tokens import TokenList, TokenTrie
from ragen_jax.text.bpe import BpeTables, hash_terms
from ragen_jax.text.pair_table import build_pair_table
from ragen_jax.text.split import class_table, recognise_rule
from ragen_jax.text.symbols import NO_TOKEN, Bytes, Characters
from ragen_jax.text.tokenizer import Tokenizer, byte_symbols

_SPACE = "▁"  # as SentencePiece writes it
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_MOST_LISTED = 32  # added tokens that are searched for one by one


class UnsupportedTokenizer(Exception):
    """The device BPE would not give this tokenizer's ids. The message says why."""


def build_tables(tokenizer: Tokenizer, alphabet: str) -> BpeTables:
    """For text of ASCII and `alphabet`. It raises `UnsupportedTokenizer` unless they are exact."""
    description = json.loads(tokenizer.backend.to_str())
    _check_model(description["model"])
    vocab, merges = description["model"]["vocab"], description["model"]["merges"]
    symbols: Bytes | Characters
    if _steps(description["normalizer"]) == [_MARKS_SPACES]:
        symbols = _characters(description)
        words = {x: id_ for x, id_ in vocab.items() if _is_text(x, tokenizer.token_bytes[id_])}
    else:
        symbols, words = _bytes(description, alphabet), vocab
    added_tokens = _added_tokens(description["added_tokens"])

    ranks = {(vocab[left], vocab[right]): rank for rank, (left, right) in enumerate(merges)}
    merged_ids = [vocab[left + right] for left, right in merges] or [NO_TOKEN]
    longest = max(map(len, tokenizer.token_bytes))
    weights = np.random.default_rng(0).integers(-(2**31), 2**31, (2, longest), np.int32)
    return BpeTables(
        added_tokens=added_tokens,
        symbols=symbols,
        merge_ranks=build_pair_table(ranks),
        merged_ids=jnp.asarray(np.array(merged_ids, np.int32)),
        hash_weights=jnp.asarray(weights),
        whole_words=build_pair_table(_whole_words(tokenizer, words, weights)),
    )


def _bytes(description: dict[str, Any], alphabet: str) -> Bytes:
    model, rule = description["model"], recognise_rule(description["pre_tokenizer"])
    if rule is None:
        raise UnsupportedTokenizer("its pre-tokenizer is not one of the known rules")
    if (description["decoder"] or {}).get("type") != "ByteLevel":
        raise UnsupportedTokenizer("it is not a byte-level BPE")
    byte_ids = [model["vocab"].get(symbol, NO_TOKEN) for symbol in byte_symbols()]
    if lacks_bytes := NO_TOKEN in byte_ids:
        _refuse_options(model, "unk_token", "byte_fallback")
    _check_normalizer(description["normalizer"], alphabet)
    classes = jnp.asarray(class_table(alphabet))
    return Bytes(rule, lacks_bytes, classes, jnp.asarray(np.array(byte_ids, np.int32)))


def _characters(description: dict[str, Any]) -> Characters:
    model, cutter = description["model"], description["pre_tokenizer"]
    vocab, merges = model["vocab"], model["merges"]
    # Gemma's cuts at spaces, of which the normalizer has left none.
    if cutter and (cutter.get("pattern"), cutter.get("invert")) != ({"String": " "}, False):
        raise UnsupportedTokenizer("its pre-tokenizer is not one of the known rules")
    _refuse_options(model, "ignore_merges")
    for token in description["added_tokens"]:
        if token["normalized"] and {" ", _SPACE} & set(token["content"]):
            raise UnsupportedTokenizer(f"its normalizer changes its token {token['content']!r}")
    names = [f"<0x{byte:02X}>" for byte in range(256)]
    needed = (name for byte, name in enumerate(names) if byte > 0x7F or chr(byte) not in vocab)
    if not model["byte_fallback"] or any(name not in vocab for name in (_SPACE, *needed)):
        raise UnsupportedTokenizer("it cannot fall back on bytes for every character")
    if not set(names).isdisjoint(itertools.chain.from_iterable(merges)):
        raise UnsupportedTokenizer("it merges the bytes that it falls back on")
    ids = {token: id_ for token, id_ in vocab.items() if len(token) == 1} | {" ": vocab[_SPACE]}
    seams = {(left[-1], right[0]) for left, right in merges}
    return Characters(
        build_pair_table({(ord(character), 0): id_ for character, id_ in ids.items()}),
        build_pair_table({(ids[a], ids[b]): 0 for a, b in sorted(seams) if a in ids and b in ids}),
        jnp.asarray(np.array([vocab.get(name, NO_TOKEN) for name in names], np.int32)),
    )


def _is_text(token: str, spelling: bytes) -> bool:
    """Whether normalizing its spelling gives this SentencePiece token. A byte's does not."""
    return spelling.replace(b" ", _SPACE.encode()) == token.encode()


def _whole_words(
    tokenizer: Tokenizer, vocab: dict[str, int], weights: np.ndarray
) -> dict[tuple[int, int], int]:
    """Hashes of the tokens that encode to themselves: under `ignore_merges`, all of them."""
    model, spellings = tokenizer.backend.model, tokenizer.token_bytes
    ids = [
        id_
        for token, id_ in vocab.items()
        if spellings[id_] and [piece.id for piece in model.tokenize(token)] == [id_]
    ]
    lengths = np.array([len(spellings[id_]) for id_ in ids])
    firsts = np.cumsum(lengths) - lengths
    data = np.frombuffer(b"".join(spellings[id_] for id_ in ids), np.uint8)
    offsets = np.arange(data.size) - np.repeat(firsts, lengths)
    terms = hash_terms(weights[:, offsets], data)
    hashes = np.add.reduceat(terms, firsts, axis=1, dtype=np.int32)
    words = {(a, b): id_ for a, b, id_ in zip(*hashes.tolist(), ids, strict=True)}
    if len(words) < len(ids):
        raise UnsupportedTokenizer("two of its tokens have the same hash")
    return words


def _check_model(model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        raise UnsupportedTokenizer("it is not a BPE")
    _refuse_options(model, "dropout", "continuing_subword_prefix", "end_of_word_suffix")


def _refuse_options(model: dict[str, Any], *options: str) -> None:
    for option in filter(model.get, options):
        raise UnsupportedTokenizer(f"its model sets {option}")


def _steps(normalizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _check_normalizer(normalizer: dict[str, Any] | None, alphabet: str) -> None:
    steps = _steps(normalizer)
    if any(step["type"] != "NFC" for step in steps):
        raise UnsupportedTokenizer("it has a normalizer other than NFC")
    marks = any(unicodedata.category(character).startswith("M") for character in alphabet)
    pairs = map("".join, itertools.product(set(alphabet), repeat=2))
    if steps and (marks or not all(unicodedata.is_normalized("NFC", pair) for pair in pairs)):
        raise UnsupportedTokenizer(f"its NFC normalizer can change text made of {alphabet!r}")


def _added_tokens(every: list[dict[str, Any]]) -> TokenList | TokenTrie:
    """In a message, a special token stays text."""
    added = [token for token in every if not token["special"]]
    for token in added:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise UnsupportedTokenizer(f"its token {token['content']!r} depends on its neighbours")
    # The library looks for tokens in two passes, before and after normalizing. A trie makes one.
    one_pass = not any(token["normalized"] for token in every)
    contents = [token["content"] for token in added]
    if one_pass and (len(added) > _MOST_LISTED or _overlap(contents)):
        return TokenTrie.of({x["content"]: NO_TOKEN if x["special"] else x["id"] for x in every})
    if pair := _overlap(contents):
        raise UnsupportedTokenizer(f"its added tokens {pair[0]!r} and {pair[1]!r} can overlap")
    return TokenList(tuple((token["content"], token["id"]) for token in added))


def _overlap(contents: list[str]) -> tuple[str, str] | None:
    for one, other in itertools.product(contents, repeat=2):
        runs_into = any(other.startswith(one[start:]) for start in range(1, len(one)))
        if runs_into or (one != other and one in other):
            return one, other
    return None
