"""The agent for replies that come as text: from an API, a function, a file or a person."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.vector import Reply, VectorEnv
from ragen_jax.evaluation.episodes import as_state, rounded, row_of, turn_results
from ragen_jax.rollout.context import Context, Exchange
from ragen_jax.rollout.episodes import Keys
from ragen_jax.text.format import as_strings, as_text
from ragen_jax.text.messages import Message
from ragen_jax.text.span import Text

_LEAST_CAPACITY = 256


class Answer(NamedTuple):
    """One reply."""

    text: str  # with or without the opening tag
    cut: bool = False  # it ran out of tokens
    message: Message | None = None  # for later chats to show, in place of the text
    tokens: Mapping[str, int] = {}  # counts, by their metrics' names
    no_room: bool = False  # the chat fills the model's context, so there is no reply


@dataclass
class Log:
    """One episode so far."""

    start: int  # the hash of its first state
    history: list[dict[str, Any]]  # as an `Episode` has it
    answers: list[Answer] = field(default_factory=list)
    unanswered: bool = False  # it ended for want of a reply
    truncated: bool = False  # it ended for want of room
    notes: str = ""  # these follow its system prompt

    def with_system(self, envs: VectorEnv) -> list[dict[str, Any]]:
        """The history, whose first entry has the `system` prompt as the agent read it."""

        def noted(system: str) -> str:
            return "\n\n".join(filter(None, [system, self.notes]))

        first = {"system": noted(envs.instructions[0]), **self.history[0]}
        if self.notes and (said := first.get("messages")):
            own = said[0]["role"] == "system"
            system = {"role": "system", "content": noted(said[0]["content"] * own)}
            first["messages"] = [system, *said[own:]]
        return [first, *self.history[1:]]

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas that its chat offers."""
        return self.history[0].get("tools", [])

    def chat(self, envs: VectorEnv, context: Context) -> list[Message]:
        """The messages that a local model would read before the next reply."""
        history = self.with_system(envs)
        said = [x.get("messages", [{"role": "user", "content": x["state"]}]) for x in history]
        system = [{"role": "system", "content": history[0]["system"]}]
        if envs.preambles:
            count = sum(x["role"] == "system" for x in said[0][:1])
            system, said[0] = said[0][:count], said[0][count:]
        past = [
            Exchange(
                messages,
                answer.message or {"role": "assistant", "content": turn["llm_raw_response"]},
                f" {envs.config.action_separator} ".join(turn["actions"]),
            )
            for messages, answer, turn in zip(said, self.answers, self.history, strict=False)
        ]
        return [x for x in system if x["content"]] + context.chat(past, said[-1])


class Turn(NamedTuple):
    """What a `Player` is asked to reply to."""

    number: int
    logs: list[Log]  # of every row
    waiting: list[int]  # the rows that want a reply
    episodes: Any  # these two are for a script, which reads the state itself
    keys: Keys


# A reply for each row that is waiting. None ends that row's episode.
Player = Callable[[Turn], Sequence[Answer | None]]


@dataclass(frozen=True)
class TextAgent:
    """An `Agent` that a `Player` replies for. It gives each row's log, and the ended episodes."""

    traceable: ClassVar[bool] = False

    envs: VectorEnv  # of one tag
    player: Player
    notes: Mapping[int, str]  # of the rows that play. Any others only fill the batch

    def begin(self, episodes: Any, messages: Text, keys: Keys) -> tuple[int, list[Log]]:
        starts = zip(self.envs.state_hashes(episodes).tolist(), as_strings(messages), strict=True)
        return 0, [
            Log(start, [as_state(message, self.envs)], notes=self.notes.get(row, ""))
            for row, (start, message) in enumerate(starts)
        ]

    def reply(self, state: tuple, episodes: Any, keys: Keys) -> tuple[tuple, Reply, Any]:
        (number, logs), config = state, self.envs.config
        waiting = [
            x for x in np.flatnonzero(~np.asarray(episodes.done)).tolist() if x in self.notes
        ]
        answers = self.player(Turn(number, logs, waiting, episodes, keys))
        texts, given = [b""] * len(logs), np.zeros(len(logs), bool)
        for row, answer in zip(waiting, answers, strict=True):
            if answer is None or answer.no_room:
                logs[row].unanswered, logs[row].truncated = answer is None, answer is not None
                continue
            text = answer.text.encode(errors="replace").decode()
            if tag := config.opening_tag:
                text = text.lstrip().removeprefix(tag)
            logs[row].answers.append(answer)
            logs[row].history[-1]["llm_raw_response"] = tag + text
            # In RAGEN's format, a cut reply is a format error whatever it holds.
            texts[row], given[row] = b"" if answer.cut and tag else text.encode(), True
        # A few capacities, since each is compiled.
        capacity = max(_LEAST_CAPACITY, *(1 << (len(x) - 1).bit_length() for x in texts))
        return state, Reply(as_text(texts, capacity), given), given  # type: ignore[arg-type]

    def observe(
        self, state: tuple, given: np.ndarray, result: TurnResult, messages: Text
    ) -> tuple[tuple, None]:
        (number, logs), result, env = state, jax.device_get(result), self.envs.specs[0].env
        numbers = result.reward, result.penalty, result.valid, result.effective
        actions, said = as_strings(result.actions), as_strings(messages)
        for row in np.flatnonzero(given).tolist():
            history, own = logs[row].history, row_of(numbers, row)
            history[-1] |= turn_results(actions[row], env, self.envs.config, *own)
            history.append(as_state(said[row], self.envs))
        return (number + 1, logs), None

    def finish(
        self, state: tuple, records: None, episodes: Any, keys: Keys
    ) -> tuple[list[Log], Any]:
        logs, final = state[1], self.envs.outcomes(episodes).final_rewards
        for row, log in enumerate(logs):
            if log.answers and final is not None:
                log.history[-2]["reward"] = rounded(log.history[-2]["reward"] + final[row])
        return logs, episodes
