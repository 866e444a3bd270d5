"""Decoding for accelerators: a token is a straight line of kernels, which can be one CUDA graph.

Layers are unrolled, each with buffers of its own that are written in place. A token attends to
the whole of those buffers, so the token loop runs on a few static lengths in turn: a short copy
of the cache for as long as every row fits, then a longer one. Slicing inside the loop would not
do, since XLA on GPU copies the slice of the values at every token.

A group's prefix is computed once, and then copied to each of its rows. Reading it once a group
would take five more kernels a layer.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ragen_jax.engine import attention
from ragen_jax.engine.cache import Cache, KeysAndValues
from ragen_jax.engine.compaction import Advance, Unfinished, Work, most_on_a_shard
from ragen_jax.engine.context import ContextSize, KVContext
from ragen_jax.engine.network import Network, by_key_head
from ragen_jax.engine.storage import as_floats, as_stored
from ragen_jax.engine.subset import Subset
from ragen_jax.models.decoder import Params
from ragen_jax.models.rotary import Rotation
from ragen_jax.models.window import Window, within
from ragen_jax.sharding import by_shard, constrain, row_shards
from ragen_jax.text.span import Tokens

_LENGTH_SHARES = (1 / 5, 1 / 2, 1)  # of an episode's usual tokens after the prefix
_LONGEST_SHARE = 0.55  # of the cache: a longer copy would save too little for its memory
_DEVICE_SHARE = 0.55  # of its memory: the most for the cache and a copy together
_LENGTH_STEP = 64
_LAST_SHARE = 8  # under a window, the last rows to write go on alone once they are one in so many
_GROUP_STEP = 8  # XLA pads products to this for cuBLAS, and would copy the scores to do so
_SHORTEST = 256  # after the prefix; below this, the weights take far longer to read than the cache


@struct.dataclass
class LayerCaches:
    """Each layer's keys and values, `[rows, kv_heads, slots, head_dim]`, from the prefix on."""

    layers: tuple[KeysAndValues, ...]
    length: Int[Array, " rows"]  # after the prefix
    short_lengths: tuple[int, ...] = struct.field(pytree_node=False, default=())  # in slots

    def _replace(self, **changes: object) -> "LayerCaches":
        return self.replace(**changes)  # type: ignore[attr-defined]

    def with_rows(self, subset: Subset, narrow: "LayerCaches") -> "LayerCaches":
        """After work on the copy that `Unrolled.narrowed` gave."""
        layers, length = subset.put((self.layers, self.length), (narrow.layers, narrow.length))
        return self._replace(layers=constrain(layers, "rows", "heads"), length=length)


