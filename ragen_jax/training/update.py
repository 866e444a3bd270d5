"""From one batch of trajectories to new weights: filter, advantages, minibatch updates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ragen_jax.algos import advantages, filters, losses
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.context import Layout
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree, constrain, shard_count
from ragen_jax.training import objective
from ragen_jax.training.objective import Baselines, Metrics, Objective, Scorer, Targets
from ragen_jax.training.sequences import Sequences, at_fitting_width, gather_sequences
from ragen_jax.training.state import Optimizer, TrainState


@dataclass(frozen=True)
class Learner:
    """All that is static about an update. Sizes count episodes, over all devices."""

    scorer: Scorer
    objective: Objective
    optimizer: Optimizer
    layout: Layout
    group_size: int
    keep_share: float
    keep_tied: bool
    minibatch: int
    micro_batch: int


class Batch(NamedTuple):
    """Arrays are `[micro_batch, row, ...]`, with the kept episodes first."""

    sequences: Sequences
    targets: Targets
    weights: Array  # of each token in its minibatch's loss; 0 for dropped episodes
    used: Array  # how many micro-batches hold a kept episode


def update(
    learner: Learner, state: TrainState, frozen: dict[str, Params], trajectories: Trajectories
) -> tuple[TrainState, Metrics]:
    scores = advantages.group_std(trajectories.returns.reshape(-1, learner.group_size))
    kept = filters.top_k(scores, learner.keep_share, learner.keep_tied)
    batch = prepare_batch(learner, state.trainable, frozen, trajectories, kept)
    per_minibatch = learner.minibatch // learner.micro_batch
    minibatches = -(-batch.used // per_minibatch)

    def train_minibatch(index: Array, carry: tuple[TrainState, Metrics]) -> PyTree:
        state, history = carry
        gradients, sums = minibatch_gradients(learner, state.trainable, batch, index)
        state, applied = learner.optimizer.apply(state, gradients)
        sums |= {"grad_norm": optax.tree.norm(gradients["actor"]), "skipped": 1.0 - applied}
        return state, {name: history[name].at[index].set(x) for name, x in sums.items()}

    tokens = (batch.weights > 0).reshape(len(batch.weights) // per_minibatch, -1).sum(-1)
    names = (*objective.measure_names(learner.objective), "grad_norm", "skipped")
    history = {name: jnp.zeros(len(tokens)) for name in names}
    state, history = jax.lax.fori_loop(0, minibatches, train_minibatch, (state, history))
    metrics = _summarize(history, tokens, minibatches)
    return state, metrics | {"reward_std": scores.mean(), "kept_groups": kept.mean()}


def _summarize(history: Metrics, tokens: Array, minibatches: Array) -> Metrics:
    metrics = {name: x.sum() / jnp.maximum(tokens.sum(), 1) for name, x in history.items()}
    for name in ("loss", "grad_norm"):
        metrics[name] = history[name].sum() / jnp.maximum(minibatches, 1)
    # Only the first minibatch runs on the weights that sampled it.
    metrics["log_prob_gap"] = history["log_prob_gap"][0] / jnp.maximum(tokens[0], 1)
    metrics["skipped"] = history["skipped"].sum()
    return metrics


def prepare_batch(
    learner: Learner,
    trainable: dict[str, Params],
    frozen: dict[str, Params],
    trajectories: Trajectories,
    kept: Array,
) -> Batch:
    kept_rows = jnp.repeat(kept, learner.group_size)
    order = jnp.argsort(~kept_rows, stable=True)
    trajectories = jax.tree.map(lambda x: x[order], trajectories)
    mask = trajectories.dialogue.replies.mask & kept_rows[order, None, None]
    count = len(mask) // learner.micro_batch
    used = -(-kept_rows.sum() // learner.micro_batch)

    def split(tree: PyTree) -> PyTree:
        tree = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), tree)
        return constrain(tree, None, "rows")

    # Rows share a prefix only if they are of one group and on one device.
    rows_per_device = learner.micro_batch // shard_count(jax.sharding.get_abstract_mesh(), "rows")
    rows_per_prefix = math.gcd(learner.group_size, rows_per_device)
    sequences = split(gather_sequences(trajectories.dialogue, learner.layout, rows_per_prefix))

    def measure(index: Array, baselines: Baselines) -> Baselines:
        measured = at_fitting_width(
            learner.scorer.decoder,
            lambda part: objective.measure_baselines(
                learner.objective, learner.scorer, trainable, frozen, part
            ),
            _at(sequences, index),
        )
        return jax.tree.map(lambda xs, x: xs.at[index].set(x), baselines, measured)

    zeros = split(jnp.zeros(mask.shape))
    baselines = jax.lax.fori_loop(0, used, measure, Baselines(zeros, zeros))
    returns = trajectories.returns.reshape(-1, learner.group_size)
    estimates, value_targets = objective.estimate_advantages(
        learner.objective, returns, baselines.values.reshape(mask.shape), mask
    )
    weights = jax.vmap(lambda part: losses.token_weights(part, learner.objective.aggregation))(
        mask.reshape(-1, learner.minibatch, *mask.shape[1:])
    )
    targets = Targets(
        split(trajectories.turns.log_probs), split(estimates), split(value_targets), baselines
    )
    return Batch(sequences, targets, split(weights.reshape(mask.shape)), used)


def minibatch_gradients(
    learner: Learner, trainable: dict[str, Params], batch: Batch, minibatch: Array
) -> tuple[dict[str, Params], Metrics]:
    """Sums over the minibatch's micro-batches, as far as they hold kept episodes."""
    gradient = jax.grad(objective.loss, has_aux=True)

    def accumulate(index: Array, totals: PyTree) -> PyTree:
        sequences, targets, weights = _at(batch[:3], index)
        share = at_fitting_width(
            learner.scorer.decoder,
            lambda part: gradient(
                trainable, learner.objective, learner.scorer, part, targets, weights
            ),
            sequences,
        )
        return optax.tree.add(totals, share)

    per_minibatch = learner.minibatch // learner.micro_batch
    first = minibatch * per_minibatch
    sums = {name: jnp.zeros(()) for name in objective.measure_names(learner.objective)}
    stop = jnp.minimum(first + per_minibatch, batch.used)
    return jax.lax.fori_loop(first, stop, accumulate, (optax.tree.zeros_like(trainable), sums))


def _at(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)
