"""Plays a policy on validation levels, one tag and one fixed-size chunk of groups at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.build import build_envs, build_method, build_rollout, with_groups
from ragen_jax.diagnostics.cross_scoring import measure_collapse
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.sampler import Sampling
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import Script, VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import Episode, read_episodes
from ragen_jax.evaluation.metrics import summarize
from ragen_jax.methods.base import Method
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.model_agent import ModelAgent, RolloutConfig
from ragen_jax.rollout.planning import survey
from ragen_jax.rollout.policy import roll_out
from ragen_jax.rollout.scripted import play_script
from ragen_jax.rollout.sequences import Scorer
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree, constrain, fetched, shard_count
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer

_SURVEYED_EPISODES = 64
_DIAGNOSED_EPISODES = 1024

Tick = Callable[[int], object]  # is told how many more episodes are done


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """One tag's levels. They depend on the seed alone, not on the policy or the chunk size."""

    groups: int
    method: Method
    rollout: RolloutConfig  # of one chunk
    tokenizer: Tokenizer
    codec: Codec
    mesh: Mesh
    seed: int

    @property
    def spec(self) -> EnvSpec:
        return self.rollout.envs.specs[0]

    @property
    def tag(self) -> str:
        return self.spec.tag

    @property
    def episodes(self) -> int:
        return self.groups * self.rollout.envs.group_size

    def play(self, params: Params, tick: Tick = int) -> Trajectories:
        """The policy's episodes on all the levels, as NumPy arrays."""
        agent = self.method.agent(self.rollout, params, self.codec)

        def run(key: Array, first_group: int) -> Trajectories:
            if not self.spec.on_host:
                return _play(self.mesh, agent, key, first_group)
            with jax.set_mesh(self.mesh):
                return roll_out(agent, key, first_group)

        return self._in_chunks(run, tick)

    def random_success(self) -> float | None:
        """Of random actions on the same levels; None if the environment has no such figure."""
        if not self.spec.acts_at_random:
            return None
        rate = self._scripted_success(self.rollout.envs, Script.RANDOM)
        return rate if self.spec.gives_verdict else None

    def solver_success(self) -> float | None:
        """Of shortest solutions, planned anew each turn, under the same budget and slips."""
        envs = dataclasses.replace(self.rollout.envs, shows_solutions=True)
        return self._scripted_success(envs, Script.DEMONSTRATION) if self.spec.has_solver else None

    def solution_lengths(self) -> np.ndarray:
        """Each episode's fewest actions to success; -1 without a solver."""
        return self._in_chunks(functools.partial(_solve, self.rollout.envs))

    def collapse(self, params: Params, trajectories: Trajectories, samples: int) -> PyTree:
        """The collapse measures, on samples from all over `trajectories`."""
        spread = np.linspace(0, self.episodes - 1, min(self.episodes, _DIAGNOSED_EPISODES))
        trajectories = jax.tree.map(
            lambda x: x[spread.astype(int)], trajectories._replace(info=None)
        )
        inputs = params, trajectories, jax.random.key(self.seed)
        sizes = self.codec.vocab_size, samples
        return jax.device_get(_collapse(self.rollout, self.mesh, *sizes, *inputs))

    def _scripted_success(self, envs: VectorEnv, script: Script) -> float:
        return float(self._in_chunks(lambda *at: play_script(envs, script, *at).success).mean())

    def _in_chunks(self, run: Callable[[Array, int], PyTree], tick: Tick = int) -> PyTree:
        envs, key, chunks = self.rollout.envs, jax.random.key(self.seed), []
        for first in range(0, self.groups, envs.groups):
            chunks.append(jax.tree.map(np.array, fetched(run(key, first))))
            tick(min(envs.groups, self.groups - first) * envs.group_size)
        return jax.tree.map(lambda *x: np.concatenate(x)[: self.episodes], *chunks)


class Result(NamedTuple):
    evaluator: Evaluator
    trajectories: Trajectories
    episodes: list[Episode]

    @property
    def metrics(self) -> dict[str, float]:
        measures = sorted(set(self.trajectories.measures or ()) - {"success"})
        return summarize(self.episodes, measures)


def evaluate(evaluators: Sequence[Evaluator], params: Params, tick: Tick = int) -> list[Result]:
    """Groups are numbered on from one tag to the next."""
    results, groups = [], 0
    for evaluator in evaluators:
        trajectories = evaluator.play(params, tick)
        episodes = read_episodes(
            trajectories, evaluator.method, evaluator.rollout.envs, evaluator.tokenizer, groups
        )
        results.append(Result(evaluator, trajectories, list(episodes)))
        groups += evaluator.groups
    return results


def metrics_by_tag(results: Sequence[Result]) -> dict[str, float]:
    """By names such as "CoordSokoban/success"."""
    return {
        f"{result.evaluator.tag}/{name}": value
        for result in results
        for name, value in result.metrics.items()
    }


def build_evaluators(
    config: ConfigDict, engine: Engine, tokenizer: Tokenizer, mesh: Mesh
) -> list[Evaluator]:
    """One for each of `eval.tags`."""
    settings, whole, shards = config.eval, build_envs(config, "eval"), shard_count(mesh, "rows")
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    evaluators, method = [], build_method(config, "eval")
    for spec in whole.specs:
        if spec.count:
            spec = dataclasses.replace(spec, groups=min(spec.groups, spec.count))
        groups = min(spec.groups, max(1, settings.batch // settings.group_size))
        chunk = with_groups(
            dataclasses.replace(whole, specs=(spec,)), -(-groups // shards) * shards
        )
        found = survey(chunk, _SURVEYED_EPISODES)
        if settings.swap_strategies and chunk.groups < 2:
            raise InputError("eval.swap_strategies needs two levels at a time. Raise eval.batch.")
        planned, rollout, codec = build_rollout(
            config, method, engine, tokenizer, chunk, found, sampling
        )
        evaluators.append(
            Evaluator(spec.groups, planned, rollout, tokenizer, codec, mesh, config.seed.val)
        )
    return evaluators


@functools.partial(jax.jit, static_argnums=0)
def _play(mesh: Mesh, agent: ModelAgent, key: Array, first_group: Array) -> Trajectories:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return constrain(roll_out(agent, key, first_group))  # whole on every host


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _collapse(
    rollout: RolloutConfig, mesh: Mesh, vocab_size: int, samples: int, *inputs: PyTree
) -> PyTree:
    scorer = Scorer(rollout.engine, vocab_size, rollout.sampling.temperature or 1.0)
    params, trajectories, key = inputs
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return constrain(
            measure_collapse(scorer, rollout.budget, params, trajectories, key, samples)
        )


@functools.partial(jax.jit, static_argnums=0)
def _solve(envs: DeviceVectorEnv, key: Array, first_group: Array) -> Array:
    return envs.solution_lengths(envs.reset(key, first_group)[0])
