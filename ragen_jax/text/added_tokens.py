"""Finds a tokenizer's added tokens in one text. They are cut out before any merging."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from ragen_jax.text.pair_table import MISSING, build_pair_table, look_up
from ragen_jax.text.parse import occurrences
from ragen_jax.text.span import Text
from ragen_jax.text.symbols import NO_TOKEN

# The tokens' ids at their first bytes, and all the bytes that they cover.
Found: TypeAlias = tuple[Int[Array, " byte"], Bool[Array, " byte"]]


@struct.dataclass
class TokenList:
    """A few tokens, no two of which can overlap. Each is searched for, with no loop."""

    tokens: tuple[tuple[str, int], ...] = struct.field(pytree_node=False)

    def find(self, text: Text) -> Found:
        ids = jnp.full(text.capacity, NO_TOKEN)
        if not self.tokens:
            return ids, jnp.zeros(text.capacity, bool)
        position = jnp.arange(text.capacity)
        ends = jnp.zeros_like(position)
        for content, id_ in self.tokens:
            found = occurrences(text, content)
            ids = jnp.where(found, id_, ids)
            ends = jnp.where(found, position + len(content.encode()), ends)
        return ids, position < jax.lax.cummax(ends)


class _Walk(NamedTuple):
    """Down the trie, from every byte of a text at once."""

    depth: Array
    nodes: Array  # MISSING once no token goes on like the text
    ids: Array  # of the longest token so far
    lengths: Array


@struct.dataclass
class TokenTrie:
    """Any number of tokens. The leftmost match is taken, and of those the longest."""

    children: Int[Array, "slot 3"]  # (node, byte) -> node; the root is 0
    ids: Int[Array, " node"]  # MISSING where no token ends

    @classmethod
    def of(cls, tokens: Mapping[str, int]) -> "TokenTrie":
        """A token whose id is `NO_TOKEN` stays text, and so do any others inside it."""
        children: dict[tuple[int, int], int] = {}
        ends = {}
        for content, id_ in tokens.items():
            node = 0
            for byte in content.encode():
                node = children.setdefault((node, byte), len(children) + 1)
            ends[node] = id_
        ids = [ends.get(node, MISSING) for node in range(len(children) + 1)]
        return cls(build_pair_table(children), jnp.asarray(np.array(ids, np.int32)))

    def find(self, text: Text) -> Found:
        position = jnp.arange(text.capacity)
        data = jnp.where(text.mask, text.data.astype(jnp.int32), -1)

        def descend(walk: _Walk) -> _Walk:
            ahead = data.at[position + walk.depth].get(mode="fill", fill_value=-1)
            nodes, depth = look_up(self.children, walk.nodes, ahead), walk.depth + 1
            ids = self.ids.at[nodes].get(mode="fill", fill_value=MISSING)
            ends = ids != MISSING
            longest = jnp.where(ends, ids, walk.ids), jnp.where(ends, depth, walk.lengths)
            return _Walk(depth, nodes, *longest)

        roots = jnp.zeros_like(data)
        start = _Walk(jnp.int32(0), roots, ids=roots + NO_TOKEN, lengths=roots + 1)
        walk = jax.lax.while_loop(lambda walk: (walk.nodes != MISSING).any(), descend, start)
        taken = _visited(position + walk.lengths) & (walk.ids != NO_TOKEN)
        ends = jnp.where(taken, position + walk.lengths, 0)
        return jnp.where(taken, walk.ids, NO_TOKEN), position < jax.lax.cummax(ends)


def _visited(jumps: Int[Array, " byte"]) -> Bool[Array, " byte"]:
    """Where a reader lands who starts at 0 and takes these jumps. Each round doubles them."""
    size = jumps.size

    def double(_: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        visited, jumps = so_far
        visited = visited.at[jnp.where(visited, jumps, size)].set(True, mode="drop")
        return visited, jumps.at[jumps].get(mode="fill", fill_value=size)

    return jax.lax.fori_loop(0, size.bit_length(), double, (jnp.arange(size) == 0, jumps))[0]
