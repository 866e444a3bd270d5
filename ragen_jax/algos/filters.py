"""Which groups of a batch are worth an update (RAGEN, arXiv 2504.20073; RAGEN-2, 2604.06268).

A score takes a `Batch` and gives one number a group. A strategy then keeps the best groups.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Key

from ragen_jax.algos import calls
from ragen_jax.algos.records import Batch, ByEpisode, ByGroup
from ragen_jax.algos.statistics import group_std
from ragen_jax.errors import InputError, unknown
from ragen_jax.extensions import Extension, ScoreTraits, filter_scores
from ragen_jax.names import FILTER_STRATEGIES, FILTER_TYPES, LOSS_SCALINGS, TOP_P_MODES


@dataclass(frozen=True)
class FilterConfig:
    """The `filter` settings."""

    strategy: str
    value: float
    score: Extension[ScoreTraits]
    type: str
    include_zero: bool
    top_p_mode: str
    eps: float
    loss_scaling: str
    at_random: bool
    skip_tied_batch: bool

    def most_kept(self, groups: int) -> int:
        """How many of so many groups a step can keep."""
        by_count = {"top_k": self.value * groups, "top_k_abs": self.value}
        return max(1, min(groups, round(by_count.get(self.strategy, groups))))


class Selection(NamedTuple):
    """The filter's verdict on each group."""

    kept: Bool[Array, " group"]
    scales: ByGroup  # of its advantages


def filter_groups(
    config: FilterConfig, batch: Batch, key: Key[Array, ""], report: calls.Report
) -> Selection:
    """Scores each group by `filter.score`, and keeps those that `filter.strategy` chooses."""
    returns, counted = batch.returns, batch.counted
    scores = jnp.where(counted.any(-1), calls.per_group(config.score, batch, report), jnp.nan)
    kept, scales = _keep(config, scores)
    if config.at_random:
        draws = jnp.where(counted.any(-1), jax.random.uniform(key, kept.shape), jnp.inf)
        # The group with the nth lowest draw gets the nth best verdict.
        verdicts = jnp.lexsort((-scales, ~kept))[jnp.argsort(jnp.argsort(draws))]
        kept, scales = kept[verdicts] & counted.any(-1), scales[verdicts]
    if config.skip_tied_batch:
        # With no reward to compare, whitening and Adam would turn noise into a full-size update.
        compared = (returns, counted) if counted.shape[1] > 1 else (returns.T, counted.T)
        kept &= group_std(*compared).any()
    measured = {"reward_std": reward_std(batch).mean(), "kept_groups": kept.mean()}
    report.setdefault("train", {}).update(measured)
    return Selection(kept, scales)


@filter_scores.register("reward_std", compares=True)
def reward_std(batch: Batch) -> ByGroup:
    """The sample standard deviation of a group's returns: StarPO-S's measure of uncertainty."""
    return group_std(batch.returns, batch.counted)


@filter_scores.register("reward_variance", compares=True)
def reward_variance(batch: Batch) -> ByGroup:
    """Its square, which RAGEN-2 takes for the signal in a group's gradient."""
    return reward_std(batch) ** 2


@filter_scores.register("reward", signed=True)
def reward(batch: Batch) -> ByGroup:
    """The mean return."""
    return batch.returns.mean(-1, where=batch.counted)


@filter_scores.register("reward_sum", signed=True)
def reward_sum(batch: Batch) -> ByGroup:
    """The mean return times the size of a group."""
    return reward(batch) * batch.counted.shape[1]


@filter_scores.register("entropy")
def entropy(batch: Batch) -> ByGroup:
    """The mean over episodes of the entropy a token."""
    return _entropies(batch).mean(-1, where=batch.counted)


@filter_scores.register("entropy_std", compares=True)
def entropy_std(batch: Batch) -> ByGroup:
    """The sample standard deviation over episodes of the entropy a token."""
    return group_std(_entropies(batch), batch.counted)


