"""Statistics of rewards, in which a tie gives exactly 0, and their normalisation."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

NORMALIZATIONS = ("identity", "mean", "mean_std", "asym_clip")

Returns = Float[Array, "*batch member"]
Peers = Bool[Array, "*batch member member"]


def centered(returns: Returns, peers: Peers | ArrayLike = True) -> Returns:
    """R minus the mean over its peers, which by default are all of the last axis.

    Sums of the same rewards in another order differ in their last bits, and a float32 mean of
    equal numbers need not equal them. Dividing by the std would blow either up to order 1.
    """
    gaps = returns[..., :, None] - returns[..., None, :]
    peers = jnp.broadcast_to(peers, gaps.shape)
    rounding = 1e-6 * jnp.maximum(jnp.abs(returns[..., None]), 1.0)
    tied = jnp.all(jnp.abs(gaps) <= rounding, -1, where=peers)
    return jnp.where(tied, 0.0, jnp.sum(gaps, -1, where=peers) / jnp.maximum(peers.sum(-1), 1))


def group_std(returns: Float[Array, "group member"]) -> Float[Array, " group"]:
    """The sample standard deviation; 0 for a group of one."""
    return jnp.sqrt(jnp.square(centered(returns)).sum(-1) / max(returns.shape[-1] - 1, 1))


def normalize(returns: Float[Array, " episode"], labels: ArrayLike, method: str) -> Array:
    """Normalises each return among the episodes that have its label."""
    if method == "identity":
        return returns
    peers = jnp.equal(jnp.asarray(labels)[:, None], labels)
    deviations = centered(returns, peers)
    if method == "mean":
        return deviations
    variances = (peers * jnp.square(deviations)).sum(-1) / jnp.maximum(peers.sum(-1) - 1, 1)
    scores = deviations / (jnp.sqrt(variances) + 1e-6)
    return jnp.clip(scores, -1, 3) if method == "asym_clip" else scores
