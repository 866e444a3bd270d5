"""StraTA's warm start: a naive plan, replies that tend to follow it, and a true judgment."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Key

from ragen_jax.envs.base import Demonstration, Environment
from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.episode import EpisodeState, as_answer, as_reply, demonstration
from ragen_jax.envs.host.batch import HostBatch
from ragen_jax.envs.host.episodes import HostEpisode
from ragen_jax.envs.host_vector import SCRIPTED_BYTES
from ragen_jax.envs.keys import turn_keys
from ragen_jax.envs.vector import Script, VectorEnv
from ragen_jax.methods.strata.text import END_STRATEGY
from ragen_jax.rollout.episodes import Keys, one_program_if_possible, run_episodes
from ragen_jax.rollout.scripted import ScriptedAgent
from ragen_jax.rollout.trajectories import Transcripts
from ragen_jax.text.format import as_text, join, literal
from ragen_jax.text.span import Text, resize, take, when

_PLANNED_ACTIONS = 2  # that a demonstrated strategy names
_DRAWS = 3  # of each naive action, until one is among those
_FOLLOW_RATE = 0.75  # of a host environment's turns, whose actions two draws seldom share


class Written(NamedTuple):
    """`Transcripts.extras`. Each text follows its opening tag."""

    facts: Text  # the reasoning before a strategy
    strategies: Text
    strays: Bool[Array, "episode turn"]  # those that its judgment lists


@one_program_if_possible
def play_planned(envs: VectorEnv, key: Key[Array, ""], first_group: ArrayLike) -> Transcripts:
    """Demonstrations under a strategy, with a judgment of the turns that left it in vain."""
    agent = (_HostPlanner if envs.on_host else _Planner)(envs, Script.DEMONSTRATION)  # type: ignore[arg-type]
    return run_episodes(envs, agent, *envs.reset(key, first_group))


@dataclass(frozen=True)
class _Planner(ScriptedAgent):
    """Its plans are each row's facts, its strategy, and the actions that this names."""

    envs: DeviceVectorEnv

    def plan(self, episodes: EpisodeState, keys: Keys) -> tuple:
        keys = turn_keys(keys, self.envs.config.max_turns)[0]
        return self.envs.each_row(_draw_plan, episodes, keys)

    def write(self, plans: tuple, episodes: EpisodeState, keys: Keys) -> tuple[Text, Array]:
        replies, strays = self.envs.each_row(_planned_reply, episodes, plans[2], keys)
        return replies, strays & ~episodes.done

    def extras(self, plans: tuple, notes: Bool[Array, "rows turn"]) -> Written:
        return Written(plans[0], plans[1], notes)


class _HostPlanner(ScriptedAgent):
    def plan(self, episodes: HostBatch, keys: Keys) -> list[tuple[str, list[str]]]:
        return episodes.each(lambda episode: episode.demonstrate(_PLANNED_ACTIONS))

    def write(self, plans: list, episodes: HostBatch, keys: Keys) -> tuple[Text, np.ndarray]:
        def reply(episode: HostEpisode, plan: list[str]) -> tuple[str, bool]:
            reasoning, actions = episode.demonstrate()
            if episode.config.is_chat and episode.num_turns:  # a plan is of a chat's first reply
                return episode.as_reply(reasoning, actions), False
            if plan and episode.rng.random() < _FOLLOW_RATE:
                actions = episode.rng.choices(plan, k=episode.config.actions_per_turn(episode.env))
            return episode.as_reply(reasoning, actions), not set(actions) <= set(plan)

        replies, strays = zip(*episodes.each(reply, (plan for _, plan in plans)), strict=True)
        return as_text(replies, SCRIPTED_BYTES), np.array(strays)

    def extras(self, plans: list, notes: Bool[Array, "rows turn"]) -> Written:
        between = f" {self.envs.config.action_separator} "
        texts = [f"{facts}\n{between.join(plan)}{END_STRATEGY}".lstrip() for facts, plan in plans]
        facts = as_text([facts for facts, _ in plans], SCRIPTED_BYTES)
        return Written(facts, as_text(texts, SCRIPTED_BYTES), notes)


def _draw_plan(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, key: Key[Array, ""]
) -> tuple[Text, Text, Text]:
    shown = env.plan(episode.state, key, _PLANNED_ACTIONS)
    facts, actions = shown or demonstration(env, episode, key, _PLANNED_ACTIONS)
    line_end = when(facts.length > 0, literal("\n"))
    return facts, join(facts, line_end, as_answer(config, actions), END_STRATEGY), actions


def _planned_reply(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, plan: Text, key: Key[Array, ""]
) -> tuple[Text, Bool[Array, ""]]:
    """A reply, and whether it has an action that is not in the `plan` and does not advance.

    The plan only weights the naive actions. If it replaced them, they would hardly depend on the
    turn's own facts, and RL would have nothing to strengthen.
    """
    count, keys = config.actions_per_turn(env), jax.random.split(key, _DRAWS)
    reasonings, draws = jax.vmap(lambda key: demonstration(env, episode, key, count))(keys)
    planned = (draws.data[..., None, :] == resize(plan, draws.capacity).data).all(-1).any(-1)
    chosen = planned.argmax(0)
    actions = jax.tree.map(lambda x: x[chosen, jnp.arange(len(chosen))], draws)
    advances = jax.vmap(env.advances, (None, 0))(episode.state, actions)
    reply = as_reply(config, Demonstration(take(reasonings, chosen[0]), actions))
    return reply, ~(planned.any(0) | advances).all()
