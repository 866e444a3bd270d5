"""Statistics of rewards, in which a tie gives exactly 0.

`counted` marks the episodes that a statistic is of. One that failed for a reason of the
environment's is no part of its group's baseline.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

Returns = Float[Array, "*batch member"]


class Peers(NamedTuple):
    """Who is compared with whom, along the last axis. A member may be one of thousands of turns."""

    counted: Bool[Array, "*batch member"]  # the rest have no peers, and centre to 0
    segments: Int[Array, "*batch member"] | None = None  # without these, all counted are peers

    def sum(self, x: ArrayLike) -> Returns:
        """For each member, over its peers."""
        return self._reduced(jnp.sum, jax.ops.segment_sum, jnp.where(self.counted, x, 0))

    def max(self, x: Returns) -> Returns:
        """The same."""
        return self._reduced(jnp.max, jax.ops.segment_max, jnp.where(self.counted, x, -jnp.inf))

    def _reduced(self, over_all: Callable, by_segment: Callable, x: Array) -> Returns:
        if self.segments is None:
            return jnp.where(self.counted, over_all(x, -1, keepdims=True), 0)
        each = jnp.vectorize(lambda x, at: by_segment(x, at, len(x))[at], signature="(n),(n)->(n)")
        return jnp.where(self.counted, each(x, self.segments), 0)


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


def centered(returns: Returns, peers: Peers, magnitudes: Returns | None = None) -> Returns:
    """R minus the mean over its peers.

    Sums of the same rewards in another order differ in their last bits, and a float32 mean of
    equal numbers need not equal them. Dividing by the std would blow either up to order 1.
    `magnitudes` are the sums of the rewards' absolute values, where those are known.
    """
    gaps = returns - peers.max(returns)
    sizes = jnp.abs(returns) if magnitudes is None else magnitudes
    tied = peers.max(-gaps) <= _rounding(peers.max(sizes))
    return jnp.where(tied, 0.0, gaps - peers.sum(gaps) / jnp.maximum(peers.sum(1), 1))


def among(counted: ArrayLike, like: Returns, labels: ArrayLike | None = None) -> Peers:
    """Those counted are each other's peers or, with `labels`, those of them that share a label."""
    counted = jnp.broadcast_to(counted, like.shape)
    if labels is None:
        return Peers(counted)
    rank = jnp.vectorize(lambda x: jnp.searchsorted(jnp.sort(x), x), signature="(n)->(n)")
    return Peers(counted, rank(labels))


def sample_std(deviations: Returns, peers: Peers) -> Returns:
    """For each member, over its peers; 0 with fewer than two."""
    return jnp.sqrt(peers.sum(jnp.square(deviations)) / jnp.maximum(peers.sum(1) - 1, 1))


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
    peers = among(counted, returns, labels)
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
