"""Decoding with the layers in a scan: quick to compile, and it reads only what is filled.

Each layer loops over the cache's filled blocks, and the batch shrinks as its rows finish. That
suits a CPU. Prefixes, which run once, take this path on every platform.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.engine import attention
from ragen_jax.engine.cache import Cache, empty_cache, prefix_for, read, write
from ragen_jax.engine.compaction import Advance, Unfinished, Work, while_any
from ragen_jax.engine.context import ContextSize, KVContext
from ragen_jax.engine.network import Network, by_key_head
from ragen_jax.engine.subset import Subset
from ragen_jax.models.decoder import Params
from ragen_jax.models.window import Window
from ragen_jax.sharding import constrain
from ragen_jax.text.span import Tokens


@dataclass(frozen=True)
class Scanned:
    network: Network
    shrink_by: tuple[int, ...] = ()

    def arrange(self, fused: Params) -> Params:
        return fused

    def open(self, prefix: Cache, rows: int, size: ContextSize) -> tuple[Cache, Cache]:
        return prefix, empty_cache(self.network, rows, size.max_length + size.chunk)

    def slots_held(self, rows: int, groups: int, size: ContextSize) -> int:
        """By a device with so many rows and groups."""
        return rows * (size.max_length + size.chunk) + groups * size.max_prefix

    def narrowed(self, subset: Subset, prefix: Cache, cache: Cache) -> tuple[Cache, Cache]:
        """What `run` takes for only these rows. `cache.with_rows` takes its result back."""
        rows = len(cache.length)
        groups = subset.take(jnp.arange(rows) // (rows // len(prefix.length)))
        return Cache(*constrain([x[groups] for x in prefix[:3]], "rows")), Cache(
            *subset.take(cache[:3])
        )

    def while_any(
        self, unfinished: Unfinished[Work], advance: Advance[Cache, Work], cache: Cache, work: Work
    ) -> tuple[Cache, Work]:
        return while_any(unfinished, advance, cache, work, self.shrink_by)

    def decode_while_any(
        self,
        unfinished: Unfinished[Work],
        advance: Callable[[Cache, Cache, Work], tuple[Cache, Work]],
        context: KVContext,
        work: Work,
    ) -> tuple[Cache, Work]:
        """As `while_any`, for an `advance` that takes the prefix first and adds one token."""
        # Where episodes run long, even a small model repays compiling the smaller batches.
        shrink_by = self.network.tuning.shrink_by if context.block else self.shrink_by
        add_token = functools.partial(advance, context.prefix)
        return while_any(unfinished, add_token, context.cache, work, shrink_by)

    def run(
        self, weights: Params, tokens: Tokens, prefix: Cache | None, cache: Cache
    ) -> tuple[Array, Cache]:
        """The hidden states of `tokens`, which follow `prefix` and `cache`, and are added to it."""
        start, length = cache.length, cache.length + tokens.length
        filled = jnp.max(length, where=tokens.length > 0, initial=0)
        if prefix is not None:
            shared = jnp.repeat(prefix.length, len(cache.keys) // len(prefix.length))
            start += cache.subset.take(shared) if cache.subset else shared
            prefix = prefix_for(cache, prefix) if cache.subset else prefix
        x, rotations = self.network.embed(weights, tokens.data, start)

        def run_layer(carry: tuple[Array, Cache], layer: tuple[Array, Params]) -> tuple:
            (x, cache), (index, own) = carry, layer
            rotation, window = self.network.of_layer(rotations, index)

            def attend(queries: Array, keys: Array, values: Array) -> tuple[Array, Cache]:
                written = write(cache, index, keys, values)
                return self._attend(queries, prefix, written, index, filled, window), written

            return self.network.layer(own, x, rotation, attend), None

        # The cache is carried, not scanned over, so that it is updated in place.
        layers = jnp.arange(self.network.architecture.layers), weights["layers"]
        (x, cache), _ = jax.lax.scan(run_layer, (x, cache), layers)
        return self.network.final_norm(weights, x), cache._replace(length=length)

    decode = run

    def _attend(
        self,
        queries: Array,
        prefix: Cache | None,
        cache: Cache,
        layer: Array,
        filled: Array,
        window: Window | None,
    ) -> Array:
        products, grouped = self.network.products, by_key_head(queries, cache.keys.shape[2])
        attended = attention.attend_to_cache(
            products,
            grouped,
            lambda start, count: read(cache, layer, start, count),
            window,
            length=cache.length,
            filled=filled,
            capacity=cache.keys.shape[3],
            block=self.network.tuning.block_of(cache.keys.shape[3]),
        )
        if prefix is None:
            return attended.normalized().reshape(queries.shape)
        shared = *read(prefix, layer, 0, prefix.keys.shape[3]), prefix.length, window
        if (subset := cache.subset) and not prefix.subset:
            # Back in their places, the rows of a group still read their prefix once between them.
            blank = jnp.zeros((len(cache.keys), *grouped.shape[1:]), grouped.dtype)
            spread = subset.put(blank, grouped)
            gap = subset.put(jnp.zeros(len(blank), cache.length.dtype), cache.length)
            before = subset.take(attention.attend_to_prefix(products, spread, *shared, gap))
        else:
            before = attention.attend_to_prefix(products, grouped, *shared, cache.length)
        return attended.merge(before).normalized().reshape(queries.shape)
