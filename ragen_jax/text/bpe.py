"""BPE inside a compiled program, equal id for id to the `tokenizers` library.

A text is cut into added tokens and words. Words that are one token are looked up whole, which
settles most of them; the others go through the merge loop.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from ragen_jax.text.added_tokens import TokenList, TokenTrie
from ragen_jax.text.pair_table import MISSING, look_up
from ragen_jax.text.span import Text, Tokens
from ragen_jax.text.split import following, previous
from ragen_jax.text.symbols import NO_TOKEN, Bytes, Characters

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)


@struct.dataclass
class BpeTables:
    added_tokens: TokenList | TokenTrie
    symbols: Bytes | Characters
    merge_ranks: Int[Array, "slot 3"]  # (left id, right id) -> rank
    merged_ids: Int[Array, " rank"]
    hash_weights: Int[Array, "2 offset"]
    whole_words: Int[Array, "word_slot 3"]  # two hashes of a word's bytes -> its one token


class _Chain(NamedTuple):
    """One text's tokens as a linked list. At word boundaries, links point past the end."""

    ids: Array
    left: Array
    right: Array
    ranks: Array  # of the merge with the token on the right
    best: Array  # the leftmost position of the lowest rank
    best_rank: Array


def encode(tables: BpeTables, spellings: Text, text: Text) -> Tokens:
    """Tokenizes a batch of texts. `spellings` holds the bytes of every token."""
    chains = jax.vmap(functools.partial(_start_chain, tables, spellings))(text)
    # Words do not interact, so taking a row's best pair gives each word its merges in order. That
    # costs two look-ups a row and a round, where merging in all words at once costs one a byte.
    chains = jax.lax.while_loop(
        lambda chains: jnp.min(chains.best_rank) < MISSING,
        jax.vmap(functools.partial(_merge_best_pair, tables)),
        chains,
    )
    return jax.vmap(_close_holes)(chains.ids)


def _start_chain(tables: BpeTables, spellings: Text, text: Text) -> _Chain:
    position = jnp.arange(text.capacity)
    added_ids, in_added = tables.added_tokens.find(text)
    hidden = in_added | ~text.mask
    starts, symbols = tables.symbols.split(text, hidden)
    starts |= hidden
    first = jax.lax.cummax(jnp.where(starts, position, 0))
    word_ids = _whole_word_ids(tables, spellings, text.data, first)
    ids = jnp.where(word_ids == MISSING, symbols, jnp.where(starts, word_ids, NO_TOKEN))
    ids = jnp.where(hidden, added_ids, ids)
    if tables.symbols.leaves_holes:
        # Bytes without a token vanish before merging, so their neighbours can merge.
        empty = jnp.full((text.capacity, 2), NO_TOKEN)
        ids, first = empty.at[_packed_slots(ids)].set(jnp.stack([ids, first], -1), mode="drop").T
    linked = first == following(first, NO_TOKEN)
    ranks = jnp.where(linked, look_up(tables.merge_ranks, ids, following(ids)), MISSING)
    left = jnp.where(previous(linked), position - 1, text.capacity)
    right = jnp.where(linked, position + 1, text.capacity)
    return _Chain(ids, left, right, ranks, *_best_pair(tables, ranks))


def _whole_word_ids(tables: BpeTables, spellings: Text, data: Array, first: Array) -> Array:
    """At each byte, the one token that its word is, or `MISSING`. Words start at `first`."""

    def sum_at_first(values: Array) -> Array:
        return jnp.zeros_like(values).at[first].add(values, mode="promise_in_bounds")

    offset = jnp.arange(data.size) - first
    column = jnp.minimum(offset, spellings.capacity - 1)
    hashes = sum_at_first(hash_terms(tables.hash_weights[:, column], data).T)
    candidate = look_up(tables.whole_words, hashes[:, 0], hashes[:, 1])[first]
    # Hashes can collide, so the candidate counts only if it is spelt like the word.
    row = jnp.minimum(candidate, len(spellings.data) - 1)
    ends_word = first != following(first, NO_TOKEN)
    ends_token = offset + 1 == spellings.length[row]
    differs = (spellings.data[row, column] != data) | (ends_word != ends_token)
    return jnp.where(sum_at_first(differs.astype(jnp.int32))[first] == 0, candidate, MISSING)


def hash_terms(weights: AnyArray, data: AnyArray) -> AnyArray:
    """Each byte's share of its word's hash, given the weight of its offset in the word."""
    mixed = weights * (data.astype(np.int32) + 1)
    return mixed ^ (mixed >> 13)


def _merge_best_pair(tables: BpeTables, chain: _Chain) -> _Chain:
    """Merges the leftmost pair of the lowest rank. With none left, every write falls outside."""
    outside = chain.ids.size

    def read(values: Array, index: Array, default: int) -> Array:
        return values.at[index].get(mode="fill", fill_value=default)

    here = jnp.where(chain.best_rank < MISSING, chain.best, outside)
    left, absorbed = read(chain.left, here, outside), read(chain.right, here, outside)
    right = read(chain.right, absorbed, outside)
    merged = tables.merged_ids.at[chain.best_rank].get(mode="clip")
    ids = chain.ids.at[jnp.stack([here, absorbed])].set(jnp.stack([merged, NO_TOKEN]), mode="drop")
    # The absorbed token is now NO_TOKEN, which merges with nothing, so its rank clears itself.
    changed = jnp.stack([left, here, absorbed])
    partners = jnp.stack([here, right, right])
    ranks = look_up(tables.merge_ranks, read(ids, changed, NO_TOKEN), read(ids, partners, NO_TOKEN))
    ranks = chain.ranks.at[changed].set(ranks, mode="drop")
    return _Chain(
        ids,
        chain.left.at[right].set(here, mode="drop"),
        chain.right.at[here].set(right, mode="drop"),
        ranks,
        *_best_pair(tables, ranks),
    )


def _best_pair(tables: BpeTables, ranks: Array) -> tuple[Array, Array]:
    """The leftmost position of the lowest rank, and that rank."""
    merges = len(tables.merged_ids)
    if (merges + 1) * ranks.size > MISSING:
        return jnp.argmin(ranks), jnp.min(ranks)
    # Where rank and position fit one integer, a plain minimum is much faster than `argmin`.
    lowest = jnp.min(jnp.minimum(ranks, merges) * ranks.size + jnp.arange(ranks.size))
    rank, position = jax.lax.div(lowest, ranks.size), jax.lax.rem(lowest, ranks.size)
    return position, jnp.where(rank < merges, rank, MISSING)


def _packed_slots(ids: Array) -> Array:
    """Where each entry goes when the holes are closed; holes go past the end."""
    return jnp.where(ids != NO_TOKEN, jnp.cumsum(ids != NO_TOKEN) - 1, ids.size)


def _close_holes(ids: Array) -> Tokens:
    packed = jnp.zeros_like(ids).at[_packed_slots(ids)].set(ids, mode="drop")
    return Tokens(packed, jnp.sum(ids != NO_TOKEN, dtype=jnp.int32))
