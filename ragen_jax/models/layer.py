"""One decoder layer: attention, then a gated MLP. Its caller says how to attend."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.fusing import split_columns
from ragen_jax.models.rotary import Rotation
from ragen_jax.sharding import constrain

# From scaled queries, keys and values, each `[rows, heads, tokens, head_dim]`, to the attended
# values in the queries' shape, and anything that the caller wants back.
Attend: TypeAlias = Callable[[Array, Array, Array], tuple[Array, Any]]
Matmul: TypeAlias = Callable[[Array, Array, DTypeLike], Array]  # the last is the result's type
Ranks: TypeAlias = tuple[tuple[str, int], ...]  # the linear layers that have adapters, by name

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": nn.silu,
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
}


def plain_matmul(x: Array, weights: Array, dtype: DTypeLike) -> Array:
    """At full precision on every platform."""
    return jnp.matmul(x, weights, precision="highest", preferred_element_type=dtype)


class RMSNorm(nn.Module):
    """Flax's multiplies in another order, which XLA on GPU cannot make one kernel of."""

    epsilon: float
    offset: float = 0.0  # kept apart from the weight, which bfloat16 then holds as it is stored

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.constant(1 - self.offset), x.shape[-1:])
        if self.offset:
            scale = scale.astype(jnp.float32) + self.offset
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.epsilon)
        return (y * scale).astype(x.dtype)


class Linear(nn.Module):
    """x W + b."""

    features: int
    matmul: Matmul
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = self.product(x, kernel.astype(x.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return checkpoint_name(y.astype(x.dtype), "product")

    def product(self, x: Array, kernel: Array) -> Array:
        """In float32 where more is added to it, so that a sum is rounded once."""
        return self.matmul(x, kernel, jnp.float32 if self.use_bias else x.dtype)


class LoraLinear(Linear):
    """x W + scale x A B + b, where A and B are a LoRA adapter (arXiv 2106.09685)."""

    rank: int = 1
    scale: float = 1.0

    def product(self, x: Array, kernel: Array) -> Array:
        a = self.param("lora_a", nn.initializers.lecun_uniform(), (x.shape[-1], self.rank))
        b = self.param("lora_b", nn.initializers.zeros, (self.rank, self.features))
        y = self.matmul(x, kernel, jnp.float32)
        # Or XLA on GPU makes one product of the two, and copies the kernel at every token.
        apart = jax.lax.optimization_barrier(x)
        low_rank = (self.matmul(apart, a.astype(x.dtype), jnp.float32) * self.scale).astype(x.dtype)
        return y + self.matmul(low_rank, b.astype(x.dtype), jnp.float32)


# It is cheaper to redo than to store.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
def _gated(activation: str, gate: Array, up: Array) -> Array:
    return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * up).astype(up.dtype)  # rounded once


class Layer(nn.Module):
    """It computes in the type of its input. With `fused`, its weights are `fusing.fuse`'s."""

    architecture: Architecture
    lora_scale: float = 1.0
    lora_ranks: Ranks = ()
    matmul: Matmul = plain_matmul
    fused: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows tokens width"], rotation: Rotation, attend: Attend
    ) -> tuple[Array, Any]:
        shape, (rows, tokens, _) = self.architecture, x.shape
        norm = functools.partial(RMSNorm, shape.norm_eps, shape.norm_offset)

        def dense(features: int, name: str, use_bias: bool = False) -> Linear:
            if rank := dict(self.lora_ranks).get(name):
                return LoraLinear(features, self.matmul, use_bias, rank, self.lora_scale, name=name)
            return Linear(features, self.matmul, use_bias, name=name)

        def linears(h: Array, name: str, sizes: Mapping[str, int], bias: bool) -> list[Array]:
            if self.fused:
                joined = dense(sum(sizes.values()), use_bias=bias, name=name)(h)
                return split_columns(joined, list(sizes.values()))
            return [dense(size, use_bias=bias, name=own)(h) for own, size in sizes.items()]

        def output(h: Array, name: str) -> Array:
            y = dense(shape.width, name=name)(h)
            return norm(name=f"{name}_norm")(y) if shape.sandwich_norms else y

        heads = {"query": shape.heads, "key": shape.kv_heads, "value": shape.kv_heads}
        sizes = {name: count * shape.head_dim for name, count in heads.items()}
        q, k, v = (
            y.reshape(rows, tokens, -1, shape.head_dim)
            for y in linears(norm(name="attention_norm")(x), "qkv", sizes, shape.qkv_bias)
        )
        if shape.qk_norm:
            q, k = norm(name="query_norm")(q), norm(name="key_norm")(k)
        q, k = rotation(q * (shape.query_scalar or shape.head_dim) ** -0.5), rotation(k)
        with jax.named_scope("attention"):
            h, kept = attend(*constrain([y.swapaxes(1, 2) for y in (q, k, v)], "rows", "heads"))
        h = h.astype(x.dtype).swapaxes(1, 2).reshape(rows, tokens, -1)
        x += output(h, "out")

        sizes = dict.fromkeys(["gate", "up"], shape.mlp_width)
        gate, up = linears(norm(name="mlp_norm")(x), "gate_up", sizes, bias=False)
        x += output(_gated(shape.activation, gate, up), "down")
        return constrain(x, "rows"), kept
