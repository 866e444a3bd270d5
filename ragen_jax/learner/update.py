"""From advantages to new weights: for each minibatch, the gradient of the loss and an Adam step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ragen_jax.algos.calls import NON_FINITE, Report
from ragen_jax.algos.losses import token_weights
from ragen_jax.algos.records import TokenBatch, TokenLoss
from ragen_jax.engine.batching import Sequences
from ragen_jax.learner import minibatches
from ragen_jax.learner.batches import SubBatch
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.learner.flops import step_flops
from ragen_jax.learner.state import Frozen, TrainState, trunks_of
from ragen_jax.models.decoder import Params
from ragen_jax.sharding import PyTree

Loss = Callable[[TokenBatch, Report], TokenLoss]
Sums = Report  # of the loss terms' metrics, over tokens
_Progress = tuple[TrainState, Sums]


@jax.named_scope("update")
def update(
    loss: Loss,
    state: TrainState,
    frozen: Frozen,
    sub_batches: Sequence[SubBatch],
    targets: Sequence[TokenBatch],
    report: Report,
) -> TrainState:
    """`train.epochs` passes over the kept sequences, with one optimizer update a minibatch."""
    config, dealt = sub_batches[0].config, sub_batches[0].minibatches
    count = dealt.max() + 1
    rows = jnp.sum(config.budget.context.by_sequence(dealt).max(-1) >= 0)
    sequences = [x.config.sequences(x.dialogue) for x in sub_batches]

    def train(at: Array, progress: _Progress) -> _Progress:
        (state, totals), found = progress, None
        masks = [
            x.config.budget.context.by_sequence(x.mask & (x.minibatches == at % count)[..., None])
            for x in sub_batches
        ]
        share = minibatches.share(rows, at % count, config.minibatch)
        for sub_batch, own, target, mask in zip(
            sub_batches, sequences, targets, masks, strict=True
        ):
            weights = share * token_weights(mask, config.algorithm.aggregation, masks)
            inputs = state.trainable, frozen, own, target, weights
            gradients, sums = found = accumulate_gradients(loss, sub_batch.config, *inputs, found)
        state, applied = config.optimizer.apply(state, gradients)

        tokens = jnp.array([mask.sum() for mask in masks]).sum()
        # Only the first minibatch runs on the weights that sampled it.
        sums["train"]["log_prob_gap"] *= (at == 0) / jnp.maximum(tokens, 1)
        norm = optax.tree.norm(gradients["actor"])
        sums["update"] = {"grad_norm": norm, "tokens": tokens, "share": share, "skipped": ~applied}
        return state, optax.tree.add(totals, sums)

    blank = dict.fromkeys(["grad_norm", "tokens", "share", "skipped"], jnp.zeros(()))
    start = state, _no_sums(loss, targets[0]) | {"update": blank}
    state, totals = jax.lax.fori_loop(0, config.epochs * count, train, start)
    _log(totals, report)
    report["train"]["updates"] = jnp.float32(config.epochs * count)
    rates = config.optimizer.learning_rates(state.step)
    report["train"]["learning_rate"] = rates["actor"]
    if config.algorithm.critic:
        report["train"]["critic_learning_rate"] = rates["critic"]
    report["train"]["flops"] = sum(step_flops(x, lora="base" in frozen) for x in sub_batches)  # type: ignore[assignment]
    return state


@jax.named_scope("gradients")
def accumulate_gradients(
    loss: Loss,
    config: LearnerConfig,
    trainable: dict[str, Params],
    frozen: Frozen,
    sequences: Sequences,
    targets: TokenBatch,
    weights: TokenLoss,
    so_far: tuple[dict[str, Params], Sums] | None = None,
) -> tuple[dict[str, Params], Sums]:
    """The gradient of sum(weights x loss), and the sums of its metrics, added to `so_far`.

    The engine runs the model a micro-batch at a time. A sequence whose weights are 0 costs nothing.
    """

    def of_micro_batch(
        trainable: dict[str, Params], hidden: dict[str, Array], sequences: Sequences, data: PyTree
    ) -> tuple[Array, Sums]:
        actor, (batch, weights), values = trunks_of(trainable, frozen)["actor"], data, None
        log_probs, entropies = config.scorer(actor, hidden["actor"], sequences)
        if config.algorithm.critic:
            own = hidden.get("critic", hidden["actor"])
            values = config.scorer.engine.values(trainable["critic"]["head"], own, sequences)
        current = {"log_probs": log_probs, "entropies": entropies, "values": values}
        sums: Sums = {}
        total = jnp.sum(weights * loss(replace(batch, mask=weights > 0, **current), sums))
        slots, filled = jnp.float32(sequences.tokens.data.size), sequences.tokens.length.sum()
        return total, sums | {"pass": {"loss": total, "slots": slots, "filled": filled}}

    gradients, sums = so_far or (None, _no_sums(loss, targets))
    sums, gradients = config.scorer.engine.value_and_grad(
        of_micro_batch,
        trainable,
        sequences,
        (replace(targets, log_probs=None, entropies=None, values=None), weights),  # type: ignore[arg-type]
        trunks=lambda trainable: trunks_of(trainable, frozen),
        schedule=config.mixed_schedule,
        wanted=(weights > 0).any((1, 2)),
        sums=sums,
        gradients=gradients,
    )
    return gradients, sums


def _no_sums(loss: Loss, targets: TokenBatch) -> Sums:
    """Zero for all that the loss logs, which only tracing it can tell."""

    def logged(targets: TokenBatch) -> Sums:
        sums: Sums = {"pass": dict.fromkeys(["loss", "slots", "filled"], jnp.zeros(()))}
        loss(targets, sums)
        return sums

    return jax.tree.map(lambda _: jnp.zeros(()), jax.eval_shape(logged, targets))


def _log(totals: Sums, report: Report) -> None:
    """The loss terms' metrics are means over tokens; the loss and the norm, over updates."""
    updates, passes = totals.pop("update"), totals.pop("pass")
    tokens, shares = (jnp.maximum(updates[name], 1) for name in ("tokens", "share"))
    for section, sums in totals.items():
        means = sums if section == NON_FINITE else {name: x / tokens for name, x in sums.items()}
        report.setdefault(section, {}).update(means)
    report["train"] |= {
        "loss": passes["loss"] / shares,
        "grad_norm": updates["grad_norm"] / shares,
        "log_prob_gap": totals["train"]["log_prob_gap"],
        "skipped": updates["skipped"],
        "padding": (passes["slots"] - passes["filled"]) / jnp.maximum(passes["slots"], 1),
    }