@filter_scores.register("entropy_variance", compares=True)
def entropy_variance(batch: Batch) -> ByGroup:
    """Its square."""
    return entropy_std(batch) ** 2


@filter_scores.register("length")
def length(batch: Batch) -> ByGroup:
    """The mean number of sampled tokens in an episode."""
    return batch.lengths.mean(-1, where=batch.counted)


def _entropies(batch: Batch) -> ByEpisode:
    return batch.entropies.sum((2, 3)) / jnp.maximum(batch.lengths, 1)


def _keep(config: FilterConfig, scores: ByGroup) -> tuple[Array, Array]:
    if config.strategy == "soft":
        kept = ~jnp.isnan(scores) & ((scores != 0) | config.include_zero)
        scores = jnp.maximum(jnp.nan_to_num(scores), 0)
        return kept, scores / jnp.maximum(scores.max(), 1e-12)
    kept = select_groups(
        scores,
        strategy=config.strategy,
        value=config.value,
        filter_type=config.type,
        include_zero=config.include_zero,
        top_p_prob_mode=config.top_p_mode,
        selection_eps=config.eps,
    )
    return kept, jnp.full(scores.shape, kept.mean() ** LOSS_SCALINGS[config.loss_scaling])


def select_groups(
    scores: ArrayLike,
    *,
    strategy: str = "top_p",
    value: ArrayLike = 1.0,
    filter_type: str = "largest",
    include_zero: bool = True,
    top_p_prob_mode: str = "linear",
    selection_eps: ArrayLike = 0.01,
) -> Bool[Array, " group"]:
    """Which groups to keep, given one score each. Under `jit` the text arguments are static.

    Groups are taken in order of score, the earlier one first in a tie. One that scores NaN, or 0
    without `include_zero`, is never kept. docs/algorithms.md defines the strategies.
    """
    for kind, name, known in (
        ("filter strategy", strategy, FILTER_STRATEGIES),
        ("filter type", filter_type, FILTER_TYPES),
        ("top-p mode", top_p_prob_mode, TOP_P_MODES),
    ):
        if name not in known:
            raise unknown(kind, name, known)
    scores = jnp.asarray(scores, float)
    if scores.ndim != 1 or not scores.size:
        raise InputError(f"scores must have one entry a group, but its shape is {scores.shape}.")
    merits = scores if filter_type == "largest" else -scores
    eligible = ~jnp.isnan(scores) & ((scores != 0) | include_zero)
    order = jnp.argsort(jnp.where(eligible, -merits, jnp.inf), stable=True)
    scores, merits, eligible = scores[order], merits[order], eligible[order]
    rank, value = jnp.arange(len(scores)), jnp.asarray(value, float)

    if strategy == "top_k":
        # The margin keeps float32 from rounding a whole product, such as 0.7 x 10, down.
        kept = rank < jnp.maximum(1, jnp.floor(value * len(scores) * (1 + 1e-6)))
    elif strategy == "top_k_abs":
        kept = rank < jnp.floor(value)
    elif strategy == "min_p":
        largest = filter_type == "largest"
        kept = scores >= value * scores[0] if largest else scores <= scores[0] / value
    elif top_p_prob_mode == "softmax":
        kept = (value >= 1) | (_sum_before(jax.nn.softmax(merits, where=eligible)) < value)
    else:
        kept = (value >= 1) | _linear_top_p(jnp.where(eligible, scores, 0), value, selection_eps)
    return (kept & eligible)[jnp.argsort(order)]


def _linear_top_p(scores: Float[Array, " group"], share: Array, margin: ArrayLike) -> Array:
    target = share * scores.sum() - margin
    taken = (_sum_before(scores) < target) & (jnp.cumsum(scores <= 0) == 0)
    return taken & (jnp.sum(scores, where=taken) >= target)


def _sum_before(x: Array) -> Array:
    return jnp.pad(jnp.cumsum(x[:-1]), (1, 0))
