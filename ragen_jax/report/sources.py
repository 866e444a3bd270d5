"""Finds the runs and the rollout files that some paths stand for."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ragen_jax.errors import InputError
from ragen_jax.files import refuse_url
from ragen_jax.reading import MB, read_json_lines
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import comparable, is_validation, read_metrics

_VALIDATIONS = {"latest.jsonl": "latest validation", "before.jsonl": "before RL"}
_SAMPLED_BYTES = 8 * MB  # of training episodes, over all runs of a page


class Sources(NamedTuple):
    runs: list[RunFolder]
    rollouts: dict[Path, str]  # with a name for each, which a run's training episodes share


def find_paths(paths: Sequence[Path]) -> list[Path]:
    """The run folders and the rollout files among or under these paths."""
    found: dict[Path, None] = {}
    for path in (path.expanduser() for path in paths):
        refuse_url(path)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not (within := list(_search(path)) if path.is_dir() else [path]):
            raise InputError(f"{path} holds no run, and no JSONL or PKL file of episodes.")
        found |= dict.fromkeys(map(Path.resolve, within))
    return list(found)


def find_sources(paths: Sequence[Path]) -> Sources:
    """The same, with the episodes of each run. Those of training come last."""
    found = find_paths(paths)
    runs = [path for path in found if path.is_dir()]
    samples = [path for path in found if path.match("rollouts/train/*.jsonl")]
    files = [path for path in found if path not in runs and path not in samples]
    rollouts = dict(zip(files, distinct_names(files), strict=True))
    for run, run_name in zip(runs, distinct_names(runs), strict=True):
        records, names = read_metrics(RunFolder(run)), dict(_VALIDATIONS)
        if records and is_validation(records[0]) and records[0] not in comparable(records):
            names["before.jsonl"] += ", on other levels"
        for file, name in names.items():
            if (path := RunFolder(run).rollouts / file).exists():
                rollouts[path] = f"{run_name}: {name}"
    for run in runs:
        samples += _spread(list(RunFolder(run).sample_files().values()), _SAMPLED_BYTES / len(runs))
    owners = list(dict.fromkeys([*runs, *(path.parents[2] for path in samples)]))
    names = dict(zip(map(str, owners), distinct_names(owners), strict=True))
    rollouts |= {path: f"{names[str(path.parents[2])]}: training" for path in samples}
    return Sources(list(map(RunFolder, runs)), rollouts)


def _spread(files: Sequence[Path], room: float) -> list[Path]:
    """Evenly from the last to the first, as many as fit, and at least one."""
    count = room * len(files) // max(sum(file.stat().st_size for file in files), 1)
    places = np.linspace(len(files) - 1, 0, int(min(len(files), max(count, 1))))
    return [files[at] for at in sorted({round(x) for x in places})]


def validations_of(runs: Sequence[RunFolder], files: Sequence[Path]) -> list[dict[str, Any]]:
    """For each run that has either, where its first and its latest validation are in `files`."""
    places, found = {path: index for index, path in enumerate(files)}, []
    for run, name in zip(runs, distinct_names([run.path for run in runs]), strict=True):
        own = {Path(file).stem: places.get(run.rollouts / file) for file in _VALIDATIONS}
        if set(own.values()) != {None}:
            found.append({"run": name, **own})
    return found


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """As few of their last parts as tell the paths apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return ["/".join(path.parts[-depth:]) for path in paths]


def _search(folder: Path) -> Iterator[Path]:
    if (run := RunFolder(folder)).metrics.is_file():
        yield run.path  # `folder` may be one of its checkpoints
        return
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and not path.is_symlink():
            yield from _search(path)
        elif path.suffix == ".pkl" and not path.with_suffix(".jsonl").exists():
            yield path
        elif path.suffix == ".jsonl":
            if "messages" in next(read_json_lines(path), ("", {}))[1]:
                yield path
            else:
                warnings.warn(f"{path} is left out: it holds no episodes.", stacklevel=2)
