"""BERT's WordPiece tokenizer inside a compiled program, for a sentence encoder."""

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import struct
from jaxtyping import Array, Int

from ragen_jax.text.pair_table import MISSING, build_pair_table, look_up
from ragen_jax.text.span import Span, Text, Tokens, concatenate, flatten, take, when
from ragen_jax.text.split import code_points, following

_CODE_POINTS = 0x30000  # later ones are tags, private or rare ideographs, and are left out
_SURROGATES = range(0xD800, 0xE000)
_SPACE = ord(" ")
_STARTS_WORD, _GOES_ON = 0, 1  # the two roots of the trie


@struct.dataclass
class WordPiece:
    """A tokenizer as tables."""

    spellings: Span  # what each code point is normalised to, with spaces where it ends a word
    trie: Int[Array, "slot 3"]  # from a node and a code point to the next node
    ids: Int[Array, " node"]  # of the piece that ends there, or -1
    special: Int[Array, "3"]  # the first id, the last, and that of an unknown word
    longest_piece: int = struct.field(pytree_node=False)
    longest_word: int = struct.field(pytree_node=False)

    def encode(self, text: Text, capacity: int) -> Tokens:
        """One text, cut to `capacity` ids. What looks like a special token stays text."""
        codes = _characters(text)
        spelt = when((codes > 0) & (codes < _CODE_POINTS), take(self.spellings, codes))
        letters = flatten(spelt, 3 * text.capacity + 1)  # a comma becomes " , "
        in_word = letters.mask & (letters.data != _SPACE)
        starts = in_word & ~jnp.roll(in_word, 1)
        lengths, ids = self._longest_pieces(letters.data, starts)

        # Each piece begins where the one before it ends. Every round doubles the jumps' reach.
        size, begins = len(starts), starts
        jumps = jnp.arange(size) + lengths
        for _ in range(self.longest_word.bit_length()):
            begins = begins.at[jumps].max(begins)
            jumps = jumps[jumps]
        begins &= in_word

        words = jnp.cumsum(starts)
        sizes, gaps = (
            jax.ops.segment_sum(x.astype(jnp.int32), words, size)[words]
            for x in (in_word, begins & (lengths == 0))
        )
        unknown = (sizes > self.longest_word) | (gaps > 0)
        ids, begins = jnp.where(unknown, self.special[2], ids), jnp.where(unknown, starts, begins)
        pieces = flatten(Tokens(ids[:, None], begins.astype(jnp.int32)), capacity - 2)
        first, last = (Tokens(self.special[at, None], jnp.int32(1)) for at in (0, 1))
        return concatenate([first, pieces, last])

    def _longest_pieces(self, letters: Array, starts: Array) -> tuple[Array, Array]:
        """The length and id of the longest piece that could begin at each letter."""
        padded = jnp.pad(letters, (0, self.longest_piece))

        def extend(offset: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            nodes, lengths, ids = so_far
            coming = jax.lax.dynamic_slice_in_dim(padded, offset, len(letters))
            nodes = look_up(self.trie, nodes, coming)
            found = jnp.where(nodes == MISSING, -1, self.ids[nodes])
            ends = found >= 0
            return nodes, jnp.where(ends, offset + 1, lengths), jnp.where(ends, found, ids)

        roots, nothing = jnp.where(starts, _STARTS_WORD, _GOES_ON), jnp.zeros_like(letters)
        return jax.lax.fori_loop(0, self.longest_piece, extend, (roots, nothing, nothing))[1:]


def build_wordpiece(backend: tokenizers.Tokenizer) -> WordPiece:
    """From a tokenizer with BERT's normaliser, pre-tokenizer and model."""
    model, edges, ids = backend.model, dict[tuple[int, int], int](), [-1, -1]
    vocabulary = backend.get_vocab(with_added_tokens=False)
    for piece, id_ in vocabulary.items():
        letters = piece.removeprefix(model.continuing_subword_prefix)
        node = _STARTS_WORD if letters == piece else _GOES_ON
        for letter in letters:
            node = edges.setdefault((node, ord(letter)), len(ids))
            ids += [-1] * (node == len(ids))
        if letters:
            ids[node] = id_

    def spelling(code: int) -> str:
        normal = "" if code in _SURROGATES else backend.normalizer.normalize_str(chr(code))
        words = backend.pre_tokenizer.pre_tokenize_str(f"a{normal}a")
        return " ".join(word for word, _ in words)[1:-1]

    spelt = np.array([spelling(code) for code in range(_CODE_POINTS)])
    data = spelt.view(np.int32).reshape(len(spelt), -1)
    return WordPiece(
        spellings=Span(jnp.asarray(data), jnp.asarray(np.char.str_len(spelt), jnp.int32)),
        trie=build_pair_table(edges),
        ids=jnp.asarray(ids),
        special=jnp.asarray([*backend.encode("").ids, vocabulary[model.unk_token]]),
        longest_piece=max(map(len, vocabulary)),
        longest_word=model.max_input_chars_per_word,
    )


def _characters(text: Text) -> Int[Array, " byte"]:
    """The code point at the first byte of each. Elsewhere, and for what is not UTF-8, it is 0."""
    data = jnp.where(text.mask, text.data, 0)
    further = sum(data >= lead for lead in (0xC0, 0xE0, 0xF0))
    valid, codes = data >> 6 != 2, code_points(data)
    for offset in (1, 2, 3):
        valid &= (offset > further) | (following(data, 0, offset) >> 6 == 2)
    return jnp.where(valid & (codes >= jnp.array([0, 0x80, 0x800, 0x10000])[further]), codes, 0)
