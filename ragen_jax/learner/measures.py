"""What a step measures beside learning: its episodes, the collapse diagnostics, and the alarms."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from ragen_jax.algos.calls import Metrics, Report
from ragen_jax.algos.statistics import mean
from ragen_jax.diagnostics.cross_scoring import SAMPLES, measure_collapse
from ragen_jax.diagnostics.monitor import in_template_collapse, observe_collapse, observe_step
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.learner.gradient_analysis import analyze_gradients
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree


@dataclass(frozen=True)
class DiagnosticsConfig:
    """The `diagnostics` settings. A period of 0 leaves that part out of the program."""

    collapse_every: int = 0
    collapse_samples: int = 0
    collapse_first_turn: bool = True
    collapse_trajectory: bool = True
    gradients_every: int = 0
    saved_groups: int = 0  # of each step; -1 is all

    @property
    def samples(self) -> tuple[str, ...]:
        """The sections of a report that have collapse measures."""
        wanted = self.collapse_first_turn, self.collapse_trajectory
        return tuple(itertools.compress(SAMPLES, wanted)) if self.collapse_every else ()

    def is_due(self, section: str, step: Any) -> Any:
        """Whether the report of `step` has measured `section`; if not, it holds zeros there."""
        periods = dict.fromkeys(SAMPLES, self.collapse_every)
        periods["gradient_analysis"] = self.gradients_every
        return (step == 1) | (step % periods.get(section, 1) == 0)


@jax.named_scope("diagnostics")
def diagnose(
    config: DiagnosticsConfig,
    learner: LearnerConfig,
    state: TrainState,
    frozen: Frozen,
    trajectories: Trajectories,
    key: Key[Array, ""],
) -> tuple[TrainState, Report]:
    """Starts a step's report. It comes before the update, as it measures the policy that played."""

    def if_due(section: str, measure: Callable[[], PyTree]) -> tuple[Array, PyTree]:
        due, compiled = config.is_due(section, state.step + 1), jax.jit(measure)
        zeros = jax.tree.map(jnp.zeros_like, compiled.eval_shape())
        return due, jax.lax.cond(due, compiled, lambda: zeros)

    report: Report = {}
    if config.samples:
        inputs = learner.scorer, learner.budget, actor_of(state, frozen), trajectories, key
        sizes = config.collapse_samples, config.samples
        due, samples = if_due(SAMPLES[0], lambda: measure_collapse(*inputs, *sizes))
        monitor, report = observe_collapse(state.monitor, samples)
        monitor = jax.tree.map(lambda new, old: jnp.where(due, new, old), monitor, state.monitor)
        state = state._replace(monitor=monitor)
    if config.gradients_every:
        _, report["gradient_analysis"] = if_due(
            "gradient_analysis", lambda: analyze_gradients(learner, state, frozen, trajectories)
        )
    return state, report | {"train": _describe(trajectories)}


def end_step(state: TrainState, report: Report) -> TrainState:
    """Counts the step, moves the running averages on, and adds the alarms to `report`."""
    monitor, echo_trap = observe_step(state.monitor, state.step + 1, report["train"])
    report["alarm"] = {"echo_trap": echo_trap, "template_collapse": in_template_collapse(monitor)}
    return state._replace(step=state.step + 1, monitor=monitor)


def _describe(trajectories: Trajectories) -> Metrics:
    turns, played, counted = trajectories.turns, trajectories.played, trajectories.counted
    count, facts, failed = jnp.maximum(played.sum(), 1), turns.grounding, trajectories.failed
    tokens = trajectories.dialogue.replies.length.sum()
    measures = {"success": trajectories.success} | (trajectories.measures or {})
    return {
        **{name: x.mean(where=counted & ~jnp.isnan(x)) for name, x in measures.items()},
        "reward": mean(trajectories.returns, counted),
        "num_actions": mean(trajectories.num_actions, counted),
        "invalid": jnp.sum(played & ~turns.valid) / count,
        "entropy": turns.entropies.sum() / jnp.maximum(tokens, 1),
        "tokens": jnp.array([part.length.sum() for part in trajectories.dialogue]).sum(),
        "sampled_tokens": tokens,
        "reply_tokens": tokens / count,
        "think_tokens": turns.think_lengths.sum() / count,
        "grounding_rate": facts.true.sum() / jnp.maximum(jnp.sum(facts.true + facts.false), 1),
        "true_facts": facts.true.sum() / count,
        "cut_replies": turns.cut.sum() / count,
        "truncated": trajectories.truncated.mean(),
        "too_long": trajectories.too_long.mean(),
        "split_fallback": trajectories.split_fallback.mean(),
        **({} if failed is None else {"env_failed": failed.mean()}),
    }
