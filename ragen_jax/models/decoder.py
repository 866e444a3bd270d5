"""One decoder for every model family, and for the built-in model."""

import functools
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.layer import Layer, Ranks, RMSNorm
from ragen_jax.models.rotary import rotation_of, rotations_at
from ragen_jax.models.window import Window, window_of, within

Params: TypeAlias = dict[str, Any]


class Decoder(nn.Module):
    """The plain forward pass, from whole sequences to hidden states. It defines the weights.

    Layer weights are stacked along a leading axis. The engine runs the same `Layer`, with caches,
    shared prefixes and fused kernels.
    """

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    lora_scale: float = 1.0
    lora_ranks: Ranks = ()

    @nn.compact
    def __call__(self, ids: Int[Array, "rows tokens"]) -> Float[Array, "rows tokens width"]:
        shape = self.architecture
        table = (nn.initializers.normal(shape.width**-0.5), (shape.vocab_size, shape.width))
        embedding = self.param("embedding", *table)
        if not shape.tied_head:
            self.param("unembedding", *table)
        rotations = rotations_at(shape, jnp.arange(ids.shape[1])[None])

        def run_layer(layer: Layer, x: Array, index: Array) -> tuple[Array, None]:
            attend = functools.partial(_causal_attention, window_of(shape, index))
            return layer(x, rotation_of(shape, rotations, index), attend)

        x, _ = nn.scan(
            run_layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=shape.layers,
        )(
            Layer(shape, self.lora_scale, self.lora_ranks, name="layers"),
            self.embedded(embedding, ids),
            jnp.arange(shape.layers),
        )
        return RMSNorm(shape.norm_eps, shape.norm_offset, name="final_norm")(x)

    def logits(self, ids: Int[Array, "rows tokens"]) -> Float[Array, "rows tokens vocab"]:
        """Of each next token, in float32. The engine never holds them all at once."""
        hidden, tied = self(ids), self.architecture.tied_head
        head: Array = self.get_variable("params", "embedding" if tied else "unembedding")
        return hidden.astype(jnp.float32) @ head.T.astype(jnp.float32)

    @nn.nowrap
    def embedded(self, embedding: Float[Array, "vocab width"], ids: Array) -> Array:
        """The first layer's input."""
        x, shape = embedding[ids].astype(self.dtype), self.architecture
        return x * shape.width**0.5 if shape.scaled_embedding else x

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        return dict(self.init(key, jnp.zeros((1, 1), jnp.int32))["params"])

    @nn.nowrap
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))

    @nn.nowrap
    def weight_count(self) -> int:
        return sum(weight.size for weight in jax.tree.leaves(self.param_shapes()))


def _causal_attention(
    window: Window | None, queries: Array, keys: Array, values: Array
) -> tuple[Array, None]:
    q, k, v = (x.swapaxes(1, 2) for x in (queries, keys, values))
    at = jnp.arange(keys.shape[2])
    visible = within(window, at <= at[:, None], at[:, None], at)
    return jax.nn.dot_product_attention(q, k, v, mask=visible, scale=1.0).swapaxes(1, 2), None
