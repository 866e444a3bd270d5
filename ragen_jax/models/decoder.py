"""One decoder for Llama, SmolLM2, Qwen2/2.5, Qwen3 and the built-in model."""

import functools
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ragen_jax.models import attention
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.cache import Cache, write
from ragen_jax.models.products import project
from ragen_jax.sharding import constrain
from ragen_jax.text.span import Tokens

Params: TypeAlias = dict[str, Any]
KeysAndValues: TypeAlias = tuple[Array, Array]


def _dense_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    return project(x, kernel).astype(x.dtype)


class Layer(nn.Module):
    architecture: Architecture
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        carry: tuple[Array, Cache | None],
        per_layer: tuple[Array, KeysAndValues | None],
        common: tuple[Array, Array, Array | None, Array | None],
    ) -> tuple[tuple[Array, Cache | None], KeysAndValues | None]:
        (x, cache), (index, prefix), (cos, sin, prefix_length, filled) = carry, per_layer, common
        shape = self.architecture
        rows, tokens, _ = x.shape
        dense = functools.partial(
            nn.Dense, use_bias=False, dtype=self.dtype, dot_general=_dense_product
        )
        norm = functools.partial(nn.RMSNorm, epsilon=shape.norm_eps, dtype=self.dtype)

        h = norm(name="attention_norm")(x)
        q, k, v = (
            dense(heads * shape.head_dim, use_bias=shape.qkv_bias, name=name)(h).reshape(
                rows, tokens, heads, shape.head_dim
            )
            for name, heads in dict(
                query=shape.heads, key=shape.kv_heads, value=shape.kv_heads
            ).items()
        )
        if shape.qk_norm:
            q, k = norm(name="query_norm")(q), norm(name="key_norm")(k)
        q, k = attention.rotate(q * shape.head_dim**-0.5, cos, sin), attention.rotate(k, cos, sin)
        q, k, v = constrain([y.swapaxes(1, 2) for y in (q, k, v)], "rows", "heads")
        q = q.reshape(rows, shape.kv_heads, -1, tokens, shape.head_dim)

        if cache is None or filled is None:
            attended = attention.attend_causally(q, k, v)
        else:
            cache = write(cache, index, k, v)
            attended = attention.attend_to_cache(q, cache, index, filled)
        if prefix is not None and prefix_length is not None:
            attended = attended.merge(attention.attend_to_prefix(q, *prefix, prefix_length))
        h = attended.normalized().transpose(0, 3, 1, 2, 4).reshape(rows, tokens, -1)
        x += dense(shape.width, name="out")(h)

        h = norm(name="mlp_norm")(x)
        h = nn.silu(dense(shape.mlp_width, name="gate")(h)) * dense(shape.mlp_width, name="up")(h)
        x += dense(shape.width, name="down")(h)
        return (constrain(x, "rows"), cache), (k, v) if cache is None else None


class Decoder(nn.Module):
    """Tokens to hidden states. Layer weights are stacked along a leading axis."""

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, tokens: Tokens, prefix: Cache | None = None, cache: Cache | None = None
    ) -> tuple[Float[Array, "rows tokens width"], Cache]:
        """Runs `tokens`, which follow `prefix` and then `cache`.

        `prefix` may have fewer rows than `tokens`: each then serves a run of adjacent rows. The
        returned cache is `cache` with the tokens added or, without one, just these tokens.
        """
        shape = self.architecture
        rows, width = tokens.data.shape
        table = (nn.initializers.normal(shape.width**-0.5), (shape.vocab_size, shape.width))
        embedding = self.param("embedding", *table)
        if not shape.tied_head:
            self.param("unembedding", *table)

        start = jnp.zeros(rows, jnp.int32) if cache is None else cache.length
        length = start + tokens.length
        if prefix is not None:
            start += jnp.repeat(prefix.length, rows // len(prefix.length))
        angles = attention.rotary_angles(shape, start[:, None] + jnp.arange(width))

        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False) if self.remat else Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
        )(shape, self.dtype, name="layers")
        # The cache is carried, not scanned over, so that it is updated in place.
        (x, cache), new = layers(
            (constrain(embedding[tokens.data].astype(self.dtype), "rows"), cache),
            (
                jnp.arange(shape.layers),
                prefix and (prefix.keys.swapaxes(0, 1), prefix.values.swapaxes(0, 1)),
            ),
            (jnp.cos(angles), jnp.sin(angles), prefix and prefix.length, cache and length.max()),
        )
        hidden = nn.RMSNorm(epsilon=shape.norm_eps, dtype=self.dtype, name="final_norm")(x)
        if cache is None:
            assert new is not None
            return hidden, Cache(new[0].swapaxes(0, 1), new[1].swapaxes(0, 1), length)
        return hidden, cache._replace(length=length)

    @nn.nowrap
    def run(
        self,
        params: Params,
        tokens: Tokens,
        prefix: Cache | None = None,
        cache: Cache | None = None,
    ) -> tuple[Array, Cache]:
        return self.apply({"params": params}, tokens, prefix, cache)  # type: ignore[return-value]

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        one_token = Tokens(jnp.zeros((1, 1), jnp.int32), jnp.ones(1, jnp.int32))
        return dict(self.init(key, one_token)["params"])

    @nn.nowrap
    def cast(self, params: Params) -> Params:
        """Weights in the compute type, for a loop that would otherwise cast them every token."""
        return jax.tree.map(lambda weight: weight.astype(self.dtype), params)
