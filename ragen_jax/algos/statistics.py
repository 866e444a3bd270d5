"""Statistics of rewards, in which a tie gives exactly 0.

`counted` marks the episodes that a statistic is of. One that failed for a reason of the
environment's is no part of its group's baseline.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

Returns = Float[Array, "*batch member"]
Peers = Bool[Array, "*batch member member"]


def _rounding(magnitudes: Array) -> Array:
    """How far float32 sums can differ, if their terms' absolute values sum to this."""
    return 1e-6 * jnp.maximum(magnitudes, 10.0)


def total(rewards: Float[Array, "*batch member turn"], counted: ArrayLike = True) -> Returns:
    """Each episode's return. A group's that differ only by rounding are made equal.

    Rewards that cancel leave an error which is large beside their sum, so the sum cannot show it.
    """
    returns = rewards.sum(-1)
    counted = jnp.broadcast_to(counted, returns.shape)

    def most(x: Array) -> Array:
        return x.max(-1, keepdims=True, where=counted, initial=-jnp.inf)

    tied = most(returns) + most(-returns) <= _rounding(most(jnp.abs(rewards).sum(-1)))
    return jnp.where(tied & counted, most(returns), returns)


def centered(
    returns: Returns, peers: Peers | ArrayLike = True, magnitudes: Returns | None = None
) -> Returns:
    """R minus the mean over its peers, which by default are all of the last axis.

    Sums of the same rewards in another order differ in their last bits, and a float32 mean of
    equal numbers need not equal them. Dividing by the std would blow either up to order 1.
    `magnitudes` are the sums of the rewards' absolute values, where those are known.
    """
    gaps = returns[..., :, None] - returns[..., None, :]
    peers = jnp.broadcast_to(peers, gaps.shape)
    sizes = jnp.abs(returns) if magnitudes is None else magnitudes
    rounding = _rounding(jnp.maximum(sizes[..., :, None], sizes[..., None, :]))
    tied = jnp.all(jnp.abs(gaps) <= rounding, -1, where=peers)
    return jnp.where(tied, 0.0, jnp.sum(gaps, -1, where=peers) / jnp.maximum(peers.sum(-1), 1))


def among(counted: ArrayLike, like: Returns) -> Peers:
    """Those counted are each other's peers. The rest have none, and so centre to 0."""
    counted = jnp.broadcast_to(counted, like.shape)
    return counted[..., :, None] & counted[..., None, :]


def sample_std(deviations: Returns, peers: Peers) -> Returns:
    """For each member, over its peers; 0 with fewer than two."""
    squares = (peers * jnp.square(deviations)[..., None, :]).sum(-1)
    return jnp.sqrt(squares / jnp.maximum(peers.sum(-1) - 1, 1))


def standardize(deviations: Returns, peers: Peers, min_std: float = 0.0) -> Returns:
    """Deviations over their sample std + 1e-6."""
    return deviations / (jnp.maximum(sample_std(deviations, peers), min_std) + 1e-6)


def z_scores(returns: Returns, counted: ArrayLike = True, min_std: float = 0.0) -> Returns:
    """(R - mean) / (max(std, `min_std`) + 1e-6) along the last axis.

    Where outcomes tie, only penalties differ, and their own std would raise them to full size.
    """
    peers = among(counted, returns)
    return standardize(centered(returns, peers), peers, min_std)


def group_std(returns: Float[Array, "group member"], counted: ArrayLike = True) -> Array:
    """The sample standard deviation; 0 for a group of one."""
    peers = among(counted, returns)
    return sample_std(centered(returns, peers), peers).max(-1)


def mean(values: Array, counted: ArrayLike) -> Float[Array, ""]:
    """0 if nothing is counted."""
    counted = jnp.broadcast_to(counted, values.shape)
    return jnp.sum(values, where=counted) / jnp.maximum(counted.sum(), 1)


def normalize(
    returns: Float[Array, " episode"], labels: ArrayLike, method: str, counted: ArrayLike = True
) -> Array:
    """Normalises each return among the episodes that have its label."""
    if method == "identity":
        return returns
    peers = jnp.equal(jnp.asarray(labels)[:, None], labels) & among(counted, returns)
    deviations = centered(returns, peers)
    if method == "mean":
        return deviations
    scores = standardize(deviations, peers)
    return jnp.clip(scores, -1, 3) if method == "asym_clip" else scores


def last_of(mask: Bool[Array, "*batch item"]) -> Bool[Array, "*batch item"]:
    """Only the last true entry along the last axis, such as a reply's last token."""
    return mask & (jnp.cumsum(mask, -1) == mask.sum(-1, keepdims=True))


def last_token(mask: Bool[Array, "*batch turn token"]) -> Bool[Array, "*batch turn token"]:
    """Only the last token of an episode's last turn."""
    return last_of(mask) & last_of(mask.any(-1))[..., None]


def whiten(x: Array, mask: Array) -> Array:
    """Zero mean and unit sample variance over the masked entries; 0 elsewhere."""
    count = mask.sum()
    deviation = jnp.where(mask, x - jnp.sum(x, where=mask) / jnp.maximum(count, 1), 0.0)
    variance = jnp.square(deviation).sum() / jnp.maximum(count - 1, 1)
    return deviation * jax.lax.rsqrt(variance + 1e-8)
