"""Episodes played without a model: for the random baseline, the warm start and start-up checks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Key

from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.vector import Reply, VectorEnv
from ragen_jax.names import SCORE
from ragen_jax.rollout.episodes import Keys, one_program_if_possible, run_episodes
from ragen_jax.rollout.trajectories import Transcripts
from ragen_jax.sharding import PyTree
from ragen_jax.text.format import as_strings
from ragen_jax.text.span import Text, when


@dataclass(frozen=True)
class ScriptedAgent:
    """An `Agent` that replies as its environments' `Script` does, and gives the transcripts.

    Its state is the latest messages and what `plan` made. A subclass may write its own replies.
    """

    traceable: ClassVar[bool] = True

    envs: VectorEnv
    script: ArrayLike

    def plan(self, episodes: Any, keys: Keys) -> PyTree:
        """What to keep for the whole episode."""
        return None

    def write(self, plans: PyTree, episodes: Any, keys: Keys) -> tuple[Text, PyTree]:
        """The replies, and notes on them."""
        return self.envs.scripted(self.script, episodes, keys), None

    def extras(self, plans: PyTree, notes: PyTree) -> PyTree:
        """`Transcripts.extras`, from the plans and from all turns' notes."""
        return None

    def begin(self, episodes: Any, messages: Text, keys: Keys) -> tuple:
        return messages, self.plan(episodes, keys)

    def reply(self, state: tuple, episodes: Any, keys: Keys) -> tuple[tuple, Reply, tuple]:
        (messages, plans), going = state, ~episodes.done
        text, notes = self.write(plans, episodes, keys)
        return state, Reply(text, going), (when(going, messages), when(going, text), notes)

    def observe(self, state: tuple, draft: tuple, result: TurnResult, messages: Text) -> tuple:
        return (messages, state[1]), (*draft, result.actions)

    def finish(self, state: tuple, records: tuple, episodes: Any, keys: Keys) -> Transcripts:
        (last_messages, plans), (messages, replies, notes, actions) = state, records
        outcomes, extras = self.envs.outcomes(episodes), self.extras(plans, notes)
        success, scores = outcomes.success, (outcomes.measures or {}).get(SCORE)
        return Transcripts(messages, replies, actions, success, last_messages, extras, scores)


@one_program_if_possible
def play_script(
    envs: VectorEnv, script: ArrayLike, key: Key[Array, ""], first_group: ArrayLike
) -> Transcripts:
    """The same key and groups give the same levels as a rollout's."""
    return run_episodes(envs, ScriptedAgent(envs, script), *envs.reset(key, first_group))


def read_texts(texts: Text) -> list[list[str]]:
    """`[episode, turn]` texts as strings, without the empty ones."""
    episodes = zip(*jax.device_get(texts), strict=True)
    return [list(filter(None, as_strings(Text(*episode)))) for episode in episodes]
