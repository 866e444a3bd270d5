"""StraTA's credit: a batch becomes two sub-batches, of turns and of strategies, for one update."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ragen_jax.algos.advantages import grpo
from ragen_jax.algos.calls import Metrics
from ragen_jax.algos.filters import Selection
from ragen_jax.algos.records import Batch, ByEpisode, ByTurn
from ragen_jax.algos.settings import AlgorithmConfig
from ragen_jax.algos.statistics import group_std, total, z_scores
from ragen_jax.learner.batches import SubBatch, as_batch, deal
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.methods.strata.maths import penalized, top_fraction
from ragen_jax.methods.strata.prompts import as_turns
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.model_agent import first_rows, repeat_rows
from ragen_jax.rollout.trajectories import Dialogue, Trajectories
from ragen_jax.text.span import cut

Results = Float[Array, "group strategy episode"]


@dataclass(frozen=True)
class Measured:
    """What start-up finds out for StraTA."""

    budget: TokenBudget  # of writing a strategy
    return_ranges: tuple[tuple[float, float], ...]  # by tag, as is the next
    system_lengths: tuple[int, ...]


def among_turns(batch: Batch, min_std: float) -> ByTurn:
    """A = (r - mean) / max(std, `min_std`) over the turns that were played under one strategy."""
    rewards, played = (x.reshape(len(x), -1) for x in (batch.rewards, batch.played))
    return z_scores(rewards, played, min_std).reshape(batch.rewards.shape)


def among_strategies(batch: Batch, min_std: float) -> ByEpisode:
    """The same over a task's strategies, each of which is an episode of this batch."""
    return grpo(batch, min_std=min_std)


def _estimating(algorithm: AlgorithmConfig, function: Callable, min_std: float) -> AlgorithmConfig:
    own = functools.partial(function, min_std=min_std)
    estimator = replace(algorithm.estimator, name=function.__name__, function=own)
    return replace(algorithm, estimator=estimator)


def scaled_returns(
    strata: StrataConfig, measured: Measured, config: LearnerConfig, trajectories: Trajectories
) -> Results:
    """Returns without penalties, scaled from their environment's range to [0, 1].

    Where that has no end, it is [0, 1], widened to hold the task's returns.
    """
    low, high = np.array(measured.return_ranges)[list(config.group_specs)].T[..., None, None]
    counted, rewards = trajectories.counted.reshape(len(low), -1), trajectories.turns.rewards
    returns = total(rewards.reshape(*counted.shape, -1), counted)
    tied = group_std(returns, counted)[:, None, None] == 0
    counted = counted.reshape(len(low), strata.strategies, -1)
    by_strategy = total(rewards.reshape(*counted.shape, -1), counted)
    returns = jnp.where(tied, returns.reshape(counted.shape), by_strategy)
    low = jnp.where(
        np.isinf(low), returns.min((1, 2), keepdims=True, where=counted, initial=0), low
    )
    high = jnp.where(
        np.isinf(high), returns.max((1, 2), keepdims=True, where=counted, initial=1), high
    )
    return jnp.clip((returns - low) / jnp.where(high > low, high - low, 1), 0, 1)


def of_turns(
    strata: StrataConfig,
    config: LearnerConfig,
    trajectories: Trajectories,
    by_task: Batch,
    results: Results,
    selection: Selection,
) -> SubBatch:
    """A turn earns its episode's outcome, less penalties. A strategy's episodes are its group."""
    judgments, replies = trajectories.extras.judgments, trajectories.dialogue.replies
    flagged = judgments.flagged if judgments else 0
    rewards = results.reshape(-1, 1) - strata.judgment_penalty * flagged
    rewards = penalized(rewards, trajectories.turns.valid, replies.length, config.budget.reply)
    dealt = deal(config, trajectories.dialogue, by_task, selection).minibatches
    config = replace(
        config,
        algorithm=_estimating(config.algorithm, among_turns, strata.min_std),
        group_specs=tuple(np.repeat(config.group_specs, strata.strategies).tolist()),
        group_size=results.shape[-1],
    )
    batch = as_batch(config, trajectories)
    batch = batch.with_rewards(rewards.reshape(batch.played.shape))
    selection = repeat_rows(selection, strata.strategies)
    return SubBatch(config, trajectories.dialogue, batch, selection, dealt)


