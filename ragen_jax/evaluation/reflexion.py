"""Reflexion: a failed episode is played again, with the agent's own notes on it in the prompt.

Further tries help by luck alone, so the same episodes are also retried without any notes.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax.errors import InputError
from ragen_jax.evaluation.agents import (
    TOKEN_COUNTS,
    Attempt,
    ChatAgent,
    Chunk,
    Prompt,
    as_result,
    chunks_of,
)
from ragen_jax.evaluation.episodes import LEFT_OUT, Episode
from ragen_jax.evaluation.eval_sets import EvalSet, Result, Tick
from ragen_jax.evaluation.metrics import ARMS
from ragen_jax.evaluation.prompting import as_notes, asking_to_reflect
from ragen_jax.evaluation.text_agent import Answer
from ragen_jax.rollout.context import Context
from ragen_jax.text.messages import split_reasoning

_LONGEST_RECORD = 100_000  # characters, which an API's model should have room for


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
    tokens: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    disturbed: bool = False  # a request or the environment failed after the first trial
    no_room: bool = False  # a reflection was never written, since its prompt filled the context

    @property
    def goes_on(self) -> bool:
        return self.played[0].judged and not self.played[-1].metrics["success"]

    def add_trial(self, episode: Episode) -> None:
        """Whatever goes wrong, it is a lost trial.

        Only failures get this far, so leaving any of them out would raise the success rate.
        """
        own = episode.metrics
        self.disturbed |= not episode.counted and not own["too_long"]
        own["truncated"] |= own["too_long"]  # the task had room before, so the notes took it
        own |= {name: False for name in LEFT_OUT if name in own} | {"success": bool(own["success"])}
        self.played.append(episode)

    def add_reflection(self, answer: Answer | None) -> None:
        self.disturbed, answer = self.disturbed or answer is None, answer or Answer("")
        self.no_room |= answer.no_room
        reasoning, note = split_reasoning(answer.text)
        self.reflections.append(note.strip() or reasoning.strip())
        self.tokens.update(answer.tokens)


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
        with_notes, without = ({row: _Trials([x]) for row, x in first.items()} for _ in ARMS)
        for trial in range(1, settings.trials):
            _reflect(settings, agent, chunk, with_notes, trial)
            for name, arm in zip(ARMS, (with_notes, without), strict=True):
                notes = {row: as_notes(x.reflections) for row, x in arm.items() if x.goes_on}
                for row, episode in chunk.play(Attempt(name, trial, notes)).items():
                    arm[row].add_trial(episode)
        episodes += [_joined(settings, with_notes[row], without[row]) for row in first]
        tick(len(first))
    if any(x.counted for x in episodes) and not any(x.judged for x in episodes):
        raise InputError(
            f"eval.method=reflexion retries the episodes that fail, and {eval_set.tag} gives no "
            "verdict of success. Give it one, or choose react."
        )
    return as_result(eval_set, episodes, [*chunk.measures, "disturbed", "no_room_to_reflect"])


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
                arm[row].add_reflection(answer)


def _turns_to_show(episode: Episode) -> int:
    count = len(episode.turns)
    while count and len(asking_to_reflect(episode, count)[-1]["content"]) > _LONGEST_RECORD:
        count //= 2
    return count


def _joined(settings: Reflexion, with_notes: _Trials, without: _Trials) -> Episode:
    played, tokens = [x.metrics for x in with_notes.played], with_notes.tokens.copy()
    metrics: dict[str, Any] = {
        "trials": len(played),
        "reflections": with_notes.reflections,
        "disturbed": with_notes.disturbed or without.disturbed,
        "no_room_to_reflect": with_notes.no_room,
        "total_turns": sum(x["num_turns"] for x in played),
    }
    for name, arm in zip(ARMS, (with_notes, without), strict=True):
        for k in range(1, settings.trials + 1):
            metrics[f"{name}@{k}"] = any(x.metrics["success"] for x in arm.played[:k])
    for own in played:
        tokens.update({name: own[name] for name in TOKEN_COUNTS if name in own})
    last = with_notes.played[-1]
    return last._replace(metrics=last.metrics | metrics | tokens)