class PrefixLengths(NamedTuple):
    """All that is left to know of prefixes whose keys and values are in their rows' caches."""

    length: Int[Array, " groups"]

    def end_of(self, cache: LayerCaches) -> Int[Array, " rows"]:
        """Each row's first free slot."""
        return cache.length + self.length.repeat(len(cache.length) // len(self.length))


@dataclass(frozen=True)
class Unrolled:
    network: Network

    def arrange(self, fused: Params) -> Params:
        layers = range(self.network.architecture.layers)
        own = (jax.tree.map(lambda x, at=at: x[at], fused["layers"]) for at in layers)
        return fused | {"layers": tuple(own)}

    def open(
        self, prefix: Cache, rows: int, size: ContextSize
    ) -> tuple[PrefixLengths, LayerCaches]:
        *short_lengths, slots = self._lengths(-(-rows // row_shards()), size)

        def for_rows(stacked: Array) -> Iterator[Array]:
            for own in jnp.unstack(stacked, axis=1):
                own = jnp.pad(own, [(0, 0), (0, 0), (0, slots - size.max_prefix), (0, 0)])
                yield constrain(own.repeat(rows // len(own), 0), "rows", "heads")

        layers = tuple(zip(for_rows(prefix.keys), for_rows(prefix.values), strict=True))
        cache = LayerCaches(layers, jnp.zeros(rows, jnp.int32), tuple(short_lengths))
        return PrefixLengths(prefix.length), cache

    def slots_held(self, rows: int, groups: int, size: ContextSize) -> int:
        """By a device with so many rows and groups: the cache, and its longest short copy."""
        return rows * sum(self._lengths(rows, size)[-2:])

    def _lengths(self, rows: int, size: ContextSize) -> list[int]:
        """The slots of each short copy that a device with `rows` has room for, then the cache's."""
        slots = _whole_steps(size.max_prefix + size.max_length + size.chunk)
        if self.network.is_small:
            return [slots]
        platform, slot_bytes = self.network.platform, rows * self.network.slot_bytes
        usual = min(size.usual_length, size.max_length)
        short = (size.max_prefix + max(usual * share, _SHORTEST) for share in _LENGTH_SHARES)
        useful = {x for x in map(_whole_steps, short) if x <= _LONGEST_SHARE * slots}
        held = (x for x in useful if platform.has_room_for((slots + x) * slot_bytes, _DEVICE_SHARE))
        return [*sorted(held), slots]

    def narrowed(
        self, subset: Subset, prefix: PrefixLengths, cache: LayerCaches
    ) -> tuple[PrefixLengths, LayerCaches]:
        """What `run` takes for only these rows. `cache.with_rows` takes its result back."""
        shared = prefix.end_of(cache) - cache.length
        layers = constrain(subset.take(cache.layers), "rows", "heads")
        return PrefixLengths(subset.take(shared)), LayerCaches(layers, subset.take(cache.length))

    def while_any(
        self,
        unfinished: Unfinished[Work],
        advance: Advance[LayerCaches, Work],
        cache: LayerCaches,
        work: Work,
    ) -> tuple[LayerCaches, Work]:
        return jax.lax.while_loop(
            lambda loop: unfinished(loop[1]).any(), lambda loop: advance(*loop), (cache, work)
        )

    def decode_while_any(
        self,
        unfinished: Unfinished[Work],
        advance: Callable[[PrefixLengths, LayerCaches, Work], tuple[LayerCaches, Work]],
        context: KVContext,
        work: Work,
    ) -> tuple[LayerCaches, Work]:
        """As `while_any`, for an `advance` that takes the prefix first and adds one token."""
        prefix, cache = context.prefix, context.cache
        few = by_shard(cache.length).shape[1] // _LAST_SHARE if context.block else 0

        def goes_on(slots: int | None, loop: tuple[LayerCaches, Work]) -> Array:
            writing = unfinished(loop[1])
            if not slots:
                return most_on_a_shard(writing) > few if few else writing.any()
            longest = jnp.where(writing, prefix.end_of(loop[0]), -1).max()
            return (goes_on(None, loop) if few else longest >= 0) & (longest < slots)

        def add_tokens(slots: int | None, *loop: Any) -> tuple[LayerCaches, Work]:
            condition = functools.partial(goes_on, slots)
            return jax.lax.while_loop(condition, lambda x: advance(prefix, *x), loop)

        for slots in cache.short_lengths:
            short = jax.tree.map(lambda x, slots=slots: x[:, :, :slots], cache.layers)
            part, work = add_tokens(slots, cache._replace(layers=short), work)
            put_back = functools.partial(jax.lax.dynamic_update_slice, start_indices=(0,) * 4)
            cache = part._replace(layers=jax.tree.map(put_back, cache.layers, part.layers))
        cache, work = add_tokens(None, cache, work)
        if not few:
            return cache, work
        subset = Subset.covering(unfinished(work), few)
        own, narrow = self.narrowed(subset, prefix, cache)
        add_token = functools.partial(advance, own)
        narrow, last = self.while_any(unfinished, add_token, narrow, subset.take(work))
        return cache.with_rows(subset, narrow), subset.put(work, last)

    def run(
        self, weights: Params, tokens: Tokens, prefix: PrefixLengths, cache: LayerCaches
    ) -> tuple[Array, LayerCaches]:
        """The hidden states of `tokens`, which follow `prefix` and `cache`, and are added to it."""
        return self._run(_attend_to_blocks, weights, tokens, prefix, cache)

    def decode(
        self, weights: Params, tokens: Tokens, prefix: PrefixLengths, cache: LayerCaches
    ) -> tuple[Array, LayerCaches]:
        """As `run`, for one token a row, with no loop and no conditional."""
        return self._run(_attend_to_all, weights, tokens, prefix, cache)

    def _run(
        self,
        attend: Callable[..., Array],
        weights: Params,
        tokens: Tokens,
        prefix: PrefixLengths,
        cache: LayerCaches,
    ) -> tuple[Array, LayerCaches]:
        network, length = self.network, cache.length + tokens.length
        start = prefix.end_of(cache)
        x, rotations = network.embed(weights, tokens.data, start)
        filled = jnp.max(start + tokens.length, where=tokens.length > 0, initial=0)

        @jax.jit  # traced once for all layers of a kind
        def run_layer(
            own: Params,
            x: Array,
            buffers: KeysAndValues,
            rotation: Rotation,
            window: Window | None,
            *extent: Array,
        ) -> tuple[Array, KeysAndValues]:
            def write_and_attend(queries: Array, *new: Array) -> tuple[Array, KeysAndValues]:
                keys, values = map(functools.partial(_write, extent[0]), buffers, new)
                grouped = by_key_head(queries, keys.shape[1])
                attended = attend(network, grouped, (keys, values), window, *extent)
                return attended.reshape(queries.shape), (keys, values)

            return network.layer(own, x, rotation, write_and_attend)

        written = []
        for index, (own, buffers) in enumerate(zip(weights["layers"], cache.layers, strict=True)):
            rotation, window = network.of_layer(rotations, index)
            x, buffers = run_layer(own, x, buffers, rotation, window, start, filled)
            written.append(buffers)
        return network.final_norm(weights, x), cache._replace(layers=tuple(written), length=length)


def _attend_to_all(
    network: Network,
    queries: Array,
    buffers: KeysAndValues,
    window: Window | None,
    start: Array,
    _: Array,
) -> Array:
    """A plain softmax, which XLA makes one kernel of."""
    (keys, values), products = map(as_floats, buffers), network.products
    group = queries.shape[2]
    padded = jnp.pad(queries[:, :, :, 0], [(0, 0), (0, 0), (0, -group % _GROUP_STEP), (0, 0)])
    scores = products.einsum("rhgd,rhkd->rhgk", padded.astype(keys.dtype), keys)
    slots, own = jnp.arange(keys.shape[2]), start[:, None, None, None]
    visible = within(window, slots <= own, own, slots)
    weights = jax.nn.softmax(jnp.where(visible, scores, attention.MASKED))
    attended = products.einsum(
        "rhgk,rhkd->rhgd", weights.astype(values.dtype), values, queries.dtype
    )
    return attended[:, :, :group]


def _attend_to_blocks(
    network: Network,
    queries: Array,
    buffers: KeysAndValues,
    window: Window | None,
    start: Array,
    filled: Array,
) -> Array:
    def read(first: Array, count: int) -> KeysAndValues:
        keys, values = (jax.lax.dynamic_slice_in_dim(x, first, count, 2) for x in buffers)
        return as_floats(keys), as_floats(values)

    return attention.attend_to_cache(
        network.products,
        queries,
        read,
        window,
        length=start,
        filled=filled,
        capacity=buffers[0].shape[2],
        block=network.tuning.block_of(buffers[0].shape[2]),
    ).normalized()


def _write(start: Array, buffer: Array, new: Float[Array, "rows kv_heads tokens dim"]) -> Array:
    """A finished row may be longer than a short copy of the cache; its write is dropped."""

    def of_head(own: Array, at: Array, new: Array) -> Array:
        return own.at[at].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

    slots = start[:, None] + jnp.arange(new.shape[2])
    # Under vmap the write stays on the row's own device; indexing would gather the cache.
    return jax.vmap(jax.vmap(of_head, (0, None, 0)))(buffer, slots, as_stored(new, buffer.dtype))


def _whole_steps(slots: float) -> int:
    return _LENGTH_STEP * int(-(-slots // _LENGTH_STEP))
