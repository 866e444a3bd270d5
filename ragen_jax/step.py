"""One training step of StarPO: roll out, score, filter, estimate advantages, update.

With environments in JAX all of it is one compiled program. docs/step.md walks through it.
"""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Key

from ragen_jax.algos.calls import Report
from ragen_jax.algos.filters import filter_groups
from ragen_jax.algos.losses import total_loss
from ragen_jax.envs.order import Place
from ragen_jax.learner import measures, samples
from ragen_jax.learner.batches import estimate_advantages, score
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.learner.update import update
from ragen_jax.methods.base import Method
from ragen_jax.rollout.model_agent import RolloutConfig
from ragen_jax.rollout.policy import roll_out
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.text.codec import Codec


@dataclass(frozen=True)
class StepConfig:
    """All that is static about a step."""

    method: Method
    rollout: RolloutConfig
    learner: LearnerConfig
    diagnostics: measures.DiagnosticsConfig


def train_step(
    config: StepConfig, state: TrainState, frozen: Frozen, codec: Codec, seed: Key[Array, ""]
) -> tuple[TrainState, Report]:
    """The policy plays a batch of episodes, and learns from them."""
    trajectories = play(config, state, frozen, codec, seed)
    return learn(config, state, frozen, trajectories, seed)


def play(
    config: StepConfig, state: TrainState, frozen: Frozen, codec: Codec, seed: Key[Array, ""]
) -> Trajectories:
    """1. Roll out: `train.groups` starts, and `train.group_size` episodes from each."""
    agent = config.method.agent(config.rollout, actor_of(state, frozen), codec)
    return roll_out(agent, step_keys(seed, state.step)[0], place=Place(seed, state.step))


def learn(
    config: StepConfig,
    state: TrainState,
    frozen: Frozen,
    trajectories: Trajectories,
    seed: Key[Array, ""],
) -> tuple[TrainState, Report]:
    """The rest of the step. Each stage adds its metrics to `report`."""
    method, learner, key = config.method, config.learner, step_keys(seed, state.step)[1]
    state, report = measures.diagnose(config.diagnostics, learner, state, frozen, trajectories, key)

    # 2. Score: each turn's reward, shaped (algos/rewards.py).
    batch = score(learner, trajectories, report)
    # 3. Filter: keep the groups whose returns differ most (algos/filters.py).
    selection = filter_groups(learner.filter, batch, jax.random.fold_in(key, 1), report)
    sub_batches = method.sub_batches(learner, trajectories, batch, selection, report)
    # 4. Estimate advantages: how much better than expected each token did (algos/advantages.py).
    targets = [estimate_advantages(x, state, frozen, report) for x in sub_batches]
    # 5. Update: Adam steps on the PPO loss and its regularisers (algos/losses.py).
    state = update(total_loss, state, frozen, sub_batches, targets, report)

    samples.choose(config.diagnostics.saved_groups, batch, selection, targets[0], key, report)
    report = samples.with_episodes(report, trajectories)
    return measures.end_step(state, report), report


def step_keys(seed: Key[Array, ""], step: Array) -> Key[Array, "2"]:
    """For the rollout, and for the rest of the step."""
    return jax.random.split(jax.random.fold_in(seed, step))
