"""StraTA's choice of strategies, and its rewards at both levels (arXiv 2605.06642)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

_ALIKE = 1e-3  # of an embedding's length: closer to the centroid than this is rounding


def spread_out(
    embeddings: Float[Array, "candidate width"], count: int, centred: bool = True
) -> tuple[Int[Array, " chosen"], Float[Array, "candidate candidate"]]:
    """Farthest-point selection, and the cosine distances of the embeddings.

    It starts nearest the centroid, then adds the candidate least like its nearest chosen one.
    Of equals it takes the first, and it takes none twice. A policy's hidden states all point much
    the same way, so they are `centred` first.
    """
    offsets = embeddings - embeddings.mean(0)
    lengths, whole = (jnp.linalg.norm(x, axis=-1) for x in (offsets, embeddings))
    lengths *= lengths > _ALIKE * whole
    vectors, norms = (offsets, lengths) if centred else (embeddings, whole)
    directions = vectors / jnp.where(norms > 0, norms, jnp.inf)[:, None]
    # 1 - cos for unit vectors, and exactly 0 for equal ones.
    distances = jnp.square(directions[:, None] - directions).sum(-1) / 2

    def choose(so_far: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        newest, nearest = so_far
        nearest = jnp.minimum(nearest, distances[newest]).at[newest].set(-1)
        return (jnp.argmax(nearest), nearest), newest

    start = jnp.argmin(lengths), jnp.full(len(lengths), jnp.inf)
    return jax.lax.scan(choose, start, length=count)[1], distances


def diversity(distances: Float[Array, "strategy strategy"]) -> Float[Array, ""]:
    """The mean distance between two different strategies."""
    return distances.sum() / max(distances.size - len(distances), 1)


def top_fraction(
    outcomes: Float[Array, "*batch episode"], delta: float, counted: ArrayLike = True
) -> Float[Array, "*batch"]:
    """The mean of the best max(1, int(delta M)) of the M outcomes that are counted; else 0."""
    counted, size = jnp.broadcast_to(counted, outcomes.shape), outcomes.shape[-1]
    best = jnp.array([0, *(max(1, int(delta * m + 1e-9)) for m in range(1, size + 1))])
    best = best[counted.sum(-1)]
    ranked = jax.lax.top_k(jnp.where(counted, outcomes, -jnp.inf), size)[0]
    return ranked.sum(-1, where=jnp.arange(size) < best[..., None]) / jnp.maximum(best, 1)


def penalized(reward: Array, valid: Bool[Array, "*batch"], length: Array, cap: int) -> Array:
    """Less 1 for a malformed text, and from 0 at half its cap to 1 at the cap; within [-1, 1]."""
    return jnp.clip(reward - ~valid - jnp.clip(2 * length / cap - 1, 0, 1), -1, 1)
