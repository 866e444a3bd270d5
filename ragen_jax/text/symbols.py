"""What BPE starts from, in one text: its words, and a token for each byte or each character."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from ragen_jax.text.pair_table import MISSING, look_up
from ragen_jax.text.span import Text
from ragen_jax.text.split import Rule, code_points, previous, word_starts

NO_TOKEN = -1
# Which bytes start a word, and each byte's token before any merge, or NO_TOKEN.
Split: TypeAlias = tuple[Bool[Array, " byte"], Int[Array, " byte"]]


@struct.dataclass
class Bytes:
    """Byte-level BPE, whose words are cut by a pattern."""

    rule: Rule = struct.field(pytree_node=False)
    leaves_holes: bool = struct.field(pytree_node=False)
    classes: Int[Array, " code"]
    byte_ids: Int[Array, " 256"]  # NO_TOKEN for a byte that the vocabulary lacks

    def split(self, text: Text, hidden: Bool[Array, " byte"]) -> Split:
        """`hidden` marks padding and added tokens."""
        return word_starts(self.rule, self.classes, text, hidden), self.byte_ids[text.data]


@struct.dataclass
class Characters:
    """SentencePiece's BPE: a character is one token, or else a token for each of its bytes.

    It merges over a whole text. But two characters that no merge joins are the border of two words
    all the same, and most such words can be looked up whole.
    """

    character_ids: Int[Array, "slot 3"]  # (code point, 0) -> id
    joined: Int[Array, "pair_slot 3"]  # has the ids of the characters that some merge joins
    byte_ids: Int[Array, " 256"]
    leaves_holes: bool = struct.field(pytree_node=False, default=True)

    def split(self, text: Text, hidden: Bool[Array, " byte"]) -> Split:
        """`hidden` marks padding and added tokens."""
        leads, codes = (text.data & 0xC0) != 0x80, code_points(text.data)
        lead = jax.lax.cummax(jnp.where(leads, jnp.arange(text.capacity), 0))
        own = look_up(self.character_ids, codes, jnp.zeros_like(codes))[lead]
        apart = look_up(self.joined, previous(own, MISSING), own) == MISSING
        ids = jnp.where(own == MISSING, self.byte_ids[text.data], jnp.where(leads, own, NO_TOKEN))
        return (leads & apart) | previous(hidden, True), ids
