"""StarPO's objective: what each sampled token is trained towards, and the loss."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.algos import advantages, losses
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.training.sequences import Sequences, hidden_states, reply_log_probs, reply_values

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Objective:
    critic: str | None  # "head" or "separate" is PPO; None is GRPO
    gamma: float
    lam: float
    clip_low: float
    clip_high: float
    value_clip: float
    value_coef: float
    entropy_coef: float
    kl_coef: float
    aggregation: str


@dataclass(frozen=True)
class Scorer:
    """The policy as the sampler saw it."""

    decoder: Decoder
    vocab_size: int
    temperature: float


class Baselines(NamedTuple):
    """`[row, turn, token]`, from before the first update; zeros where the objective has no use."""

    values: Array
    reference_log_probs: Array


class Targets(NamedTuple):
    """`[row, turn, token]`."""

    old_log_probs: Array
    advantages: Array
    value_targets: Array
    baselines: Baselines


def measure_baselines(
    objective: Objective,
    scorer: Scorer,
    trainable: dict[str, Params],
    frozen: dict[str, Params],
    sequences: Sequences,
) -> Baselines:
    values = reference = jnp.zeros(sequences.positions.shape)
    if objective.critic:
        critic = trainable["critic"]
        hidden = hidden_states(scorer.decoder, critic.get("trunk", trainable["actor"]), sequences)
        values = reply_values(critic["head"], hidden, sequences)
    if objective.kl_coef:
        hidden = hidden_states(scorer.decoder, frozen["reference"], sequences)
        reference, _ = reply_log_probs(
            frozen["reference"], hidden, sequences, scorer.vocab_size, scorer.temperature
        )
    return Baselines(values, reference)


def estimate_advantages(
    objective: Objective, returns: Array, values: Array, mask: Array
) -> tuple[Array, Array]:
    """Advantages and value targets, `[episode, turn, token]`, from `[group, member]` returns."""
    if not objective.critic:
        return advantages.grpo(returns).reshape(-1, 1, 1) * mask, values
    rewards = advantages.on_last_token(returns.reshape(-1), mask)
    raw = advantages.gae(rewards, values, mask, objective.gamma, objective.lam)
    return advantages.whiten(raw, mask), raw + values


def measure_names(objective: Objective) -> list[str]:
    """The keys of what `loss` returns beside the loss."""
    optional = {"kl": objective.kl_coef, "value_loss": objective.critic}
    return ["loss", "policy_loss", "clipped", "log_prob_gap", *filter(optional.get, optional)]


def loss(
    trainable: dict[str, Params],
    objective: Objective,
    scorer: Scorer,
    sequences: Sequences,
    targets: Targets,
    weights: Array,
) -> tuple[Array, Metrics]:
    """One micro-batch's share of its minibatch's loss, and its sums of per-token measures."""
    actor = trainable["actor"]
    hidden = hidden_states(scorer.decoder, actor, sequences)
    log_probs, entropies = reply_log_probs(
        actor, hidden, sequences, scorer.vocab_size, scorer.temperature
    )
    log_ratio = log_probs - targets.old_log_probs
    policy_loss, clipped = losses.clipped_surrogate(
        log_ratio, targets.advantages, objective.clip_low, objective.clip_high
    )
    total = policy_loss - objective.entropy_coef * entropies
    measures = {"policy_loss": policy_loss, "clipped": clipped, "log_prob_gap": jnp.abs(log_ratio)}
    if objective.kl_coef:
        measures["kl"] = losses.kl_k3(log_probs, targets.baselines.reference_log_probs)
        total += objective.kl_coef * measures["kl"]
    if objective.critic:
        critic = trainable["critic"]
        if "trunk" in critic:
            hidden = hidden_states(scorer.decoder, critic["trunk"], sequences)
        measures["value_loss"] = losses.clipped_value_error(
            reply_values(critic["head"], hidden, sequences),
            targets.baselines.values,
            targets.value_targets,
            objective.value_clip,
        )
        total += objective.value_coef * measures["value_loss"]
    share = jnp.sum(total * weights)
    sums = {name: jnp.sum(x, where=weights > 0, dtype=jnp.float32) for name, x in measures.items()}
    return share, sums | {"loss": share}
