"""Grouped-query attention, in parts that are merged by their softmax statistics.

A row attends to up to two things: a prefix that it shares with its neighbours, and its own tokens.
Queries are `[rows, kv_heads, group, tokens, head_dim]`, already scaled; `group` counts the query
heads of one key head. A sliding layer's `window` is one more mask. Neither part has gaps, so slots
are as far apart as positions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ragen_jax.engine.cache import KeysAndValues
from ragen_jax.engine.products import Products
from ragen_jax.engine.storage import as_floats
from ragen_jax.models.window import Window, within

MASKED = -1e30  # finite, so that a part with no visible key merges to nothing instead of NaN
_PREFIX_BLOCK = 512

Carry = TypeVar("Carry")


class Partial(NamedTuple):
    """Attention over some of the keys, before division by the softmax denominator."""

    weighted: Float[Array, "*queries head_dim"]
    peak: Float[Array, "*queries 1"]
    total: Float[Array, "*queries 1"]

    def merge(self, other: "Partial") -> "Partial":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        weighted = mine * self.weighted + theirs * other.weighted
        return Partial(weighted, peak, mine * self.total + theirs * other.total)

    @staticmethod
    def of_no_keys(queries: Array) -> "Partial":
        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        return Partial(jnp.zeros(queries.shape, jnp.float32), zeros + MASKED, zeros)

    def normalized(self) -> Array:
        return self.weighted / self.total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    products: Products,
    queries: Array,
    keys: Float[Array, "rows kv_heads keys head_dim"],
    values: Float[Array, "rows kv_heads keys head_dim"],
    visible: Bool[Array, "#rows 1 1 #tokens keys"],
) -> Partial:
    scores = products.einsum("rhgtd,rhkd->rhgtk", queries.astype(keys.dtype), keys)
    scores += jnp.where(visible, 0, MASKED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    weighted = products.einsum("rhgtk,rhkd->rhgtd", weights.astype(values.dtype), values)
    return Partial(weighted, peak, weights.sum(-1, keepdims=True))


def _attend_forward(products: Products, *inputs: Array) -> tuple[Partial, tuple[Array, ...]]:
    partial = _attend(products, *inputs)
    return partial, (*inputs, partial.peak)


def _attend_backward(products: Products, saved: tuple[Array, ...], gradient: Partial) -> tuple:
    """Computes the scores again instead of storing them. The peak cancels: it has no gradient.

    Keys come before queries here, so that two of the three gradients need no transpose.
    """
    grouped, keys, values, visible, peak = saved
    queries, d_weighted = (
        jax.lax.collapse(x, 2, 4).astype(keys.dtype) for x in (grouped, gradient.weighted)
    )

    def keys_first(x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape, (1, 1, *grouped.shape[2:4], 1))
        return jax.lax.collapse(jnp.broadcast_to(x, shape), 2, 4).mT

    pairs, for_keys = "rhkd,rhqd->rhkq", "rhkq,rhqd->rhkd"
    masks = jnp.where(keys_first(visible), 0, MASKED)
    weights = jnp.exp(products.einsum(pairs, keys, queries) + masks - keys_first(peak))
    d_scores = weights * (products.einsum(pairs, values, d_weighted) + keys_first(gradient.total))
    weights, d_scores = weights.astype(keys.dtype), d_scores.astype(keys.dtype)
    d_keys = products.einsum(for_keys, d_scores, queries, keys.dtype)
    d_values = products.einsum(for_keys, weights, d_weighted, keys.dtype)
    d_queries = products.contract_rows(d_scores, keys).reshape(grouped.shape)
    return d_queries, d_keys, d_values, None


_attend.defvjp(_attend_forward, _attend_backward)


def attend_causally(
    products: Products,
    queries: Array,
    keys: Array,
    values: Array,
    window: Window | None,
    *,
    block: int,
) -> Partial:
    """Rows are padded on the right, so the causal mask alone hides the padding.

    One `block` of queries meets one of keys at a time, and no block of keys that comes after it.
    """
    tokens = keys.shape[2]
    if tokens <= block:
        at = jnp.arange(tokens)
        visible = within(window, jnp.tri(tokens, dtype=bool), at[:, None], at)
        return _attend(products, queries, keys, values, visible)
    blocks = _blocks(queries, 3, block), _blocks(keys, 2, block), _blocks(values, 2, block)
    return jax.tree.map(
        lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 3), 3, 5)[:, :, :, :tokens],
        _attend_in_pairs(products, window, *blocks),
    )


def _fold_pairs(
    keys: Array,
    window: Window | None,
    body: Callable[[Array, Array, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `body` with a block of queries' index, a block of keys' index, and their mask."""
    count, size = len(keys), keys.shape[3]

    def visit(carry: Carry, pair: tuple) -> tuple[Carry, None]:
        (own, other), at = pair, jnp.arange(size)
        earlier = jnp.tri(size, dtype=bool) | (other < own)
        visible = within(window, earlier, own * size + at[:, None], other * size + at)
        return body(own, other, visible, carry), None

    return jax.lax.scan(visit, carry, np.tril_indices(count))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_in_pairs(
    products: Products, window: Window | None, queries: Array, keys: Array, values: Array
) -> Partial:
    def add_pair(own: Array, other: Array, visible: Array, whole: Partial) -> Partial:
        found = _attend(products, queries[own], keys[other], values[other], visible)
        merged = jax.tree.map(lambda x: x[own], whole).merge(found)
        return jax.tree.map(lambda x, part: _put(x, own, part), whole, merged)

    return _fold_pairs(keys, window, add_pair, Partial.of_no_keys(queries))


