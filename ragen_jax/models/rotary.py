"""Rotary position embeddings (Su et al. 2021, arXiv 2104.09864)."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ragen_jax.models.architecture import Architecture


class Rotation(NamedTuple):
    cos: Float[Array, "rows tokens 1 half_head_dim"]
    sin: Float[Array, "rows tokens 1 half_head_dim"]

    def __call__(self, x: Float[Array, "rows tokens heads head_dim"]) -> Array:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(halves, -1).astype(x.dtype)


Rotations: TypeAlias = tuple[Rotation, ...]  # one for all the layers that rotate alike


def rotations_at(architecture: Architecture, positions: Int[Array, "rows tokens"]) -> Rotations:
    """They are computed once, outside any loop over the layers."""
    each = (positions[:, :, None, None] * x for x in _kinds(architecture)[0])
    return tuple(Rotation(jnp.cos(angles), jnp.sin(angles)) for angles in each)


def rotation_of(architecture: Architecture, rotations: Rotations, layer: int | Array) -> Rotation:
    """`layer` may be the index of a scan."""
    if len(rotations) == 1:
        return rotations[0]
    kinds = _kinds(architecture)[1]
    if isinstance(layer, int):
        return rotations[kinds[layer]]
    return jax.tree.map(lambda *x: jax.lax.select_n(jnp.asarray(kinds)[layer], *x), *rotations)


def _kinds(architecture: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sets of frequencies, and which of them each layer has."""
    each = [_frequencies(architecture, layer) for layer in range(architecture.layers)]
    distinct, kinds = np.unique(np.array(each, np.float32), axis=0, return_inverse=True)
    return distinct, kinds.ravel()


def _frequencies(architecture: Architecture, layer: int) -> np.ndarray:
    """RoPE (arXiv 2104.09864): pair i turns by position x theta^(-2i / head_dim)."""
    exponents = np.arange(0, architecture.head_dim, 2) / architecture.head_dim
    if layer in architecture.unrotated_layers:
        return np.zeros_like(exponents)
    if layer in architecture.sliding_layers and architecture.sliding_rope_theta:
        return architecture.sliding_rope_theta**-exponents
    frequencies = architecture.rope_theta**-exponents
    if scaling := architecture.rope_scaling:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies / architecture.rope_stretch
