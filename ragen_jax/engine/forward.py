"""The forward pass of training: no cache, layers in a scan, and gradients into a shared prefix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ragen_jax.engine import accumulation, attention, kernels
from ragen_jax.engine.cache import KeysAndValues
from ragen_jax.engine.network import Network, by_key_head
from ragen_jax.models.decoder import Params
from ragen_jax.models.window import Window
from ragen_jax.text.span import Tokens

# What the backward pass keeps of each layer, besides its input. The rest it computes again.
REMAT_POLICIES = {
    "none": None,
    "elementwise": jax.checkpoint_policies.save_only_these_names("product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Prefix(NamedTuple):
    """Tokens that have been run. Each row serves a run of adjacent rows that continue it."""

    keys: Float[Array, "layers rows kv_heads tokens head_dim"]
    values: Float[Array, "layers rows kv_heads tokens head_dim"]
    length: Int[Array, " rows"]


class Outputs(NamedTuple):
    hidden: Float[Array, "rows tokens width"]
    prefix: Prefix  # these tokens alone, for others to continue
    totals: Params  # of the taps among the weights; see `accumulation`


def forward(
    network: Network, params: Params, tokens: Tokens, prefix: Prefix | None = None
) -> Outputs:
    """Runs `tokens`, which follow `prefix`."""
    rows = len(tokens.length)
    start = prefix.length.repeat(rows // len(prefix.length)) if prefix else jnp.zeros(rows, int)
    x, rotations = network.embed(params, tokens.data, start)

    def run_layer(weights: Params, x: Array, before: KeysAndValues, index: Array) -> tuple:
        rotation, window = network.of_layer(rotations, index)

        def attend(queries: Array, keys: Array, values: Array) -> tuple[Array, KeysAndValues]:
            shared = (*before, prefix.length) if prefix else None
            return _attend(network, queries, keys, values, shared, window), (keys, values)

        return network.layer(weights, x, rotation, attend)

    if policy := REMAT_POLICIES[network.remat]:
        run_layer = jax.checkpoint(run_layer, prevent_cse=False, policy=policy)

    def add_layer(carry: tuple[Array, Params], layer: tuple) -> tuple[tuple, KeysAndValues]:
        (x, totals), (index, weights, before) = carry, layer
        weights, totals = accumulation.use_layer(weights, totals, index)
        x, own = run_layer(weights, x, before, index)
        return (x, totals), own

    weights, count = accumulation.weights_in(params["layers"]), network.architecture.layers
    (x, totals), (keys, values) = jax.lax.scan(
        add_layer,
        (x, accumulation.totals_in(params["layers"])),
        (jnp.arange(count), weights, prefix and prefix[:2]),
    )
    return Outputs(network.final_norm(params, x), Prefix(keys, values, tokens.length), totals)


def _attend(
    network: Network,
    queries: Float[Array, "rows heads tokens head_dim"],
    keys: Array,
    values: Array,
    prefix: tuple[Array, Array, Array] | None,
    window: Window | None,
) -> Float[Array, "rows heads tokens head_dim"]:
    # A kernel repeats the prefix for each row, which pays only if the rows are long.
    long = queries.shape[2] >= max(kernels.TILE, prefix[0].shape[2] if prefix else 0)
    if network.kernel and long:
        return kernels.attend(network.kernel, queries, keys, values, prefix, window)
    grouped = by_key_head(queries, keys.shape[1])
    attended = attention.attend_causally(
        network.products, grouped, keys, values, window, block=network.tuning.attention_block
    )
    if prefix:
        before = attention.attend_to_prefix(network.products, grouped, *prefix, window)
        attended = attended.merge(before)
    return attended.normalized().reshape(queries.shape)
