"""Some rows of a sharded batch, which stay on their devices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ragen_jax.sharding import PyTree, by_shard, constrain


class Subset(NamedTuple):
    """As many rows from each shard as from any other, so that no row changes its device."""

    places: Int[Array, "shard count"]  # within the shard

    @staticmethod
    def covering(wanted: Bool[Array, " rows"] | Int[Array, " rows"], count: int) -> "Subset":
        """The `count` rows of each shard that are `wanted`, or that have the largest numbers."""
        order = jnp.argsort(by_shard(wanted), 1, stable=True, descending=True)
        return Subset(constrain(order[:, :count], "rows"))

    def on_shards(self, function: Callable[..., Array], whole: Array, *parts: Array) -> Array:
        """Joins `function(rows, places, *chosen rows)` of each shard along the rows."""
        if len(self.places) == 1:  # with one KV head, XLA on CPU would copy a cache to reshape it
            return function(whole, self.places[0], *parts)
        whole, *split = (x.reshape(len(self.places), -1, *x.shape[1:]) for x in (whole, *parts))
        results = jax.vmap(function)(whole, self.places, *split)
        return results.reshape(-1, *results.shape[2:])

    def take(self, whole: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self.on_shards(lambda own, at: own[at], x), whole)

    def put(self, whole: PyTree, part: PyTree) -> PyTree:
        def place(own: Array, at: Array, new: Array) -> Array:
            return own.at[at].set(new, unique_indices=True)

        return jax.tree.map(lambda x, new: self.on_shards(place, x, new), whole, part)
