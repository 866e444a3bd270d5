"""Keys and values of tokens already seen, with all layers in one buffer."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from ragen_jax.engine.network import Network
from ragen_jax.engine.storage import as_floats, as_stored
from ragen_jax.engine.subset import Subset
from ragen_jax.sharding import constrain

KeysAndValues: TypeAlias = tuple[Array, Array]

_ALL_AXES = tuple(range(5))


class Cache(NamedTuple):
    """Each row is filled up to its own `length`; what lies beyond is never attended to.

    Rows come first: with any other axis there, XLA transposes the whole cache for every write.
    With a `subset`, only those rows are in use and have a `length`. They stay where they are.
    """

    keys: Shaped[Array, "stored_rows layers kv_heads capacity head_dim"]
    values: Shaped[Array, "stored_rows layers kv_heads capacity head_dim"]
    length: Int[Array, " rows"]
    subset: Subset | None = None

    def with_rows(self, subset: Subset, narrow: "Cache") -> "Cache":
        """After work on the copy that `Scanned.narrowed` gave."""
        return Cache(*subset.put(self[:3], narrow[:3]))


def empty_cache(network: Network, rows: int, capacity: int) -> Cache:
    """Room for the keys and values of `capacity` tokens a row."""
    architecture, dtype = network.architecture, network.stored_type(network.cache_type)
    shape = (rows, architecture.layers, architecture.kv_heads, capacity, architecture.head_dim)
    zeros = constrain(jnp.zeros(shape, dtype), "rows", None, "heads")
    return Cache(zeros, zeros, jnp.zeros(rows, jnp.int32))


def prefix_for(cache: Cache, prefix: Cache) -> Cache:
    """`prefix` with one row for each of the cache's subset, unless that would be more to read."""
    assert cache.subset is not None
    places, prefixes = cache.subset.places, len(prefix.keys)
    if places.size > prefixes or prefixes % len(places):
        return prefix
    subset = Subset(places // (len(cache.keys) // prefixes))
    return prefix._replace(length=subset.take(prefix.length), subset=subset)


def read(cache: Cache, layer: Array, start: Array | int, count: int) -> KeysAndValues:
    """Each is `[rows, kv_heads, count, head_dim]`. Only these slots are touched."""

    def block(buffer: Array, row: Array | int, rows: int) -> Array:
        sizes = rows, 1, buffer.shape[2], count, buffer.shape[4]
        return jax.lax.dynamic_slice(buffer, (row, layer, 0, start, 0), sizes)[:, 0]

    def from_buffer(buffer: Array) -> Array:
        if cache.subset is None:
            return block(buffer, 0, len(buffer))
        of_shard = jax.vmap(lambda own, row: block(own, row, 1)[0], (None, 0))
        return cache.subset.on_shards(of_shard, buffer)

    return as_floats(from_buffer(cache.keys)), as_floats(from_buffer(cache.values))


def write(cache: Cache, layer: Array, keys: Array, values: Array) -> Cache:
    """Stores `[rows, kv_heads, tokens, head_dim]` at each row's length, leaving the length as is.

    The caller keeps `length + tokens` within the capacity: a write past the end would be moved
    back over earlier tokens.
    """

    def write_row(buffer: Array, new: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice(buffer, new[None], (layer, 0, start, 0))

    def write_rows(buffer: Array, rows: Array, new: Array, starts: Array) -> Array:
        corners = jnp.stack(jnp.broadcast_arrays(rows, layer, 0, starts, 0), -1)
        axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4, 5), (), _ALL_AXES)
        return jax.lax.scatter(
            buffer, corners, new[:, None, None], axes, unique_indices=True, mode="clip"
        )

    def into(buffer: Array, new: Array) -> Array:
        new = as_stored(new, buffer.dtype)
        if cache.subset is not None:
            return cache.subset.on_shards(write_rows, buffer, new, cache.length)
        # Under vmap the write stays on the row's own device; indexing would gather the cache.
        return jax.vmap(write_row)(buffer, new, cache.length)

    return cache._replace(keys=into(cache.keys, keys), values=into(cache.values, values))
