"""Replays a file of replies, whichever model wrote them."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ragen_jax.envs.levels import Drawing
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.errors import InputError, unknown
from ragen_jax.evaluation.episodes import rounded
from ragen_jax.evaluation.replay import replay
from ragen_jax.reading import MB, read_json_lines

LONGEST_REPLY = MB  # in bytes: twice what the largest rollout.max_reply can be
_CHUNK = 64
_USUAL_REPLY = 2**14  # all rows of a chunk are padded to its longest, so longer ones go alone
_COPIED = ("id", "custom_id")


class Attempt(NamedTuple):
    spec: EnvSpec
    responses: list[str]
    level: Drawing | None
    seed: int  # of the level, unless that is drawn, and of the environment's luck
    copied: dict[str, Any]

    @property
    def is_long(self) -> bool:
        return not self.spec.on_host and any(len(x) > _USUAL_REPLY for x in self.responses)


def read_attempts(path: Path, envs: VectorEnv, default_seed: int) -> list[Attempt]:
    """The lines of the input of `ragen-jax score`, each checked."""
    attempts = [_read_attempt(*line, envs, default_seed) for line in read_json_lines(path)]
    if not attempts:
        raise InputError(f"{path} has no lines. Each needs responses, and a level or a seed.")
    return attempts


def _read_attempt(place: str, line: dict[str, Any], envs: VectorEnv, default_seed: int) -> Attempt:
    specs = {spec.tag: spec for spec in envs.specs}
    tag, responses = line.get("tag") or envs.specs[0].tag, line.get("responses")
    level, seed = line.get("level"), line.get("seed")
    if isinstance(level, str | list) and not "".join(map(str, level)).strip():
        level = None  # as a table's empty cell is exported
    if str(tag) not in specs:
        raise InputError(f"{place}: {unknown('tag among eval.tags:', str(tag), specs)}")
    if not isinstance(responses, list) or not all(isinstance(one, str) for one in responses):
        raise InputError(f"{place}: responses must be a list of strings, one a turn.")
    if any(len(one.encode(errors="replace")) > LONGEST_REPLY for one in responses):
        raise InputError(f"{place}: a response is over 1 MB, the limit.")
    if level is None and seed is None:
        raise InputError(f"{place}: a level or a seed is needed, and this line has neither.")
    if seed is not None and (type(seed) not in (int, float) or not 0 <= seed < 2**32 or seed % 1):
        raise InputError(f"{place}: seed is {seed!r}, but must be from 0 to 2^32 - 1.")
    drawing = None if level is None else _drawing(place, specs[tag], level)
    copied = {name: line[name] for name in _COPIED if name in line}
    return Attempt(
        specs[tag], responses, drawing, int(default_seed if seed is None else seed), copied
    )


def _drawing(place: str, spec: EnvSpec, level: Any) -> Drawing:
    if isinstance(level, list) and all(isinstance(row, str) for row in level):
        level = "\n".join(level)
    if not isinstance(level, str):
        raise InputError(f"{place}: level is {level!r}, but must be a level's text.")
    if spec.on_host:  # a task's id or its question
        return Drawing(place, 0, [level])
    found = list(spec.device_env.find_levels("\n".join(level.splitlines()), place))
    if len(found) != 1:
        raise InputError(f"{place}: level holds {len(found)} {spec.tag} levels instead of 1.")
    return Drawing(place, 0, found[0].rows)


def score(attempts: Sequence[Attempt], envs: VectorEnv) -> list[dict[str, Any]]:
    """One result for each attempt, in their order."""
    kinds: dict[tuple[EnvSpec, bool, bool], list[int]] = {}
    for index, attempt in enumerate(attempts):
        kind = attempt.spec, attempt.level is not None, attempt.is_long
        kinds.setdefault(kind, []).append(index)
    results: dict[int, dict[str, Any]] = {}
    for indices in kinds.values():
        scored = _score_alike([attempts[index] for index in indices], envs)
        results |= dict(zip(indices, scored, strict=True))
    for index, attempt in enumerate(attempts):
        results[index]["success"] = attempt.spec.verdict(results[index]["success"])
    return [results[index] for index in range(len(attempts))]


def _score_alike(attempts: Sequence[Attempt], envs: VectorEnv) -> Iterator[dict[str, Any]]:
    spec, levels = _levels_of(attempts)
    size = 1 if attempts[0].is_long else min(len(attempts), _CHUNK)
    for first in range(0, len(attempts), size):
        rows = list(range(first, min(first + size, len(attempts))))
        # A last chunk of another size would be compiled again.
        padded = rows + rows[-1:] * (0 if spec.on_host else size - len(rows))
        chunk = [attempts[row] for row in padded]
        seeds, answer = [x.seed for x in chunk], functools.partial(_responses, chunk)
        episodes = replay(envs, spec, seeds, [levels[row] for row in padded], answer)
        for attempt, (turns, _, ending) in zip(chunk[: len(rows)], episodes, strict=False):
            rewards = [rounded(turn["reward"] + turn["penalty"]) for turn in turns]
            yield attempt.copied | {
                "total_reward": rounded(sum(rewards)),
                **ending,
                "rewards": rewards,
                "num_turns": len(turns),
                "turns": turns,
            }


def _levels_of(attempts: Sequence[Attempt]) -> tuple[EnvSpec, Sequence[Any]]:
    """As `VectorEnv.reset_each` takes them."""
    spec, drawings = attempts[0].spec, [attempt.level for attempt in attempts if attempt.level]
    if spec.on_host:
        return spec, [attempt.level for attempt in attempts]
    if not drawings:
        return spec, [attempt.seed % (spec.count or 1) for attempt in attempts]
    env = spec.device_env
    levels = env.stack_levels([env.read_level(drawing) for drawing in drawings], drawings)
    return spec.with_levels(levels, in_order=True), range(len(attempts))


def _responses(attempts: Sequence[Attempt], turn: int, _: list[str]) -> list[str | None]:
    return [next(iter(attempt.responses[turn:]), None) for attempt in attempts]
