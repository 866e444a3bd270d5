"""Plays a policy on validation levels, one tag and one fixed-size chunk of groups at a time."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.config.build import build_arena, build_rollout, with_groups
from ragen_jax.envs.arena import Arena
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.rollout.episode import Rollout, roll_out
from ragen_jax.rollout.keys import batch_keys
from ragen_jax.rollout.planning import survey
from ragen_jax.rollout.sampler import Sampling
from ragen_jax.rollout.scripted import Script, play_script
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree, constrain, shard_count
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer

_SURVEYED_EPISODES = 64


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """One tag's levels. They depend on the seed alone, not on the policy or the chunk size."""

    tag: str
    groups: int
    rollout: Rollout  # of one chunk
    codec: Codec
    mesh: Mesh
    seed: int

    def play(self, params: Params) -> Trajectories:
        return self._in_chunks(
            functools.partial(_play, self.rollout, self.mesh, params, self.codec)
        )

    def random_success(self) -> float:
        play = functools.partial(play_script, self.rollout.arena, Script.RANDOM)
        return float(self._in_chunks(play).success.mean())

    def solution_lengths(self) -> np.ndarray:
        """Each episode's fewest actions to success; -1 without a solver."""
        return self._in_chunks(functools.partial(_solve, self.rollout.arena))

    def _in_chunks(self, run: Callable[[Array, int], PyTree]) -> PyTree:
        arena, key = self.rollout.arena, jax.random.key(self.seed)
        chunks = [jax.device_get(run(key, first)) for first in range(0, self.groups, arena.groups)]
        return jax.tree.map(lambda *x: np.concatenate(x)[: self.groups * arena.group_size], *chunks)


def build_evaluators(
    config: ConfigDict, decoder: Decoder, tokenizer: Tokenizer, mesh: Mesh
) -> list[Evaluator]:
    settings, whole, shards = config.eval, build_arena(config, "eval"), shard_count(mesh, "rows")
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    evaluators = []
    for task in whole.tasks:
        groups = min(task.groups, max(1, settings.batch // settings.group_size))
        chunk = with_groups(
            dataclasses.replace(whole, tasks=(task,)), -(-groups // shards) * shards
        )
        found = survey(chunk, _SURVEYED_EPISODES)
        rollout, codec = build_rollout(config, decoder, tokenizer, chunk, found, sampling, mesh)
        evaluators.append(Evaluator(task.tag, task.groups, rollout, codec, mesh, config.seed.val))
    return evaluators


@functools.partial(jax.jit, static_argnums=(0, 1))
def _play(
    rollout: Rollout, mesh: Mesh, params: Params, codec: Codec, key: Array, first_group: Array
) -> Trajectories:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return constrain(roll_out(rollout, params, codec, key, first_group))  # whole on every host


@functools.partial(jax.jit, static_argnums=0)
def _solve(arena: Arena, key: Array, first_group: Array) -> Array:
    return arena.solution_lengths(arena.reset(batch_keys(arena, key, first_group)[0]))
