"""Plays a policy on validation levels, one tag and one fixed-size chunk of groups at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.build import build_method, build_rollout
from ragen_jax.diagnostics.cross_scoring import measure_collapse
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.sampler import Sampling
from ragen_jax.errors import InputError
from ragen_jax.evaluation.agents import ChatAgent
from ragen_jax.evaluation.episodes import read_episodes
from ragen_jax.evaluation.eval_sets import EvalSet, Result, Tick, build_eval_sets
from ragen_jax.evaluation.local_chats import LocalChats
from ragen_jax.evaluation.reflexion import Reflexion, evaluate_reflexion
from ragen_jax.methods.base import Method
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.model_agent import ModelAgent, RolloutConfig
from ragen_jax.rollout.planning import survey
from ragen_jax.rollout.policy import roll_out
from ragen_jax.rollout.sequences import Scorer
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree, constrain, shard_count
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer

_SURVEYED_EPISODES = 64
_DIAGNOSED_EPISODES = 1024


@dataclasses.dataclass(frozen=True)
class Evaluator(EvalSet):
    """One tag's levels, with all but the weights that a model needs to play them."""

    method: Method
    rollout: RolloutConfig  # of one chunk
    tokenizer: Tokenizer
    codec: Codec
    mesh: Mesh
    reflexion: Reflexion | None = None

    def result(self, params: Params, first_group: int, tick: Tick) -> Result:
        """A `ModelResult`, except under Reflexion, whose episodes are played as chats."""
        if self.reflexion:
            parts = self.rollout, self.tokenizer, self.codec, self.mesh, params
            chats = LocalChats(*parts, seed=self.seed, longest_note=self.reflexion.max_reflection)
            agent, context = ChatAgent("the model", chats.answer), self.rollout.budget.context
            return evaluate_reflexion(self.reflexion, self, agent, context, first_group, tick)
        played = self.play(params, tick)
        episodes = read_episodes(played, self.method, self.envs, self.tokenizer, first_group)
        return ModelResult(self, list(episodes), list(played.measures or ()), played)

    def play(self, params: Params, tick: Tick = int) -> Trajectories:
        """The policy's episodes on all the levels, as NumPy arrays."""
        agent = self.method.agent(self.rollout, params, self.codec)

        def run(key: Array, first_group: int) -> Trajectories:
            if not self.spec.on_host:
                return _play(self.mesh, agent, key, first_group)
            with jax.set_mesh(self.mesh):
                return roll_out(agent, key, first_group)

        return self.in_chunks(run, tick)

    def collapse(self, params: Params, trajectories: Trajectories, samples: int) -> PyTree:
        """The collapse measures, on samples from all over `trajectories`."""
        spread = np.linspace(0, self.episodes - 1, min(self.episodes, _DIAGNOSED_EPISODES))
        trajectories = jax.tree.map(
            lambda x: x[spread.astype(int)], trajectories._replace(info=None)
        )
        inputs = params, trajectories, jax.random.key(self.seed)
        sizes = self.codec.vocab_size, samples
        return jax.device_get(_collapse(self.rollout, self.mesh, *sizes, *inputs))


@dataclasses.dataclass(frozen=True)
class ModelResult(Result):
    """A local model's, which has its token ids too."""

    eval_set: Evaluator
    trajectories: Trajectories


def evaluate(evaluators: Sequence[Evaluator], params: Params, tick: Tick = int) -> list[Result]:
    """Groups are numbered on from one tag to the next."""
    firsts = itertools.accumulate((x.groups for x in evaluators), initial=0)
    return [x.result(params, first, tick) for x, first in zip(evaluators, firsts, strict=False)]


def metrics_by_tag(results: Sequence[Result]) -> dict[str, float]:
    """By names such as "CoordSokoban/success"."""
    return {
        f"{result.eval_set.tag}/{name}": value
        for result in results
        for name, value in result.metrics.items()
    }


def build_evaluators(
    config: ConfigDict, engine: Engine, tokenizer: Tokenizer, mesh: Mesh, split: str = "val"
) -> list[Evaluator]:
    """One for each of `build_eval_sets`."""
    settings, evaluators, method = config.eval, [], build_method(config, "eval")
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    if (reflexion := Reflexion.of(config)) and jax.process_count() > 1:
        raise InputError("eval.method=reflexion is driven by one host. Run it in one process.")
    for own in build_eval_sets(config, split, shard_count(mesh, "rows")):
        found = survey(own.envs, _SURVEYED_EPISODES)
        if settings.swap_strategies and own.envs.groups < 2:
            raise InputError("eval.swap_strategies needs two levels at a time. Raise eval.batch.")
        planned, rollout, codec = build_rollout(
            config, method, engine, tokenizer, own.envs, found, sampling
        )
        parts = planned, rollout, tokenizer, codec, mesh, reflexion
        evaluators.append(Evaluator(own.envs, own.groups, own.seed, *parts))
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
