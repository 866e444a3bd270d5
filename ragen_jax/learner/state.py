"""What training changes, and the optimizer that changes it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ragen_jax.diagnostics.monitor import Monitor, new_monitor
from ragen_jax.models import lora
from ragen_jax.models.decoder import Params
from ragen_jax.models.heads import ValueHead

# The "base" under LoRA, and the KL "reference" if one is needed that is not that base.
Frozen = dict[str, Params]


class TrainState(NamedTuple):
    """`trainable` has "actor" and, for PPO, "critic": a "head" and perhaps a "trunk" of its own.

    Under LoRA, actor and trunk are adapters only.
    """

    step: Array
    trainable: dict[str, Params]
    moments: dict[str, optax.OptState]
    monitor: Monitor


def trunks_of(trainable: dict[str, Params], frozen: Frozen) -> dict[str, Params]:
    """Weights that the decoder can run: "actor" and, if it has its own, "critic".

    Under LoRA, this puts each set of adapters beside the frozen base.
    """
    trunks = {"actor": trainable["actor"], "critic": trainable.get("critic", {}).get("trunk")}
    return {name: lora.attach(frozen.get("base"), x) for name, x in trunks.items() if x}


def actor_of(state: TrainState, frozen: Frozen) -> Params:
    """The policy's weights, as the decoder runs them."""
    return trunks_of(state.trainable, frozen)["actor"]


def reference_of(frozen: Frozen) -> Params:
    """The weights that RL began with, as the decoder runs them."""
    return lora.attach(frozen.get("base"), frozen.get("reference", {}))


@dataclass(frozen=True)
class Optimizer:
    """AdamW, with a learning rate, betas and a gradient clip for the actor and for the critic."""

    actor_rate: float
    critic_rate: float
    schedule: str
    warmup_steps: int
    decay_steps: int
    final_share: float
    beta1: float
    beta2: float
    critic_beta1: float
    critic_beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float

    def learning_rate_share(self, step: Array) -> Array:
        """What the schedule makes of the learning rates, after `step` training steps."""
        rising = jnp.minimum((step + 1) / (self.warmup_steps + 1), 1)
        schedule = {
            "constant": optax.constant_schedule(1.0),
            "linear": optax.linear_schedule(1.0, self.final_share, self.decay_steps),
            "cosine": optax.cosine_decay_schedule(1.0, self.decay_steps, self.final_share),
        }[self.schedule]
        return rising * schedule(jnp.maximum(step - self.warmup_steps, 0))

    def learning_rates(self, step: Array) -> dict[str, Array]:
        """The actor's and the critic's, after `step` training steps."""
        share = self.learning_rate_share(step)
        return {"actor": self.actor_rate * share, "critic": self.critic_rate * share}

    @jax.named_scope("optimizer")
    def apply(self, state: TrainState, gradients: dict[str, Params]) -> tuple[TrainState, Array]:
        """One update, and whether it was made: non-finite gradients change nothing."""
        finite, trainable, moments = jnp.isfinite(optax.tree.norm(gradients)), {}, {}
        for name in state.trainable:
            trainable[name], moments[name] = self._adamw(name, state, gradients[name])
        after = state._replace(trainable=trainable, moments=moments)
        return optax.tree.where(finite, after, state), finite

    def _adamw(
        self, name: str, state: TrainState, gradients: Params
    ) -> tuple[Params, optax.ScaleByAdamState]:
        learning_rate = self.learning_rates(state.step)[name]
        beta1, beta2 = {
            "actor": (self.beta1, self.beta2),
            "critic": (self.critic_beta1, self.critic_beta2),
        }[name]
        adamw = optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm),
            optax.adamw(learning_rate, beta1, beta2, self.epsilon, weight_decay=self.weight_decay),
        )
        # Adam's moments are all the state that the chain has, and all that a checkpoint keeps.
        weights = state.trainable[name]
        old = optax.tree.set(adamw.init(weights), ScaleByAdamState=state.moments[name])
        changes, new = adamw.update(gradients, old, weights)
        return optax.apply_updates(weights, changes), optax.tree.get(new, "ScaleByAdamState")  # type: ignore[return-value]

    def initial_state(self, actor: Params, critic: str | None, width: int) -> TrainState:
        """`critic` is "head" (on the actor's trunk), "separate" (on a copy of it) or None."""
        trainable = {"actor": actor}
        if critic:
            trainable["critic"] = {
                "head": ValueHead().init(jax.random.key(0), jnp.zeros(width))["params"]
            }
        if critic == "separate":
            trainable["critic"]["trunk"] = jax.tree.map(jnp.copy, actor)
        moments = {name: optax.scale_by_adam().init(part) for name, part in trainable.items()}
        return TrainState(jnp.zeros((), jnp.int32), trainable, moments, new_monitor())
