"""Keys and values of tokens already seen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ragen_jax.models.architecture import Architecture
from ragen_jax.sharding import constrain


class Cache(NamedTuple):
    """Each row is filled up to its own `length`; what lies beyond is never attended to.

    Rows come first: with any other axis there, XLA transposes the whole cache for every write.
    """

    keys: Float[Array, "rows layers kv_heads capacity head_dim"]
    values: Float[Array, "rows layers kv_heads capacity head_dim"]
    length: Int[Array, " rows"]


def empty_cache(architecture: Architecture, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
    if jax.default_backend() == "cpu":
        dtype = jnp.float32  # a write into a bfloat16 buffer converts all of it there
    shape = (rows, architecture.layers, architecture.kv_heads, capacity, architecture.head_dim)
    zeros = constrain(jnp.zeros(shape, dtype), "rows", None, "heads")
    return Cache(zeros, zeros, jnp.zeros(rows, jnp.int32))


def write(cache: Cache, layer: Array, keys: Array, values: Array) -> Cache:
    """Stores `[rows, kv_heads, tokens, head_dim]` at each row's length, leaving the length as is.

    The caller keeps `length + tokens` within the capacity: a write past the end would be moved
    back over earlier tokens.
    """

    def write_row(buffer: Array, new: Array, start: Array) -> Array:
        new = new[None].astype(buffer.dtype)
        return jax.lax.dynamic_update_slice(buffer, new, (layer, 0, start, 0))

    # Under vmap the write stays on the row's own device; indexing by row would gather the cache.
    write_rows = jax.vmap(write_row)
    return cache._replace(
        keys=write_rows(cache.keys, keys, cache.length),
        values=write_rows(cache.values, values, cache.length),
    )