def _pairs_forward(products: Products, window: Window | None, *inputs: Array) -> tuple:
    partial = _attend_in_pairs(products, window, *inputs)
    return partial, (*inputs, partial.peak, window)


def _pairs_backward(products: Products, saved: tuple, gradient: Partial) -> tuple:
    queries, keys, values, peak, window = saved

    def add_pair(own: Array, other: Array, visible: Array, sums: list[Array]) -> list[Array]:
        inputs = queries[own], keys[other], values[other], visible, peak[own]
        *parts, _ = _attend_backward(products, inputs, jax.tree.map(lambda x: x[own], gradient))
        places = zip(sums, (own, other, other), parts, strict=True)
        return [_put(x, at, x[at] + part) for x, at, part in places]

    zeros = [jnp.zeros(x.shape, jnp.float32) for x in saved[:3]]
    return None, *(x.astype(keys.dtype) for x in _fold_pairs(keys, window, add_pair, zeros))


_attend_in_pairs.defvjp(_pairs_forward, _pairs_backward)


def _put(blocks: Array, index: Array, block: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, 0)


def _blocks(x: Array, axis: int, most: int) -> Array:
    """Cuts `axis` into equal blocks, padded with zeros and stacked in front."""
    count = -(-x.shape[axis] // most)
    x = jnp.pad(x, [(0, -size % count * (at == axis)) for at, size in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)


def attend_to_prefix(
    products: Products,
    queries: Array,
    keys: Array,
    values: Array,
    length: Int[Array, " prefixes"],
    window: Window | None,
    gap: Int[Array, " rows"] | int = 0,
) -> Partial:
    """Each prefix serves a run of adjacent rows, and is read once for all of them.

    `gap` counts the tokens of a row that lie between its prefix and its queries.
    """
    rows, kv_heads, group, tokens, head_dim = queries.shape
    prefixes, slots = keys.shape[0], jnp.arange(keys.shape[2])
    folded = queries.reshape(prefixes, -1, kv_heads, group, tokens, head_dim).swapaxes(1, 2)
    folded = folded.reshape(prefixes, kv_heads, -1, tokens, head_dim)
    visible = slots < length[:, None, None, None, None]

    starts = length[:, None] + jnp.broadcast_to(gap, rows).reshape(prefixes, -1).repeat(group, 1)
    positions = starts[:, None, :, None, None] + jnp.arange(tokens)[:, None]

    def attend_block(keys: Array, values: Array, slots: Array, visible: Array) -> Partial:
        visible = within(window, visible, positions, slots)
        return _attend(products, folded, as_floats(keys), as_floats(values), visible)

    @jax.checkpoint
    def add_block(so_far: Partial, block: tuple[Array, ...]) -> tuple[Partial, None]:
        wanted = block[-1].any()
        merged = jax.lax.cond(wanted, lambda: so_far.merge(attend_block(*block)), lambda: so_far)
        return merged, None

    def unfold(x: Array) -> Array:
        x = x.reshape(prefixes, kv_heads, -1, group, tokens, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(rows, kv_heads, group, tokens, -1)

    if len(slots) <= _PREFIX_BLOCK:
        return jax.tree.map(unfold, attend_block(keys, values, slots, visible))
    slot_axes = (keys, 2), (values, 2), (slots, 0), (visible, 4)
    blocks = tuple(_blocks(x, at, _PREFIX_BLOCK) for x, at in slot_axes)
    return jax.tree.map(unfold, jax.lax.scan(add_block, Partial.of_no_keys(folded), blocks)[0])


def attend_to_cache(
    products: Products,
    queries: Array,
    read: Callable[[Array, int], KeysAndValues],
    window: Window | None,
    *,
    length: Int[Array, " rows"],
    filled: Array,
    capacity: int,
    block: int,
) -> Partial:
    """Reads the cache in blocks as far as `filled`, so its capacity costs no time.

    `read(start, count)` gives a block. The queries follow `length` tokens.
    """
    own_slots = length[:, None] + jnp.arange(queries.shape[3])

    def add_block(index: Array, so_far: Partial) -> Partial:
        start = jnp.minimum(index * block, capacity - block)  # the last block may overlap
        here = start + jnp.arange(block)
        visible = (here >= index * block) & (here <= own_slots[:, None, None, :, None])
        visible = within(window, visible, own_slots[:, None, None, :, None], here)
        return so_far.merge(_attend(products, queries, *read(start, block), visible))

    if block == capacity:
        return add_block(jnp.int32(0), Partial.of_no_keys(queries))
    blocks = jnp.maximum(-(-filled // block), 1)
    return jax.lax.fori_loop(0, blocks, add_block, Partial.of_no_keys(queries))
