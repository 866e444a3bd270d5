"""Evaluates an agent that is no local model: a function, an API, the solver or random play."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from ragen_jax.envs.vector import Outcomes, Script, VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import Episode, outcome_metrics, row_of
from ragen_jax.evaluation.eval_sets import EvalSet, Tick
from ragen_jax.evaluation.evaluator import Result
from ragen_jax.evaluation.scoring import LONGEST_REPLY
from ragen_jax.evaluation.text_agent import Answer, Log, Player, TextAgent, Turn
from ragen_jax.rollout.context import Context
from ragen_jax.rollout.episodes import one_program_if_possible, run_episodes
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import Message, as_messages, as_reply_text
from ragen_jax.text.span import Text


class Prompt(NamedTuple):
    """What one episode asks of a chat agent."""

    chat: list[Message]
    tools: list[dict[str, Any]]
    place: tuple[str, int, int]  # its tag, its number there and its turn, as chats may be equal


class OutsideAgent(Protocol):
    """Whoever plays in the model's place."""

    name: str

    def player(self, envs: VectorEnv, context: Context, first_episode: int) -> Player:
        """For one chunk of episodes."""


@dataclasses.dataclass
class ChatAgent:
    """It reads the chats that a local model would. It answers None where a request failed."""

    name: str
    answer: Callable[[list[Prompt], VectorEnv], Sequence[Answer | None]]

    def player(self, envs: VectorEnv, context: Context, first_episode: int) -> Player:
        def prompt(turn: Turn, row: int) -> Prompt:
            log, place = turn.logs[row], (envs.specs[0].tag, first_episode + row, turn.number)
            return Prompt(log.chat(envs, context), log.tools, place)

        return lambda turn: self.answer([prompt(turn, row) for row in turn.waiting], envs)


@dataclasses.dataclass
class ScriptAgent:
    """The baseline named "solver" or "random"."""

    name: str

    def player(self, envs: VectorEnv, context: Context, first_episode: int) -> Player:
        spec, solves = envs.specs[0], self.name == "solver"
        if not (spec.has_solver if solves else spec.acts_at_random):
            raise InputError(f"{spec.tag} has no {self.name} agent for these levels.")
        envs = dataclasses.replace(envs, shows_solutions=solves)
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
        tools = next(({"tools": x.tools} for x in prompts if x.tools), {})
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


def evaluate_agent(
    eval_sets: Sequence[EvalSet], agent: OutsideAgent, context: Context, tick: Tick = int
) -> list[Result]:
    """On the levels, and with the luck, that a model gets. Groups are numbered on over the tags."""
    results, groups = [], 0
    for eval_set in eval_sets:
        played, size = list(_play(eval_set, agent, context, tick)), eval_set.envs.group_size
        counts = sorted({name for log, _ in played for x in log.answers for name in x.tokens})
        episodes = [
            _as_episode(eval_set.envs, log, outcome, counts, groups + index // size)
            for index, (log, outcome) in enumerate(played)
        ]
        results.append(Result(eval_set, episodes, [*(played[0][1].measures or ()), *counts]))
        groups += eval_set.groups
    return results


def _play(
    eval_set: EvalSet, agent: OutsideAgent, context: Context, tick: Tick
) -> Iterator[tuple[Log, Outcomes]]:
    envs = dataclasses.replace(eval_set.envs, whole_texts=True)
    for first in eval_set.chunks:
        rows = min(envs.groups, eval_set.groups - first) * envs.group_size
        text_agent = TextAgent(envs, agent.player(envs, context, first * envs.group_size), rows)
        starts = envs.reset(jax.random.key(eval_set.seed), first)
        logs, episodes = run_episodes(envs, text_agent, *starts)
        outcomes = jax.device_get(envs.outcomes(episodes))
        yield from ((log, row_of(outcomes, row)) for row, log in enumerate(logs))
        tick(rows)


def _as_episode(
    envs: VectorEnv, log: Log, outcome: Outcomes, counts: Sequence[str], group: int
) -> Episode:
    tokens = collections.Counter(dict.fromkeys(counts, 0))
    for answer in log.answers:
        tokens.update(answer.tokens)
    history = [{"system": envs.instructions[0], **log.history[0]}, *log.history[1:]]
    own = {
        "entropy": None,
        "n_tokens": tokens.get("completion_tokens"),
        "cut_replies": sum(answer.cut for answer in log.answers),
        "truncated": False,
        "too_long": False,
        "request_failed": log.unanswered,
        **tokens,
    }
    metrics = outcome_metrics(envs, outcome, log.start, history, own)
    return Episode(history, metrics | ({"success": None} if log.unanswered else {}), group)
