"""Evaluates an agent that is no local model: a function, an API, the solver or random play."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from ragen_jax.envs.keys import turn_keys
from ragen_jax.envs.vector import Outcomes, Script, VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import Episode, outcome_metrics, row_of
from ragen_jax.evaluation.eval_sets import EvalSet, Result, Tick
from ragen_jax.evaluation.scoring import LONGEST_REPLY
from ragen_jax.evaluation.text_agent import Answer, Log, Player, TextAgent, Turn
from ragen_jax.rollout.context import Context
from ragen_jax.rollout.episodes import one_program_if_possible, run_episodes
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import Message, as_messages, as_reply_text
from ragen_jax.text.span import Text

TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")


class Place(NamedTuple):
    """Where in an evaluation a request is made. Two chats may be equal."""

    tag: str
    episode: int
    turn: int
    purpose: str
    trial: int


class Prompt(NamedTuple):
    """What one episode asks of a chat agent."""

    chat: list[Message]
    tools: list[dict[str, Any]]
    place: Place
    max_tokens: int = 0  # with this it asks for free text, and not for a reply in a game


class Attempt(NamedTuple):
    """One play of a chunk's episodes."""

    purpose: str = ""
    trial: int = 0
    notes: Mapping[int, str] | None = None  # for the rows that play; by default all, with none


class OutsideAgent(Protocol):
    """Whoever plays in the model's place."""

    name: str

    def player(self, chunk: "Chunk", attempt: Attempt) -> Player:
        """For one play of one chunk."""


@dataclasses.dataclass
class ChatAgent:
    """It reads the chats that a local model would. It answers None where a request failed."""

    name: str
    answer: Callable[[list[Prompt], VectorEnv], Sequence[Answer | None]]

    def player(self, chunk: "Chunk", attempt: Attempt) -> Player:
        def prompt(turn: Turn, row: int) -> Prompt:
            log, place = turn.logs[row], chunk.place(row, turn.number, *attempt[:2])
            return Prompt(log.chat(chunk.envs, chunk.context), log.tools, place)

        return lambda turn: self.answer([prompt(turn, row) for row in turn.waiting], chunk.envs)


@dataclasses.dataclass
class ScriptAgent:
    """The baseline named "solver" or "random"."""

    name: str

    def player(self, chunk: "Chunk", attempt: Attempt) -> Player:
        spec, solves = chunk.envs.specs[0], self.name == "solver"
        if not (spec.has_solver if solves else spec.acts_at_random):
            raise InputError(f"{spec.tag} has no {self.name} agent for these levels.")
        envs = dataclasses.replace(chunk.envs, shows_solutions=solves)
        script = Script.DEMONSTRATION if solves else Script.RANDOM

        def play(turn: Turn) -> list[Answer]:
            texts = as_strings(_scripted(envs, script, turn.episodes, turn.keys))
            return [Answer(texts[row]) for row in turn.waiting]

        return play


@one_program_if_possible
def _scripted(envs: VectorEnv, *inputs: Any) -> Text:
    return envs.scripted(*inputs)


def function_agent(function: Callable[..., Sequence[Any]]) -> ChatAgent:
    """`function(chats)` gives a reply to each. It also gets `tools=` where there are any."""

    def answer(prompts: list[Prompt], envs: VectorEnv) -> list[Answer | None]:
        offered = next((x.tools for x in prompts if x.tools), [])  # none for a reflection
        tools = {"tools": offered} if any(x.tools for x in envs.preambles) else {}
        # Copied, since the function may well append to a chat.
        replies = function([copy.deepcopy(x.chat) for x in prompts], **copy.deepcopy(tools))
        if not isinstance(replies, list | tuple) or len(replies) != len(prompts):
            raise InputError(
                f"The agent got a list of {len(prompts)} chats, and must return a list of as "
                f"many replies. It returned {replies!r:.80}"
            )
        return [None if reply is None else as_answer(reply, envs) for reply in replies]

    return ChatAgent(getattr(function, "__name__", type(function).__name__), answer)


