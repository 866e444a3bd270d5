"""The decoder's parts as the engine runs them: on one platform, with one way to attend."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ragen_jax.engine.platform import Platform, Tuning
from ragen_jax.engine.products import Products
from ragen_jax.engine.storage import BITS, as_floats, as_stored
from ragen_jax.models import fusing, lora
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.models.layer import Attend, Layer, RMSNorm
from ragen_jax.models.rotary import Rotation, Rotations, rotation_of, rotations_at
from ragen_jax.models.window import Window, window_of
from ragen_jax.sharding import constrain

_MATRICES = ("kernel", "lora_a", "lora_b", "embedding", "unembedding")


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    platform: Platform
    tuning: Tuning
    cache_type: DTypeLike
    remat: str = "none"  # of `forward.REMAT_POLICIES`
    kernel: str | None = None  # of `kernels.KERNELS`

    @property
    def architecture(self) -> Architecture:
        return self.decoder.architecture

    @property
    def products(self) -> Products:
        return self.tuning.products

    @property
    def activations(self) -> int:
        """A token's: the measure of whether a further static size repays its compiling."""
        return self.architecture.layers * self.architecture.width

    @property
    def is_small(self) -> bool:
        """Whether further sizes of the batch or the cache would not repay their compiling."""
        return self.activations < self.tuning.worth_compiling

    @property
    def slot_bytes(self) -> int:
        """Of one token's keys and values in the cache, over all layers."""
        shape, itemsize = self.architecture, jnp.dtype(self.cache_type).itemsize
        return 2 * shape.layers * shape.kv_heads * shape.head_dim * itemsize

    def stored_type(self, dtype: DTypeLike) -> DTypeLike:
        return BITS if self.tuning.holds_bits and dtype == jnp.bfloat16 else dtype

    def fused(self, params: Params) -> Params:
        """Weights for a loop of forward passes: in the compute type, and with fewer products."""
        if _is_fused(params["layers"]):
            return params
        dtype = self.decoder.dtype

        def cast(path: tuple, weight: Array) -> Array:
            if path[-1].key not in _MATRICES:
                return weight  # as exact as in the update
            stored_type = self.stored_type(dtype) if path[-1].key == "kernel" else dtype
            return as_stored(weight.astype(dtype), stored_type)

        weights = jax.tree.map_with_path(cast, params)
        return weights | {"layers": fusing.fuse(weights["layers"])}

    def embed(
        self, weights: Params, ids: Int[Array, "rows tokens"], start: Int[Array, " rows"]
    ) -> tuple[Float[Array, "rows tokens width"], Rotations]:
        """The first layer's input, and the rotations of tokens from position `start` on."""
        x = constrain(self.decoder.embedded(weights["embedding"], ids), "rows")
        return x, rotations_at(self.architecture, start[:, None] + jnp.arange(ids.shape[1]))

    def of_layer(self, rotations: Rotations, index: int | Array) -> tuple[Rotation, Window | None]:
        """All that tells one layer from another, besides its weights."""
        return rotation_of(self.architecture, rotations, index), window_of(self.architecture, index)

    def layer(
        self, weights: Params, x: Array, rotation: Rotation, attend: Attend
    ) -> tuple[Array, Any]:
        """`weights` are one layer's, as stored or `fused`."""
        adapters = self.decoder.lora_scale, lora.ranks_of(weights)
        layer = Layer(self.architecture, *adapters, self.products, _is_fused(weights))
        return layer.apply({"params": jax.tree.map(as_floats, weights)}, x, rotation, attend)

    def final_norm(self, weights: Params, x: Array) -> Array:
        norm = RMSNorm(self.architecture.norm_eps, self.architecture.norm_offset)
        return norm.apply({"params": weights["final_norm"]}, x)  # type: ignore[return-value]

    def logits(self, head: Float[Array, "vocab width"], hidden: Array) -> Array:
        return self.products(hidden, head.astype(hidden.dtype), jnp.float32, "nm")


def _is_fused(layers: Params) -> bool:
    return fusing.FUSED.keys() <= layers.keys()


def by_key_head(queries: Array, kv_heads: int) -> Float[Array, "rows kv_heads group tokens dim"]:
    """The layout that `attention` takes."""
    return queries.reshape(len(queries), kv_heads, -1, *queries.shape[2:])