def of_strategies(
    strata: StrataConfig,
    measured: Measured,
    config: LearnerConfig,
    trajectories: Trajectories,
    results: Results,
    turns: SubBatch,
) -> SubBatch:
    """A strategy earns its best episodes' mean. It joins the last minibatch with any of them."""
    each, count = results.shape[-1], strata.strategies
    strategies, shared = first_rows(
        (trajectories.extras.strategies, trajectories.dialogue.system_prefixes), each
    )
    worth = top_fraction(results, strata.top_fraction, trajectories.counted.reshape(results.shape))
    worth = penalized(
        worth.ravel(), strategies.valid, strategies.tokens.length, strata.max_strategy
    )
    dealt = turns.minibatches.reshape(len(worth), -1).max(-1, keepdims=True)

    # Reasoning and strategy are two turns of one sequence.
    parts = [x for x in (strategies.reasoning, strategies) if x]
    prompts, replies = as_turns(*(x.prompts for x in parts)), as_turns(*(x.tokens for x in parts))
    log_probs = as_turns(*(x.tokens._replace(data=x.log_probs) for x in parts)).data

    def by_task(x: Array) -> Array:
        return x.reshape(-1, count, *x.shape[1:])

    dealt = jnp.where(replies.length > 0, dealt, -1)
    mask = by_task(replies.mask & (dealt >= 0)[..., None])
    algorithm = _estimating(config.algorithm, among_strategies, strata.min_std)
    batch = Batch(
        token_rewards=jnp.zeros(mask.shape),
        mask=mask,
        log_probs=by_task(log_probs),
        entropies=jnp.zeros(mask.shape),
        states=jnp.zeros(mask.shape[:3], jnp.uint32),
        valid=by_task(strategies.valid[:, None].repeat(len(parts), 1)),
        grounding=jnp.zeros(mask.shape[:3]),
        success=trajectories.success.reshape(results.shape).any(-1),
        tags=jnp.array(config.group_specs),
        settings=algorithm,
        custom=config.custom,
    ).with_rewards(by_task(worth))
    lengths = np.array(measured.system_lengths, np.int32)[list(config.group_specs)].repeat(count)
    system = cut(shared, jnp.zeros_like(shared.length), lengths, max(measured.system_lengths))
    config = replace(
        config,
        algorithm=algorithm,
        budget=measured.budget,
        group_size=count,
        minibatch=config.minibatch // each,
        run=max(1, config.run // each),
    )
    selection = first_rows(turns.selection, count)
    return SubBatch(config, Dialogue(system, prompts, replies), batch, selection, dealt)


def describe(trajectories: Trajectories, results: Results) -> Metrics:
    """The `strata/*` metrics."""
    strategies, judgments = trajectories.extras
    counted = trajectories.counted.reshape(results.shape)
    within = (jax.lax.collapse(x, 0, 2) for x in (results, counted))
    metrics = {
        "diversity_before": strategies.diversity_before.mean(),
        "diversity_after": strategies.diversity_after.mean(),
        "std_between": group_std(top_fraction(results, 1.0, counted), counted.any(-1)).mean(),
        "std_within": group_std(*within).mean(),
        "strategy_is_valid": strategies.valid.mean(),
        "strategy_tokens": strategies.tokens.length.mean(),
    }
    if judgments:
        metrics["judgment_is_valid"] = judgments.readable.mean()
        metrics["flagged"] = judgments.flagged.sum() / jnp.maximum(trajectories.played.sum(), 1)
    return metrics
