"""Plays replies that come from outside: from a file, or from a person."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import Reply, VectorEnv
from ragen_jax.evaluation.episodes import as_state, rounded, row_of, turn_results
from ragen_jax.rollout.episodes import Keys, run_episodes
from ragen_jax.text.format import as_strings, as_text
from ragen_jax.text.span import Text

_LEAST_CAPACITY = 256

# From a turn's number and each row's message to its reply. None ends that row's episode.
Answer = Callable[[int, list[str]], Sequence[str | None]]


class Replayed(NamedTuple):
    """One episode."""

    turns: list[dict[str, Any]]  # each with `TURN_RESULTS`
    last_message: str
    ending: dict[str, Any]


def replay(
    envs: VectorEnv, spec: EnvSpec, seeds: Sequence[int], levels: Sequence[Any], answer: Answer
) -> list[Replayed]:
    """An episode of `spec` for each seed, under the rules of `envs`. See `VectorEnv.reset_each`."""
    specs = (replace(spec, groups=len(seeds)),)
    envs = replace(envs, specs=specs, group_size=1, whole_texts=True)
    episodes, keys = envs.reset_each(np.array(seeds, np.uint32), levels)
    return run_episodes(envs, _TextAgent(envs, answer), episodes, keys)


class _Progress(NamedTuple):
    messages: list[str]
    turns: list[list[dict[str, Any]]]  # by row
    number: int = 0


@dataclass(frozen=True)
class _TextAgent:
    """An `Agent` that a Python function replies for. A reply may leave out the opening tag."""

    traceable: ClassVar[bool] = False

    envs: VectorEnv
    answer: Answer

    def begin(self, episodes: Any, messages: Text, keys: Keys) -> _Progress:
        return _Progress(self._read(messages), [[] for _ in range(self.envs.rows)])

    def reply(self, state: _Progress, episodes: Any, keys: Keys) -> tuple[_Progress, Reply, Any]:
        replies, tag = self.answer(state.number, state.messages), self.envs.config.opening_tag
        written = [(x or "").lstrip().removeprefix(tag) if tag else x or "" for x in replies]
        texts = [x.encode(errors="replace") for x in written]
        # A few capacities, since each is compiled.
        capacity = max(_LEAST_CAPACITY, *(1 << (len(x) - 1).bit_length() for x in texts))
        given: Any = ~np.asarray(episodes.done) & [x is not None for x in replies]
        return state, Reply(as_text(texts, capacity), given), given

    def observe(
        self, state: _Progress, given: np.ndarray, result: TurnResult, messages: Text
    ) -> tuple[_Progress, None]:
        result, env = jax.device_get(result), self.envs.specs[0].env
        numbers = result.reward, result.penalty, result.valid, result.effective
        for row, actions in enumerate(as_strings(result.actions)):
            if given[row]:
                own = row_of(numbers, row)
                state.turns[row].append(turn_results(actions, env, self.envs.config, *own))
        return state._replace(messages=self._read(messages), number=state.number + 1), None

    def finish(self, state: _Progress, records: None, episodes: Any, keys: Keys) -> list[Replayed]:
        final = self.envs.outcomes(episodes).final_rewards
        for row, turns in enumerate(state.turns):
            if turns and final is not None:
                turns[-1]["reward"] = rounded(turns[-1]["reward"] + final[row])
        return list(map(Replayed, state.turns, state.messages, self.envs.endings(episodes)))

    def _read(self, messages: Text) -> list[str]:
        return [as_state(message, self.envs)["state"] for message in as_strings(messages)]
