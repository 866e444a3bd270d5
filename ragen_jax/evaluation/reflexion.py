"""Reflexion: a failed episode is played again, with the agent's own notes on it in the prompt.

Further tries help by luck alone, so the same episodes are also retried without any notes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax.errors import InputError
from ragen_jax.evaluation.agents import Attempt, ChatAgent, Chunk, Prompt, as_result, chunks_of
from ragen_jax.evaluation.episodes import LEFT_OUT, Episode
from ragen_jax.evaluation.eval_sets import EvalSet, Result, Tick
from ragen_jax.evaluation.prompting import as_notes, asking_to_reflect
from ragen_jax.evaluation.text_agent import Answer
from ragen_jax.rollout.context import Context
from ragen_jax.text.messages import split_reasoning

_LONGEST_RECORD = 100_000  # characters, which an API's model should have room for
_ARMS = ("reflexion", "retries")


class Reflexion(NamedTuple):
    """The `eval` settings."""

    trials: int
    max_reflection: int

    @staticmethod
    def of(config: ConfigDict) -> "Reflexion | None":
        """None for any other `eval.method`."""
        own = config.eval
        return Reflexion(own.trials, own.max_reflection) if own.method == "reflexion" else None


@dataclasses.dataclass
class _Trials:
    """One episode's, on one arm."""

    played: list[Episode]
    reflections: list[str] = dataclasses.field(default_factory=list)
    tokens: int = 0  # of the reflections
    unanswered: bool = False  # a request for one failed
    no_room: bool = False  # one was never written, since its prompt filled the context

    @property
    def goes_on(self) -> bool:
        last = self.played[-1]
        return last.judged and not last.metrics["success"] and not self.unanswered


def evaluate_reflexion(
    settings: Reflexion,
    eval_set: EvalSet,
    agent: ChatAgent,
    context: Context,
    first_group: int,
    tick: Tick,
) -> Result:
    """Each episode is its last trial with reflections. Its metrics tell of the others."""
    episodes = []
    for chunk in chunks_of(eval_set, agent, context, first_group):
        first = chunk.play(Attempt())
        if not any(x.judged for x in first.values()) and any(x.counted for x in first.values()):
            raise InputError(
                f"eval.method=reflexion retries the episodes that fail, and {eval_set.tag} gives "
                "no verdict of success. Give it one, or choose react."
            )
        with_notes, without = ({row: _Trials([x]) for row, x in first.items()} for _ in _ARMS)
        for trial in range(1, settings.trials):
            _reflect(settings, agent, chunk, with_notes, trial)
            for name, arm in zip(_ARMS, (with_notes, without), strict=True):
                notes = {row: as_notes(x.reflections) for row, x in arm.items() if x.goes_on}
                for row, episode in chunk.play(Attempt(name, trial, notes)).items():
                    arm[row].played.append(_as_later_trial(episode))
        episodes += [_joined(settings, with_notes[row], without[row]) for row in first]
        tick(len(first))
    names = [f"{arm}@{k}" for arm in _ARMS for k in range(1, settings.trials + 1)]
    return as_result(eval_set, episodes, [*chunk.measures, *names, "no_room_to_reflect"])


def _reflect(
    settings: Reflexion, agent: ChatAgent, chunk: Chunk, arm: dict[int, _Trials], trial: int
) -> None:
    """A record that is too long loses the older half of its turns, until it fits."""
    turns = {row: _turns_to_show(x.played[-1]) for row, x in arm.items() if x.goes_on}
    while turns:
        prompts = [
            Prompt(
                asking_to_reflect(arm[row].played[-1], count),
                [],
                chunk.place(row, 0, "reflection", trial),
                settings.max_reflection,
            )
            for row, count in turns.items()
        ]
        for row, answer in zip(list(turns), agent.answer(prompts, chunk.envs), strict=True):
            if answer and answer.no_room and turns[row]:
                turns[row] //= 2
            else:
                del turns[row]
                _take(arm[row], answer)


def _turns_to_show(episode: Episode) -> int:
    count = len(episode.turns)
    while count and len(asking_to_reflect(episode, count)[-1]["content"]) > _LONGEST_RECORD:
        count //= 2
    return count


def _take(trials: _Trials, answer: Answer | None) -> None:
    if answer is None:
        trials.unanswered = True
        return
    trials.no_room |= answer.no_room
    reasoning, note = split_reasoning(answer.text)
    trials.reflections.append(note.strip() or reasoning.strip())
    trials.tokens += answer.tokens.get("completion_tokens", 0)


def _as_later_trial(episode: Episode) -> Episode:
    """The task had room before, so it is the agent's own notes that fill the context."""
    if not episode.metrics["too_long"]:
        return episode
    return episode._replace(metrics=episode.metrics | {"too_long": False, "truncated": True})


def _joined(settings: Reflexion, with_notes: _Trials, without: _Trials) -> Episode:
    last, every = with_notes.played[-1], [*with_notes.played, *without.played]
    metrics: dict[str, Any] = {"trials": len(with_notes.played)}
    metrics |= {"reflections": with_notes.reflections, "no_room_to_reflect": with_notes.no_room}
    for name, arm in zip(_ARMS, (with_notes, without), strict=True):
        for k in range(1, settings.trials + 1):
            metrics[f"{name}@{k}"] = any(x.metrics["success"] for x in arm.played[:k])
    metrics["total_turns"] = _total(with_notes.played, "num_turns")
    if any(x.metrics["n_tokens"] is not None for x in with_notes.played):
        metrics["total_tokens"] = _total(with_notes.played, "n_tokens") + with_notes.tokens
    # Left out of one arm is left out of both, so that they stay on the same episodes.
    metrics |= {name: bool(_total(every, name)) for name in LEFT_OUT if name in last.metrics}
    metrics["request_failed"] |= with_notes.unanswered
    metrics |= {"success": None} if metrics["request_failed"] else {}
    return last._replace(metrics=last.metrics | metrics)


def _total(episodes: Sequence[Episode], name: str) -> int:
    return sum(x.metrics.get(name) or 0 for x in episodes)
