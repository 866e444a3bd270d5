"""Pre-tokenizer rules as array code: which bytes of one text start a word.

Each rule restates a regular expression as conditions on a character's neighbours.
"""

import enum
import unicodedata
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ragen_jax.text.parse import lowered
from ragen_jax.text.span import Text

PHRASE_PATTERN = r"[^\n;|]*[\n;|]+|[^\n;|]+"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CONTRACTIONS = ("s", "t", "re", "ve", "m", "ll", "d")

# Character classes. EDGE is what a pattern cannot see past: an added token, or the text's end.
EDGE, LETTER, DIGIT, SYMBOL, BLANK, NEWLINE = range(6)
CLASS_COUNT = 8


class Rule(enum.Enum):
    GPT2 = enum.auto()
    GPT2_SINGLE_DIGITS = enum.auto()
    QWEN = enum.auto()
    LLAMA3 = enum.auto()
    PHRASE = enum.auto()


def recognise_rule(pre_tokenizer: Mapping[str, Any] | None) -> Rule | None:
    """The rule that a `pre_tokenizer` entry of tokenizer.json describes, if it is one of ours."""
    if pre_tokenizer is None:
        return None
    rules = {QWEN_PATTERN: Rule.QWEN, LLAMA3_PATTERN: Rule.LLAMA3, PHRASE_PATTERN: Rule.PHRASE}
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return Rule.GPT2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            return Rule.GPT2_SINGLE_DIGITS
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return rules.get(regex)
    return None


def class_table(alphabet: str) -> np.ndarray:
    """The class of each code point of ASCII and `alphabet`. Any other counts as a symbol."""
    characters = [*map(chr, range(128)), *alphabet]
    table = np.full(ord(max(characters)) + 2, SYMBOL, np.int32)
    by_category = {"L": LETTER, "N": DIGIT, "Z": BLANK}
    for character in characters:
        table[ord(character)] = by_category.get(unicodedata.category(character)[0], SYMBOL)
        if character in "\t\v\f\x85":
            table[ord(character)] = BLANK
    table[[ord("\r"), ord("\n")]] = NEWLINE
    return table


def word_starts(
    rule: Rule, classes: Int[Array, " code"], text: Text, hidden: Bool[Array, " byte"]
) -> Bool[Array, " byte"]:
    """Flags the first byte of every word. `hidden` marks padding and added tokens."""
    if rule is Rule.PHRASE:
        closes = (text.data == ord("\n")) | (text.data == ord(";")) | (text.data == ord("|"))
        return ~hidden & (previous(hidden, True) | (previous(closes) & ~closes))
    leads = (text.data & 0xC0) != 0x80
    character_index = jnp.cumsum(leads) - 1
    codes = jnp.full(text.capacity, -1, jnp.int32)
    codes = codes.at[jnp.where(leads, character_index, text.capacity)].set(
        jnp.where(hidden, -1, code_points(text.data)), mode="drop"
    )
    kind = jnp.where(codes < 0, EDGE, classes.at[codes].get(mode="clip"))
    if rule is Rule.GPT2:
        starts = _gpt2_starts(codes, kind)
    elif rule is Rule.GPT2_SINGLE_DIGITS:
        starts = _gpt2_starts(codes, jnp.where(kind == DIGIT, EDGE, kind)) | (kind == DIGIT)
    else:
        starts = _qwen_starts(codes, kind, digits_a_word=3 if rule is Rule.LLAMA3 else 1)
    return ~hidden & ((leads & starts[character_index]) | previous(hidden, True))


def previous(values: Array, fill: int = 0, distance: int = 1) -> Array:
    """Each entry's left neighbour."""
    return jnp.pad(values, (distance, 0), constant_values=fill)[: values.size]


def following(values: Array, fill: int = 0, distance: int = 1) -> Array:
    """Each entry's right neighbour."""
    return jnp.pad(values, (0, distance), constant_values=fill)[distance:]


def code_points(data: Array) -> Array:
    """The character that starts at each byte; meaningless at continuation bytes."""
    first = data.astype(jnp.int32)
    second, third, fourth = (following(first, 0, distance) & 0x3F for distance in (1, 2, 3))
    two_bytes = (first & 0x1F) << 6 | second
    three_bytes = (first & 0x0F) << 12 | second << 6 | third
    four_bytes = (first & 0x07) << 18 | second << 12 | third << 6 | fourth
    longer = jnp.where(first < 0xE0, two_bytes, jnp.where(first < 0xF0, three_bytes, four_bytes))
    return jnp.where(first < 0x80, first, longer)


def _gpt2_starts(codes: Array, kind: Array) -> Array:
    """Runs of one class; a space joins the word after it."""
    kind = jnp.where(kind == NEWLINE, BLANK, kind)
    changes = kind != previous(kind, EDGE)
    starts = jnp.where(
        kind == BLANK, changes | _precedes_visible(kind), changes & (previous(codes) != ord(" "))
    )
    return _split_contractions(starts, codes)


def _qwen_starts(codes: Array, kind: Array, digits_a_word: int) -> Array:
    """Letters take one blank or lone symbol before them, and symbols the newlines after them."""
    position = jnp.arange(kind.size)
    before = previous(kind, EDGE)
    # Packing the class below the position lets one running maximum carry both.
    run = jax.lax.cummax(jnp.where(kind != before, position * CLASS_COUNT + before, 0))
    run_start, before_run = run // CLASS_COUNT, run % CLASS_COUNT
    non_blank = jnp.where(kind == BLANK, kind.size * CLASS_COUNT, position * CLASS_COUNT + kind)
    after_blanks = jax.lax.cummin(non_blank, reverse=True) % CLASS_COUNT

    symbol = (kind == SYMBOL) & (before != SYMBOL) & (previous(codes) != ord(" "))
    letter = (kind == LETTER) & (before != LETTER) & (before != BLANK) & ~previous(symbol)
    digit = (kind == DIGIT) & ((position - run_start) % digits_a_word == 0)
    free_space = (kind == BLANK) | ((kind == NEWLINE) & (before_run != SYMBOL))
    # White space is one word up to its last newline; the blanks after that are another.
    trailing = (kind == BLANK) & (after_blanks != NEWLINE)
    space = (free_space & ~previous(free_space)) | (
        trailing & ((before == NEWLINE) | _precedes_visible(kind))
    )
    folded = jnp.where(codes == ord("ſ"), ord("s"), lowered(codes))
    return _split_contractions(symbol | letter | digit | space, folded)


def _precedes_visible(kind: Array) -> Array:
    after = following(kind, EDGE)
    return (after == LETTER) | (after == DIGIT) | (after == SYMBOL)


def _split_contractions(starts: Array, codes: Array) -> Array:
    """Makes `'s`, `'re` and the like words of their own, where the apostrophe starts a word."""
    apostrophe = starts & (codes == ord("'"))
    ahead = [following(codes, -1, distance) for distance in (1, 2)]
    by_length = {1: jnp.zeros_like(starts), 2: jnp.zeros_like(starts)}
    for suffix in CONTRACTIONS:
        found = apostrophe
        for code, letter in zip(ahead, suffix, strict=False):
            found &= code == ord(letter)
        by_length[len(suffix)] |= found
    inside = previous(by_length[1] | by_length[2])
    return (starts & ~inside) | previous(by_length[1], 0, 2) | previous(by_length[2], 0, 3)
