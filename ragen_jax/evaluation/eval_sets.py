"""The levels that an evaluation plays, whoever the agent is, and the baselines on them."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.build import build_envs, with_groups
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import Script, VectorEnv
from ragen_jax.errors import unknown
from ragen_jax.evaluation.episodes import Episode, as_state
from ragen_jax.evaluation.metrics import summarize
from ragen_jax.evaluation.prompting import as_react
from ragen_jax.names import SPLITS
from ragen_jax.rollout.scripted import play_script
from ragen_jax.sharding import PyTree, fetched
from ragen_jax.text.format import as_strings

Tick = Callable[[int], object]  # is told how many more episodes are done


@dataclasses.dataclass(frozen=True)
class EvalSet:
    """One tag's levels. They depend on the seed alone, not on the agent or the chunk size."""

    envs: VectorEnv  # of one chunk
    groups: int
    seed: int

    @property
    def spec(self) -> EnvSpec:
        return self.envs.specs[0]

    @property
    def tag(self) -> str:
        return self.spec.tag

    @property
    def episodes(self) -> int:
        return self.groups * self.envs.group_size

    @property
    def chunks(self) -> range:
        """The first group of each. The last one may run past `groups`."""
        return range(0, self.groups, self.envs.groups)

    def random_success(self) -> float | None:
        """Of random actions on the same levels; None if the environment has no such figure."""
        rate = self._random_means[0]
        return rate if self.spec.gives_verdict else None

    def random_score(self) -> float | None:
        """The same for the mean score."""
        return self._random_means[1]

    @functools.cached_property
    def _random_means(self) -> tuple[float | None, float | None]:
        return self._means(self.envs, Script.RANDOM) if self.spec.acts_at_random else (None, None)

    def solver_success(self) -> float | None:
        """Of the solver, which is asked anew each turn, under the same budget and slips."""
        envs = dataclasses.replace(self.envs, shows_solutions=True)
        return self._means(envs, Script.DEMONSTRATION)[0] if self.spec.has_solver else None

    def solution_lengths(self) -> np.ndarray:
        """Each episode's fewest actions to success; -1 without a solver. Not on the host."""
        return self.in_chunks(functools.partial(_solve, self.envs))

    def starts(self) -> list[tuple[str, str]]:
        """Each episode's `start` and its first message, as a rollout file has them."""

        def look(key: Array, first_group: int) -> np.ndarray:
            with self.envs.closing(episodes := self.envs.reset(key, first_group)[0]):
                hashes, messages = self.envs.state_hashes(episodes), self.envs.observe(episodes)
            states = [as_state(x, self.envs)["state"] for x in as_strings(messages)]
            return np.array([[f"{x:08x}" for x in hashes.tolist()], states], object).T

        return [(start, message) for start, message in self.in_chunks(look)]

    def in_chunks(self, run: Callable[[Array, int], PyTree], tick: Tick = int) -> PyTree:
        """`run(key, first_group)` for each chunk, joined as NumPy arrays with a row an episode."""
        envs, key, chunks = self.envs, jax.random.key(self.seed), []
        for first in self.chunks:
            chunks.append(jax.tree.map(np.array, fetched(run(key, first))))
            tick(min(envs.groups, self.groups - first) * envs.group_size)
        return jax.tree.map(lambda *x: np.concatenate(x)[: self.episodes], *chunks)

    def _means(self, envs: VectorEnv, script: Script) -> tuple[float, float | None]:
        """A script's success, and its score if the game keeps one."""
        ending = operator.attrgetter("success", "scores")
        success, scores = self.in_chunks(lambda *at: ending(play_script(envs, script, *at)))
        return float(success.mean()), None if scores is None else float(scores.mean())


@dataclasses.dataclass(frozen=True)
class Result:
    """Any agent's episodes on one tag."""

    eval_set: EvalSet
    episodes: list[Episode]
    measures: Sequence[str]  # the further metrics that each of them has

    @property
    def metrics(self) -> dict[str, float]:
        return summarize(self.episodes, sorted(set(self.measures) - {"success"}))


def build_eval_sets(config: ConfigDict, split: str = "val", shards: int = 1) -> list[EvalSet]:
    """One for each of `eval.tags` or, on the "train" split, of `train.tags`."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    settings, sets = config.eval, []
    whole = build_envs(config, "eval") if split == "val" else _training_levels(config)
    for spec in whole.specs:
        count = min(spec.groups, spec.count or spec.groups)
        groups = min(count, max(1, settings.batch // settings.group_size))
        chunk = with_groups(
            dataclasses.replace(whole, specs=(spec,)), -(-groups // shards) * shards
        )
        chunk = chunk if settings.method == "plain" else as_react(chunk)
        sets.append(EvalSet(chunk, count, config.seed[split]))
    return sets


def _training_levels(config: ConfigDict) -> VectorEnv:
    """In evaluation's numbers, and those of a file in their order."""
    envs = with_groups(build_envs(config, "train"), config.eval.groups, config.train.shares)
    specs = tuple(dataclasses.replace(spec, in_order=True) for spec in envs.specs)
    return dataclasses.replace(envs, specs=specs, group_size=config.eval.group_size)


@functools.partial(jax.jit, static_argnums=0)
def _solve(envs: DeviceVectorEnv, key: Array, first_group: Array) -> Array:
    return envs.solution_lengths(envs.reset(key, first_group)[0])
