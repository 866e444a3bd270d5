"""One side of a comparison: the validation episodes of each seed of an agent."""

import collections
import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import flatten
from ragen_jax.errors import InputError, unknown
from ragen_jax.evaluation.episodes import LEFT_OUT
from ragen_jax.evaluation.rollout_files import Line, read_lines
from ragen_jax.files import user_path, write_text
from ragen_jax.reading import read_json
from ragen_jax.report.curves import essential_settings
from ragen_jax.report.sources import find_paths
from ragen_jax.runs.folder import RunFolder, check_format
from ragen_jax.runs.logs import is_validation, read_metrics

_CASES, _CASES_VERSION = "cases.json", 1

Level = tuple[str, int]  # its start, and how many earlier groups had that start too


class Played(NamedTuple):
    """One episode that counts."""

    name: str
    success: bool | None
    reward: float


class Seed(NamedTuple):
    """One run's validation, or one file."""

    path: Path  # of the run or the file
    source: str  # in words
    number: int | None  # a run's seed.train
    tags: dict[str, dict[Level, list[Played]]]
    left_out: int


def read_side(names: Sequence[str | os.PathLike[str]]) -> list[Seed]:
    """Each name is a run, a rollout file, a folder of either, or a pattern with `*`."""
    paths = find_paths([path for name in names for path in _matching(os.fspath(name))])
    if not paths:
        raise InputError("A side of the comparison is empty. Name a run or a rollout file.")
    runs = [RunFolder(path) for path in paths if path.is_dir()]
    usual = json.loads(json.dumps(flatten(default_config())))  # for what an older run lacks
    settings = [usual | essential_settings(run) for run in runs]
    for run, own in zip(runs, settings, strict=True):
        if differing := [k for k in own | settings[0] if own.get(k) != settings[0].get(k)]:
            raise InputError(
                f"{runs[0].path} and {run.path} differ in {min(differing)}, so they are not seeds "
                "of one agent. Give each side only runs that differ in their seeds."
            )
    return [read_run(RunFolder(x)) if x.is_dir() else read_file(x) for x in paths]


def _matching(name: str) -> list[Path]:
    if (path := user_path(name)).exists() or "*" not in name:
        if path.is_dir() and RunFolder(path).step:
            raise InputError(f"{path} is a checkpoint. Evaluate it, and give the file of that.")
        return [path]
    found = map(Path, sorted(glob.glob(str(path))))
    if not (kept := [x for x in found if x.is_dir() or x.suffix in (".jsonl", ".pkl", ".gz")]):
        raise InputError(f"No run or rollout file matches {name}.")
    return kept


def read_run(run: RunFolder) -> Seed:
    """Its latest validation."""
    steps = [record["step"] for record in read_metrics(run) if is_validation(record)]
    file = run.rollouts / ("latest.jsonl" if any(steps) else "before.jsonl")
    if not (steps and file.exists()):
        raise InputError(f"{run.path} has no validation episodes. Evaluate it, and give that file.")
    source, number = f"{run.path}, step {steps[-1]}", run.read_settings()["seed.train"]
    return read_file(file)._replace(path=run.path, source=source, number=number)


def read_file(path: Path) -> Seed:
    """Each group is one draw of a level. A start that is drawn again is another level."""
    episodes, left_out = list[tuple[str, Level, Played]](), 0
    levels, draws = dict[Any, Level](), collections.Counter[Any]()
    for at, (place, line) in enumerate(read_lines(path)):
        metadata = _metadata(place, line)
        start = str(metadata.get("start") or _first_message(place, line))
        tag = str(metadata.get("tag", "untagged"))
        if (group := (tag, start, str(metadata.get("group_id", at)))) not in levels:
            levels[group] = start, draws[tag, start]
            draws[tag, start] += 1
        if any(map(metadata.get, LEFT_OUT)):
            left_out += 1
            continue
        name = str(line.get("custom_id", f"traj_{at}"))
        played = Played(name, metadata["success"], metadata["total_reward"])
        episodes.append((tag, levels[group], played))
    tags = dict[str, dict[Level, list[Played]]]()
    judged = {tag for tag, _, played in episodes if played.success is not None}
    for tag, level, played in episodes:
        if tag in judged and played.success is None:  # as `eval` leaves it out of a success rate
            left_out += 1
        else:
            tags.setdefault(tag, {}).setdefault(level, []).append(played)
    if not tags:
        raise InputError(f"{path} holds no episode that counts.")
    return Seed(path, str(path), None, tags, left_out)


def _metadata(place: str, line: Line) -> Line:
    metadata = line.get("metadata")
    if not isinstance(metadata, dict) or metadata.get("success", "") not in (True, False, None):
        raise InputError(f"{place}: metadata.success must be true or false, or null.")
    reward = metadata.get("total_reward")
    if not isinstance(reward, int | float) or not abs(reward) < 1e100:
        raise InputError(f"{place}: total_reward is {reward!r:.40}, but must be a number.")
    return metadata


def _first_message(place: str, line: Line) -> str:
    """Upstream's files name no level."""
    try:
        return next(x["content"] for x in line["messages"] if x["role"] == "user")
    except (LookupError, TypeError, StopIteration) as error:
        raise InputError(f"{place} has no metadata.start and no user's message.") from error


def write_cases(output: Path, cases: Mapping[str, Sequence[Path]]) -> None:
    """Where each STUDY/CASE of a sweep has its runs, which equal cases share."""
    within = {k: [x.relative_to(output).as_posix() for x in runs] for k, runs in cases.items()}
    content = {"format_version": _CASES_VERSION, "cases": within}
    write_text(output / _CASES, json.dumps(content, indent=2) + "\n")


def runs_of_case(output: Path, name: str) -> list[Path]:
    """`name` is STUDY/CASE, or a CASE that only one finished study has."""
    if not (file := output / _CASES).exists():
        raise InputError(f"{file} is missing. Run the sweep with this --output, or run it again.")
    check_format(file, (content := read_json(file)).get("format_version"), _CASES_VERSION)
    try:
        cases = {k: [output / x for x in runs] for k, runs in content["cases"].items()}
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} does not list cases. Run the sweep again.") from error
    if len(found := [x for x in cases if name in (x, x.partition("/")[2])]) != 1:
        raise unknown("case", name, found or cases)
    return cases[found[0]]
