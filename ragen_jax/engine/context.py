"""A batch of growing conversations, as the decoder's cache holds them."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from ragen_jax.sharding import constrain


@dataclass(frozen=True)
class ContextSize:
    """In tokens."""

    max_prefix: int  # that a group shares
    max_length: int  # of a row, after the prefix
    usual_length: int  # that few rows exceed
    chunk: int  # prefilled at a time
    rewinds: bool = False  # at every turn, so that a prompt is most of the work


@struct.dataclass
class KVContext:
    """The newest token of each row is not in the cache yet: running it predicts the next one."""

    prefix: Any  # one row a group, in the form that the engine's `Decoding` takes
    cache: Any  # one row an episode, likewise
    newest: Int[Array, " rows"]
    chunk: int = struct.field(pytree_node=False)  # tokens prefilled at a time
    # With this, so many rows of a device are prefilled at a time, and only those that have tokens.
    block: int = struct.field(pytree_node=False, default=0)

    @property
    def length(self) -> Int[Array, " rows"]:
        """The tokens after the prefix."""
        return self.cache.length + 1

    def rewound(self, prefix_length: Int[Array, " groups"], newest: Array) -> "KVContext":
        """Back to the first tokens of the prefix, which `newest` follows."""
        emptied = self.cut_to(jnp.zeros_like(self.cache.length), newest)
        return replace(emptied, prefix=self.prefix._replace(length=prefix_length))

    def cut_to(self, kept: Int[Array, " rows"], newest: Array) -> "KVContext":
        """With only the first `kept` tokens after the prefix, which `newest` follows."""
        return replace(self, cache=self.cache._replace(length=kept), newest=newest)

    def placed(self) -> "KVContext":
        """Pinned to the mesh, for a context that passes from one program to the next."""
        heads_at = {4: ("heads",), 5: (None, "heads")}
        return jax.tree.map(lambda x: constrain(x, "rows", *heads_at.get(x.ndim, ())), self)
