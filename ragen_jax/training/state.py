"""What training changes, and the optimizer that changes it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ragen_jax.models import heads
from ragen_jax.models.decoder import Params


class TrainState(NamedTuple):
    """`trainable` has "actor" and, for PPO, "critic": a "head" and perhaps a "trunk" of its own."""

    step: Array
    trainable: dict[str, Params]
    moments: dict[str, optax.OptState]


@dataclass(frozen=True)
class Optimizer:
    """AdamW, with a rate and a gradient clip for the actor and for the critic."""

    actor_rate: float
    critic_rate: float
    decay_steps: int  # the rates fall to a tenth along a cosine over this many steps; 0 is off
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float

    def _adamw(self, name: str, step: Array) -> optax.GradientTransformation:
        rate = {"actor": self.actor_rate, "critic": self.critic_rate}[name]
        if self.decay_steps:
            rate = optax.cosine_decay_schedule(rate, self.decay_steps, alpha=0.1)(step)
        return optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm),
            optax.adamw(rate, self.beta1, self.beta2, self.epsilon, weight_decay=self.weight_decay),
        )

    def apply(self, state: TrainState, gradients: dict[str, Params]) -> tuple[TrainState, Array]:
        """One update, and whether it was made: non-finite gradients change nothing."""
        trainable, moments = {}, {}
        for name, weights in state.trainable.items():
            changes, moments[name] = self._adamw(name, state.step).update(
                gradients[name], state.moments[name], weights
            )
            trainable[name] = optax.apply_updates(weights, changes)
        finite = jnp.isfinite(optax.tree.norm(gradients))
        return optax.tree.where(finite, TrainState(state.step, trainable, moments), state), finite

    def initial_state(self, actor: Params, critic: str | None) -> TrainState:
        """`critic` is "head" (on the actor's trunk), "separate" (on a copy of it) or None."""
        trainable = {"actor": actor}
        if critic:
            trainable["critic"] = {"head": heads.initial_value_head(actor["embedding"].shape[1])}
        if critic == "separate":
            trainable["critic"]["trunk"] = jax.tree.map(jnp.copy, actor)
        step = jnp.zeros((), jnp.int32)
        moments = {name: self._adamw(name, step).init(part) for name, part in trainable.items()}
        return TrainState(step, trainable, moments)
