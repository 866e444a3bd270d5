"""The supervised loss, the mean of -log p over the taught tokens, and its Adam step."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ragen_jax.engine.batching import MicroBatchSize, Schedule, Sequences
from ragen_jax.learner.state import Frozen, Optimizer, TrainState, trunks_of
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.sequences import Scorer
from ragen_jax.sharding import constrain
from ragen_jax.text.span import Tokens
from ragen_jax.training.supervised.examples import Example, shared_prefix

_USUAL = 95  # the percentile of lengths that the narrower micro-batches are sized by


class Packer:
    """Makes batches of one shape from any of its examples. Their common prefix runs once."""

    def __init__(self, examples: Sequence[Example], rows: int) -> None:
        self.rows, self._prefix = rows, shared_prefix(examples)
        lengths = np.array([len(x.ids) for x in examples]) - len(self._prefix)
        self._width, self.usual_width = int(lengths.max()), int(np.percentile(lengths, _USUAL))
        self._most_taught = max(int(x.taught.sum()) for x in examples)

    def __call__(self, examples: Sequence[Example]) -> Sequences:
        """Rows beyond the examples are empty."""
        shared = len(self._prefix)
        places = [np.flatnonzero(x.taught) for x in examples]
        tokens = _padded([x.ids[shared:] for x in examples], self.rows, self._width)
        replies = [x.ids[at] for x, at in zip(examples, places, strict=True)]
        one_turn = (
            _padded(replies, self.rows, self._most_taught),
            _padded([at - shared - 1 for at in places], self.rows, self._most_taught).data,
        )
        prefix = _padded([self._prefix], 1, max(shared, 1))
        return Sequences(prefix, tokens, *jax.tree.map(lambda x: x[:, None], one_turn))


def _padded(rows: Sequence[np.ndarray], count: int, width: int) -> Tokens:
    data, lengths = np.zeros((count, width), np.int32), np.zeros(count, np.int32)
    for at, row in enumerate(rows):
        data[at, : len(row)], lengths[at] = row, len(row)
    return Tokens(data, lengths)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Imitator:
    """All that is static about a supervised step. Its methods are traced under the run's mesh."""

    scorer: Scorer  # at a temperature of 1
    optimizer: Optimizer
    micro_batch: MicroBatchSize
    usual_width: int

    def step(self, state: TrainState, frozen: Frozen, batch: Sequences) -> tuple[TrainState, Array]:
        """One update, and the loss before it."""
        loss, gradients = self.loss_and_gradients(state.trainable, frozen, batch)
        state, _ = self.optimizer.apply(state, gradients)
        return state._replace(step=state.step + 1), loss

    def loss_and_gradients(
        self, trainable: dict[str, Params], frozen: Frozen, batch: Sequences
    ) -> tuple[Array, dict[str, Params]]:
        """Every taught token of the batch weighs the same, whatever micro-batch it is in."""
        batch, count = _placed(batch), batch.replies.length.sum()

        def loss(trainable: Params, hidden: dict[str, Array], own: Sequences, _: None) -> tuple:
            actor = trunks_of(trainable, frozen)["actor"]
            share = -self.scorer(actor, hidden["actor"], own)[0].sum() / count
            return share, share

        return self.scorer.engine.value_and_grad(
            loss,
            trainable,
            batch,
            None,
            trunks=lambda trainable: trunks_of(trainable, frozen),
            schedule=self._schedule(batch),
            wanted=batch.tokens.length > 0,
            sums=jnp.zeros(()),
        )

    def total_loss(self, state: TrainState, frozen: Frozen, batch: Sequences) -> Array:
        """The sum over the taught tokens, without a gradient."""
        actor, batch = trunks_of(state.trainable, frozen)["actor"], _placed(batch)
        return self.scorer.engine.map(
            lambda hidden, own: -self.scorer(actor, hidden, own)[0].sum((1, 2)),
            actor,
            batch,
            schedule=self._schedule(batch),
            wanted=batch.tokens.length > 0,
            default=jnp.zeros(len(batch.positions)),
        ).sum()

    def _schedule(self, batch: Sequences) -> Schedule:
        return Schedule(self.micro_batch, len(batch.positions), self.usual_width)


def _placed(batch: Sequences) -> Sequences:
    return Sequences(batch.prefixes, *constrain(tuple(batch[1:]), "rows"))


def supervised_optimizer(steps: int, learning_rate: float) -> Optimizer:
    """It takes none of the `optimizer` settings, so that runs which differ in RL start alike."""
    return Optimizer(
        actor_rate=learning_rate,
        critic_rate=0.0,
        schedule="cosine",
        warmup_steps=steps // 20,
        decay_steps=steps - steps // 20,
        final_share=0.0,
        beta1=0.9,
        beta2=0.98,
        critic_beta1=0.0,
        critic_beta2=0.0,
        epsilon=1e-8,
        weight_decay=0.0,
        max_grad_norm=1.0,
    )
