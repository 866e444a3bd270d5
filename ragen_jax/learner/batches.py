"""From trajectories to what the update trains on: rewards, minibatches, and advantages."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ragen_jax.algos import advantages, rewards
from ragen_jax.algos.calls import Report
from ragen_jax.algos.filters import Selection
from ragen_jax.algos.records import Batch, TokenBatch
from ragen_jax.algos.statistics import group_std, last_of
from ragen_jax.learner import minibatches
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.learner.state import Frozen, TrainState, reference_of, trunks_of
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.trajectories import Dialogue, Trajectories
from ragen_jax.sharding import PyTree


class SubBatch(NamedTuple):
    """Sequences of one kind, with their own sizes and estimator. One update trains on all kinds."""

    config: LearnerConfig
    dialogue: Dialogue
    batch: Batch
    selection: Selection
    minibatches: Int[Array, "row turn"]  # -1 for what is not trained on

    @property
    def mask(self) -> Bool[Array, "row turn token"]:
        """The tokens that are trained on. A row is an episode."""
        return self.dialogue.replies.mask & (self.minibatches >= 0)[..., None]


def score(config: LearnerConfig, trajectories: Trajectories, report: Report) -> Batch:
    """The episodes by group, with the environment's rewards and the first stage of shaping."""
    return rewards.shape(as_batch(config, trajectories), report, after_reference=False)


def as_batch(config: LearnerConfig, trajectories: Trajectories) -> Batch:
    """Each turn's reward and format penalty are put on its last sampled token."""
    turns, facts = trajectories.turns, trajectories.turns.grounding
    mask = trajectories.dialogue.replies.mask
    by_episode = {
        "token_rewards": jnp.where(last_of(mask), (turns.rewards + turns.penalties)[..., None], 0),
        "mask": mask,
        "log_probs": turns.log_probs,
        "entropies": turns.entropies,
        "states": turns.state_hashes,
        "valid": turns.valid,
        "grounding": (facts.true - facts.false) / jnp.maximum(facts.possible, 1),
        "success": trajectories.success,
    }

    def by_group(x: Array) -> Array:
        """An episode that is left out has only zeros."""
        x = jax.vmap(jnp.where)(trajectories.counted, x, jnp.zeros_like(x))
        return x.reshape(-1, config.group_size, *x.shape[1:])

    return Batch(
        **jax.tree.map(by_group, by_episode),
        tags=jnp.array(config.group_specs),
        settings=config.algorithm,
        custom=config.custom,
    )


def deal(config: LearnerConfig, dialogue: Dialogue, batch: Batch, selection: Selection) -> SubBatch:
    """Gives each sequence of the kept groups its minibatch."""
    played = _by_row(batch.played & selection.kept[:, None, None])
    present = config.budget.context.by_sequence(played).any(1).reshape(len(selection.kept), -1)
    dealt = minibatches.deal(present, config.run, config.minibatch).reshape(len(played), -1)
    return SubBatch(config, dialogue, batch, selection, jnp.where(played, dealt, -1))


@jax.named_scope("targets")
def estimate_advantages(
    sub_batch: SubBatch,
    state: TrainState,
    frozen: Frozen,
    report: Report,
    with_reference: bool = False,
) -> TokenBatch:
    """What each token is trained towards. The critic and the reference see kept groups only."""
    config, batch, trunks = sub_batch.config, sub_batch.batch, trunks_of(state.trainable, frozen)
    scorer, sequences = config.scorer, config.sequences(sub_batch.dialogue)
    mask = config.budget.context.by_sequence(sub_batch.mask)

    def run(trunk: Params, measure: Callable[..., Array]) -> Array:
        wanted, zeros = mask.any((1, 2)), jnp.zeros(mask.shape)
        return scorer.engine.map(
            measure, trunk, sequences, schedule=config.schedule, wanted=wanted, default=zeros
        ).reshape(batch.mask.shape)

    values, reference = None, None
    if config.algorithm.critic:
        critic = functools.partial(scorer.engine.values, state.trainable["critic"]["head"])
        values = run(trunks.get("critic", trunks["actor"]), critic)
    if config.algorithm.needs_reference or with_reference:
        initial = reference_of(frozen)
        reference = run(initial, lambda *inputs: scorer(initial, *inputs)[0])
    targets = targets_of(batch, sub_batch.selection, values, reference, report)
    return config.budget.context.by_sequence(targets)


def targets_of(
    batch: Batch,
    selection: Selection,
    values: Array | None,
    reference: Array | None,
    report: Report,
) -> TokenBatch:
    """The second stage of shaping, and then the estimator. The result has a row an episode."""
    trained = batch.mask & selection.kept[:, None, None, None]
    if reference is not None:  # so that a dropped group has no KL
        reference = jnp.where(trained, reference, batch.log_probs)
    tied = group_std(batch.returns, batch.counted) == 0
    batch = replace(
        batch, kept=selection.kept, tied=tied, values=values, reference_log_probs=reference
    )
    batch = rewards.shape(batch, report, after_reference=True)
    estimates, value_targets = advantages.estimate(batch, report)
    by_group = TokenBatch(
        mask=trained,
        advantages=estimates * selection.scales[:, None, None, None],
        success=trained & batch.success[..., None, None],
        old_log_probs=batch.log_probs,
        old_values=values,
        value_targets=value_targets,
        reference_log_probs=reference,
        # The update puts those of the weights that it is training in place of these three.
        log_probs=batch.log_probs,
        entropies=batch.entropies,
        values=values,
        settings=batch.settings,
        custom=batch.custom,
    )
    return _by_row(by_group)


def _by_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
