"""A batch cut into pieces that fit in memory, and the passes of the models over them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from ragen_jax.models.decoder import Params
from ragen_jax.rollout.context import Layout
from ragen_jax.rollout.sequences import Scorer, Sequences, at_fitting_width, gather_sequences
from ragen_jax.rollout.trajectories import Dialogue, Trajectories
from ragen_jax.sharding import PyTree, constrain, shard_count
from ragen_jax.training import objective
from ragen_jax.training.objective import Baselines, Metrics, Objective, Targets
from ragen_jax.training.selection import Filter, Selection
from ragen_jax.training.state import Optimizer

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Learner:
    """All that is static about an update. Sizes count episodes, over all devices."""

    scorer: Scorer
    objective: Objective
    filter: Filter
    optimizer: Optimizer
    layout: Layout
    group_tasks: tuple[int, ...]
    group_size: int
    minibatch: int
    micro_batch: int
    epochs: int
    online_k: int


class Batch(NamedTuple):
    """Episodes in the order of training; arrays are `[episode, ...]`."""

    dialogue: Dialogue
    mask: Bool[Array, "episode turn token"]  # the sampled tokens of kept episodes
    log_probs: Array
    turn_rewards: Array
    states: Array
    scales: Array


class Piece(NamedTuple):
    """What one pass takes: a micro-batch's episodes or, under a window, one turn of them."""

    micro_batch: Array
    first_turn: Array
    turns: int

    def of(self, tree: PyTree) -> PyTree:
        """From arrays that are `[micro_batch, row, turn, ...]`."""
        return jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x[self.micro_batch], *self[1:], axis=1), tree
        )

    def store(self, whole: Array, part: Array) -> Array:
        start = self.micro_batch, 0, self.first_turn, 0
        return jax.lax.dynamic_update_slice(whole, part[None], start)


def arrange(played: Trajectories, selection: Selection, group_order: Array) -> Batch:
    size = len(played.success) // len(group_order)
    mask = played.dialogue.replies.mask & selection.kept.repeat(size)[:, None, None]
    batch = Batch(
        played.dialogue,
        mask,
        played.turns.log_probs,
        selection.turn_rewards,
        played.turns.state_hashes,
        selection.scales.repeat(size),
    )
    order = (group_order[:, None] * size + jnp.arange(size)).ravel()
    return jax.tree.map(lambda x: x[order], batch)


def measure_targets(
    learner: Learner,
    trainable: dict[str, Params],
    frozen: dict[str, Params],
    batch: Batch,
    updated: ArrayLike = False,
) -> Targets:
    """Runs critic and reference on the kept episodes, and the actor if it has been `updated`."""
    scorer = learner.scorer

    def scored(measure: Callable[[Sequences], Array], mask: Array, start: Array) -> Array:
        def fill(piece: Piece, sequences: Sequences, whole: Array) -> Array:
            return piece.store(whole, at_fitting_width(scorer.decoder, measure, sequences))

        filled = _fold(learner, batch.dialogue, mask, fill, _split(learner, start))
        return filled.reshape(mask.shape)

    log_probs, values, reference, zeros = batch.log_probs, None, None, jnp.zeros(batch.mask.shape)
    if learner.online_k > 1:
        actor = trainable["actor"]
        log_probs = scored(lambda x: scorer(actor, x)[0], batch.mask & updated, log_probs)
    if learner.objective.critic:
        values = scored(lambda x: objective.critic_values(scorer, trainable, x), batch.mask, zeros)
    if "reference" in frozen:
        reference = scored(lambda x: scorer(frozen["reference"], x)[0], batch.mask, zeros)
    targets = objective.estimate_targets(
        learner.objective,
        batch.turn_rewards,
        batch.states,
        Baselines(log_probs, values, reference),
        batch.mask,
        learner.group_size,
    )
    return targets._replace(advantages=targets.advantages * batch.scales[:, None, None])


def accumulate_gradients(
    learner: Learner,
    trainable: dict[str, Params],
    dialogue: Dialogue,
    targets: Targets,
    weights: Array,
    coefficients: Mapping[str, ArrayLike],
) -> tuple[dict[str, Params], Metrics]:
    """The gradient of the weighted sum of the loss terms, and the plain sum of each term.

    `weights` is `[episode, turn, token]`. A piece in which it is zero costs nothing.
    """

    def loss(
        trainable: dict[str, Params], sequences: Sequences, targets: Targets, weights: Array
    ) -> tuple[Array, Metrics]:
        terms = objective.loss_terms(
            learner.objective, learner.scorer, trainable, sequences, targets
        )
        total = sum(coefficients[name] * x for name, x in terms.items() if name in coefficients)
        share = jnp.sum(total * weights)
        sums = {name: jnp.sum(x, where=weights > 0, dtype=jnp.float32) for name, x in terms.items()}
        return share, sums | {"loss": share}

    per_token = _split(learner, (targets, weights))

    def add(piece: Piece, sequences: Sequences, totals: PyTree) -> PyTree:
        def added(sequences: Sequences) -> PyTree:
            share = jax.grad(loss, has_aux=True)(trainable, sequences, *piece.of(per_token))
            return optax.tree.add(totals, share)

        return at_fitting_width(learner.scorer.decoder, added, sequences)

    sums = {name: jnp.zeros(()) for name in ("loss", *objective.term_names(targets))}
    return _fold(learner, dialogue, weights > 0, add, (optax.tree.zeros_like(trainable), sums))


def _split(learner: Learner, tree: PyTree) -> PyTree:
    tree = jax.tree.map(lambda x: x.reshape(-1, learner.micro_batch, *x.shape[1:]), tree)
    return constrain(tree, None, "rows")


def _fold(
    learner: Learner,
    dialogue: Dialogue,
    mask: Array,
    body: Callable[[Piece, Sequences, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `body` on each piece that has a token in `mask`."""
    turns = 1 if learner.layout.window else mask.shape[1]
    dialogue, wanted = _split(learner, (dialogue, mask.any(-1)))
    wanted = wanted.any(1).reshape(len(wanted), -1, turns).any(-1)
    micro_batches, first_turns = jnp.nonzero(wanted, size=wanted.size)
    # Rows share a prefix only if they are of one group and on one device.
    rows_per_device = learner.micro_batch // shard_count(jax.sharding.get_abstract_mesh(), "rows")
    rows_per_prefix = math.gcd(learner.group_size, rows_per_device)

    def visit(index: Array, carry: Carry) -> Carry:
        piece = Piece(micro_batches[index], first_turns[index], turns)
        openings = jax.tree.map(lambda x: x[piece.micro_batch], dialogue.openings)
        part = Dialogue(openings, *piece.of((dialogue.prompts, dialogue.replies)))
        return body(piece, gather_sequences(part, learner.layout, rows_per_prefix), carry)

    return jax.lax.fori_loop(0, wanted.sum(), visit, carry)