def as_answer(reply: Any, envs: VectorEnv) -> Answer:
    """From a text, or from an assistant's message as a chat API gives it."""
    if not isinstance(reply, str | Mapping):
        raise InputError(f"A reply is {reply!r:.80}, but must be text, a message or None.")
    given = {"content": reply} if isinstance(reply, str) else reply
    filled = {"content": ""} | {name: x for name, x in given.items() if x} | {"role": "assistant"}
    (message,), config = as_messages([filled], "A reply"), envs.config
    text = as_reply_text(message, config.enable_think or config.is_chat)
    if len(text.encode(errors="replace")) > LONGEST_REPLY:
        raise InputError("A reply is over 1 MB, the limit.")
    if not config.is_chat:
        return Answer(text)
    plain = {"role": "assistant", "content": message["content"]}
    return Answer(text, message=message if "tool_calls" in message else plain)


@dataclasses.dataclass
class Chunk:
    """The episodes that an agent plays at a time, on the levels and with the luck of a model."""

    envs: VectorEnv
    agent: OutsideAgent
    context: Context
    seed: int
    first: int  # group, within its tag
    rows: int  # any others only fill the batch
    first_group: int  # of its tag, since groups are numbered on over the tags
    measures: Sequence[str] = ()  # the environment's, once it has been played

    def place(self, row: int, turn: int, purpose: str, trial: int) -> Place:
        """Of a request by the episode in `row`."""
        episode = self.first * self.envs.group_size + row
        return Place(self.envs.specs[0].tag, episode, turn, purpose, trial)

    def play(self, attempt: Attempt) -> dict[int, Episode]:
        """By row. A later trial has the same starts and, on the device, luck of its own."""
        notes = dict.fromkeys(range(self.rows), "") if attempt.notes is None else attempt.notes
        if not notes:
            return {}
        envs, player = self.envs, self.agent.player(self, attempt)
        episodes, keys = envs.reset(jax.random.key(self.seed), self.first)
        if attempt.trial:
            keys = turn_keys(keys, envs.config.max_turns + attempt.trial)[1]
        logs, episodes = run_episodes(envs, TextAgent(envs, player, notes), episodes, keys)
        outcomes, first = jax.device_get(envs.outcomes(episodes)), self.first_group + self.first
        self.measures = list(outcomes.measures or ())
        return {
            row: _as_episode(envs, logs[row], row_of(outcomes, row), first + row // envs.group_size)
            for row in notes
        }


def chunks_of(
    eval_set: EvalSet, agent: OutsideAgent, context: Context, first_group: int
) -> Iterator[Chunk]:
    """All of a tag's episodes."""
    envs = dataclasses.replace(eval_set.envs, whole_texts=True)
    for first in eval_set.chunks:
        rows = min(envs.groups, eval_set.groups - first) * envs.group_size
        yield Chunk(envs, agent, context, eval_set.seed, first, rows, first_group)


def evaluate_agent(
    eval_set: EvalSet, agent: OutsideAgent, context: Context, first_group: int, tick: Tick
) -> Result:
    """One try at each episode."""
    episodes: list[Episode] = []
    for chunk in chunks_of(eval_set, agent, context, first_group):
        episodes += chunk.play(Attempt()).values()
        tick(chunk.rows)
    return as_result(eval_set, episodes, chunk.measures)


def as_result(eval_set: EvalSet, episodes: list[Episode], measures: Sequence[str]) -> Result:
    """A count of tokens that any episode has is 0 in the others."""
    counts = [name for name in TOKEN_COUNTS if any(name in x.metrics for x in episodes)]
    for _, metrics, _ in episodes:
        metrics |= {name: metrics.get(name, 0) for name in counts}
        metrics["n_tokens"] = metrics.get("completion_tokens")
    return Result(eval_set, episodes, [*measures, *counts])


def _as_episode(envs: VectorEnv, log: Log, outcome: Outcomes, group: int) -> Episode:
    tokens = collections.Counter[str]()
    for answer in log.answers:
        tokens.update(answer.tokens)
    history = log.with_system(envs)
    own = {
        "entropy": None,
        "n_tokens": tokens.get("completion_tokens"),
        "cut_replies": sum(answer.cut for answer in log.answers),
        "truncated": log.truncated and bool(log.answers),
        "too_long": log.truncated and not log.answers,
        "request_failed": log.unanswered,
        **tokens,
    }
    metrics = outcome_metrics(envs, outcome, log.start, history, own)
    return Episode(history, metrics | ({"success": None} if log.unanswered else {}), group)
