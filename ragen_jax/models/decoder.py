"""One decoder for Llama, SmolLM2, Qwen2/2.5, Qwen3 and the built-in model."""

import functools
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ragen_jax.models import attention, fused
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.cache import Cache, prefix_for, read, write
from ragen_jax.models.products import project
from ragen_jax.sharding import constrain
from ragen_jax.text.span import Tokens

Params: TypeAlias = dict[str, Any]
KeysAndValues: TypeAlias = tuple[Array, Array]


# What the backward pass keeps of each layer, besides its input. The rest it computes again.
REMAT_POLICIES = {
    "none": None,
    "elementwise": jax.checkpoint_policies.save_only_these_names("product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Linear(nn.Module):
    """A dense layer, with a LoRA adapter if its parameters include one."""

    features: int
    dtype: DTypeLike
    lora_scale: float
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.astype(self.dtype)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = project(x, kernel.astype(self.dtype))
        if self.has_variable("params", "lora_a"):
            adapter = self.variables["params"]
            a, b = (adapter[name].astype(self.dtype) for name in ("lora_a", "lora_b"))
            y += project((project(x, a) * self.lora_scale).astype(self.dtype), b)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return checkpoint_name(y.astype(self.dtype), "product")


@functools.partial(jax.checkpoint, prevent_cse=False)  # cheaper to redo than to store
def _gated(gate: Array, up: Array) -> Array:
    return nn.silu(gate) * up


class Layer(nn.Module):
    architecture: Architecture
    dtype: DTypeLike
    kernel: str | None
    lora_scale: float

    @nn.compact
    def __call__(
        self,
        carry: tuple[Array, Cache | None],
        per_layer: tuple[Array, KeysAndValues | None],
        common: tuple[Array, Array, Cache | None, Array],
    ) -> tuple[tuple[Array, Cache | None], KeysAndValues | None]:
        (x, cache), (index, stored), (cos, sin, shared, filled) = carry, per_layer, common
        prefix = None
        if shared is not None:
            keys, values = stored or read(shared, index, 0, shared.keys.shape[3])
            prefix = keys, values, shared.length
        shape = self.architecture
        rows, tokens, _ = x.shape
        dense = functools.partial(Linear, dtype=self.dtype, lora_scale=self.lora_scale)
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
        with jax.named_scope("attention"):
            cache = cache and write(cache, index, k, v)
            # A kernel repeats the prefix for each row, which pays only if the rows are long.
            long = tokens >= max(fused.TILE, prefix[0].shape[2] if prefix else 0)
            if self.kernel and long and cache is None:
                h = fused.attend(self.kernel, q, k, v, prefix)
            else:
                own_prefixes = bool(shared and shared.subset)
                h = _attend_blockwise(q, k, v, prefix, cache, index, filled, own_prefixes)
        x += dense(shape.width, name="out")(h.swapaxes(1, 2).reshape(rows, tokens, -1))

        h = norm(name="mlp_norm")(x)
        h = _gated(dense(shape.mlp_width, name="gate")(h), dense(shape.mlp_width, name="up")(h))
        x += dense(shape.width, name="down")(h)
        return (constrain(x, "rows"), cache), (k, v) if cache is None else None


def _attend_blockwise(
    queries: Float[Array, "rows heads tokens head_dim"],
    keys: Array,
    values: Array,
    prefix: tuple[Array, Array, Array] | None,
    cache: Cache | None,
    layer: Array,
    filled: Array,
    own_prefixes: bool,
) -> Float[Array, "rows heads tokens head_dim"]:
    grouped = queries.reshape(*keys.shape[:2], -1, *keys.shape[2:])
    if cache is None:
        attended = attention.attend_causally(grouped, keys, values)
    else:
        attended = attention.attend_to_cache(grouped, cache, layer, filled)
    if prefix and cache and (subset := cache.subset) and not own_prefixes:
        # Back in their places, the rows of a group still read their prefix once between them.
        spread = subset.put(jnp.zeros((len(cache.keys), *grouped.shape[1:]), keys.dtype), grouped)
        attended = attended.merge(subset.take(attention.attend_to_prefix(spread, *prefix)))
    elif prefix:
        attended = attended.merge(attention.attend_to_prefix(grouped, *prefix))
    return attended.normalized().reshape(queries.shape)


class Decoder(nn.Module):
    """Tokens to hidden states. Layer weights are stacked along a leading axis."""

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    remat: str = "none"
    kernel: str | None = None  # of `fused.KERNELS`
    lora_scale: float = 1.0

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
        filled = jnp.max(length, where=tokens.length > 0, initial=0)
        if prefix is not None:
            shared = jnp.repeat(
                prefix.length, len(cache.keys if cache else start) // len(prefix.keys)
            )
            start += cache.subset.take(shared) if cache and cache.subset else shared
        angles = attention.rotary_angles(shape, start[:, None] + jnp.arange(width))

        by_layer = None
        if prefix and cache is None:  # scanned over, so that its gradient is stacked and not summed
            by_layer = prefix.keys.swapaxes(0, 1), prefix.values.swapaxes(0, 1)
        elif prefix and cache and cache.subset:
            prefix = prefix_for(cache, prefix)
        policy = REMAT_POLICIES[self.remat] if cache is None else None
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False, policy=policy) if policy else Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
        )(shape, self.dtype, self.kernel, self.lora_scale, name="layers")
        # The cache is carried, not scanned over, so that it is updated in place.
        (x, cache), new = layers(
            (constrain(embedding[tokens.data].astype(self.dtype), "rows"), cache),
            (
                jnp.arange(shape.layers),
                by_layer,
            ),
            (jnp.cos(angles), jnp.sin(angles), prefix, filled),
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
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.initial_params(jax.random.key(0)))

    @nn.nowrap
    def weight_count(self) -> int:
        return sum(weight.size for weight in jax.tree.leaves(self.param_shapes()))

    @nn.nowrap
    def cast(self, params: Params) -> Params:
        """Weights in the compute type, for a loop that would otherwise cast them every token."""
        return jax.tree.map(lambda weight: weight.astype(self.dtype), params)
