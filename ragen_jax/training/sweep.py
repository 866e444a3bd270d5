"""Runs a sweep's cases, each in a process of its own, and gathers their results."""

import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ragen_jax.build import level_text
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.former import SCHEDULE
from ragen_jax.config.loading import apply, flatten
from ragen_jax.config.questions import may_name_code
from ragen_jax.config.stored import from_stored, is_given_anew
from ragen_jax.config.sweeps import Case
from ragen_jax.envs.host.secrets import shareable
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import Episode
from ragen_jax.evaluation.metrics import mean_of
from ragen_jax.files import write_text
from ragen_jax.reading import read_json_lines
from ragen_jax.report.page import write_report
from ragen_jax.report.sides import write_cases
from ragen_jax.report.tables import difference_table, run_figures, seed_table
from ragen_jax.runs.folder import RunFolder, check_format
from ragen_jax.runs.logs import read_metrics
from ragen_jax.training.shares import device_shares
from ragen_jax.training.sources import TRANSCRIPTS, digest, find_digests

_ROOT = str(Path(__file__).parents[2])
# Started with -P. The current folder comes last, for MODULE:CLASS, and hides no library.
_PROGRAM = (
    f"import sys; sys.path.insert(0, {_ROOT!r}); import ragen_jax; sys.path.pop(0); "
    "sys.path.append(''); import ragen_jax.__main__"
)
_OF_WARM_START = (
    "builtin.",
    "warm_start.",
    "rollout.",
    "train.tags",
    "train.shares",
    "train.levels",
    "strata.enabled",
    "strata.max_",
    "envs.",
    "model.dtype",
)
_WHOLE = {"lora.rank": 0}  # under LoRA a run keeps its starting weights rounded to bfloat16
_FORMAT_VERSION = 1
_FINISHED = "sweep.json"  # in a finished run's folder: the settings that it was run for
_WORKER = threading.local()  # `variables`: the environment of the runs that this thread starts


class Job(NamedTuple):
    folder: Path
    case: Case
    changes: dict[str, Any]
    start: "Job | None" = None  # the warm start that it begins from


class Row(NamedTuple):
    case: Case
    jobs: list[Job]  # one a seed


def run_sweep(
    seeds: Sequence[int], cases: Sequence[Case], studies: Sequence[str], output: Path, jobs: int
) -> None:
    """Trains the `studies`. The tables are of them, and of any other that is finished."""
    rows = _plan(seeds, cases, output)
    finished = {job.folder for row in rows for job in row.jobs if _is_finished(job)}
    chosen = [row.jobs for row in rows if row.case.study in studies]
    runs = [job for seed in zip(*chosen, strict=True) for job in seed if job.folder not in finished]
    starts = [x.start for x in runs if x.start and not (x.start.folder / _FINISHED).exists()]
    shares = device_shares(jobs, os.environ)
    with ThreadPoolExecutor(jobs, initializer=_take_share, initargs=(shares,)) as pool:
        for stage in (starts, runs):
            finished.update(pool.map(_train, {job.folder: job for job in stage}.values()))
        tables, places = [], dict[str, list[Path]]()
        for study in dict.fromkeys(case.study for case in cases):
            own = [row for row in rows if row.case.study == study]
            folders = [job.folder for row in own for job in row.jobs]
            if finished.issuperset(folders):
                write_report(folders, output / f"{study}.html")
                figures = {
                    case.name: list(pool.map(functools.partial(_measure, case), seeded))
                    for case, seeded in own
                }
                by_case = {case.name: [job.folder for job in seeded] for case, seeded in own}
                tables += [f"## {study}\n", *seed_table(figures), *difference_table(by_case), ""]
                places |= {f"{study}/{name}": x for name, x in by_case.items()}
    write_cases(output, places)
    write_text(output / "results.md", "\n".join(["Mean ± std over the seeds.\n", *tables]))


def _take_share(shares: list[dict[str, str]]) -> None:
    _WORKER.variables = shares.pop()


def _plan(seeds: Sequence[int], cases: Sequence[Case], output: Path) -> list[Row]:
    """Cases with equal settings share their runs, and the built-in model its warm starts."""
    starts: dict[str, Job] = {}
    runs: dict[str, list[Job]] = {}
    rows = []
    for case in cases:
        start, shared = None, {}
        # Without RL the warm start is the run, so each seed has its own.
        # Nor is one shared that trains the run's own adapters.
        settings = case.settings
        has_adapters = settings["lora.rank"] and settings[TRANSCRIPTS]
        if settings["model.path"] == BUILTIN and settings["train.steps"] and not has_adapters:
            name = digest({k: x for k, x in _content(case).items() if k.startswith(_OF_WARM_START)})
            new = Job(output / "starts" / name, case, case.changes | _WHOLE | {"train.steps": 0})
            start = starts.setdefault(name, new)
            shared = {
                "model.path": str(start.folder),
                "warm_start.actions": "auto",
                TRANSCRIPTS: "",
            }
        own = [
            Job(
                output / "runs" / case.study / f"{case.name}-{seed}",
                case,
                {"seed.val": 1000 + seed} | case.changes | shared | {"seed.train": seed},
                start,
            )
            for seed in seeds
        ]
        alike = digest([case.settings, "seed.val" in case.changes])
        rows.append(Row(case, runs.setdefault(alike, list(map(_with_own_start, own)))))
    return rows


def _with_own_start(job: Job) -> Job:
    """A run that has begun keeps its warm start, whatever that would be named today."""
    if not job.start or not (begun := RunFolder(job.folder)).config.exists():
        return job
    path = begun.read_settings()["model.path"]
    if Path(path).parent.name != job.start.folder.parent.name:
        return job
    return job._replace(
        changes=job.changes | {"model.path": path}, start=job.start._replace(folder=Path(path))
    )


def _content(case: Case, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The case's settings, with a digest in place of each file's name, and no credential."""
    settings = case.settings
    if changes:
        settings = flatten(apply(from_stored(settings), changes))
    levels = {name: settings[name] for name in ("train.levels", "eval.levels") if settings[name]}
    levels = {name: digest(level_text(path)) for name, path in levels.items()}
    return shareable(settings) | find_digests(settings) | levels


def _is_finished(job: Job) -> bool:
    """A finished run may be given more steps. Any other change would make its figures stale."""
    if not (file := job.folder / _FINISHED).exists():
        if (begun := RunFolder(job.folder)).config.exists():  # a resume alone would allow these
            was = begun.read_settings()
            _refuse(job, {k: was[k] for k in SCHEDULE if was[k] != job.case.settings[k]})
        return False
    stored = next(read_json_lines(file), ("", {}))[1]
    check_format(file, stored.get("format_version"), _FORMAT_VERSION)
    now = json.loads(json.dumps(shareable(job.case.settings)))
    was, content = shareable(stored["settings"]), _content(job.case)
    # A later version may add or drop a setting. A `custom` one comes and goes only by the user.
    unset = dict.fromkeys(name for name in was | now if name.startswith("custom."))
    was, now = unset | was, unset | now
    changed = {name: x for name, x in was.items() if x != now.get(name, x) and name != "recipe"}
    for name, before in stored.get("files", {}).items():
        if name not in changed and content.get(name) != before:
            raise InputError(
                f"{job.folder} was run before the file of {name}, {now[name]}, was changed. "
                "Choose another --output, or remove that run."
            )
    _refuse(job, {k: x for k, x in changed.items() if k != "train.steps" or now[k] < x})
    return not changed


def _refuse(job: Job, changed: Mapping[str, Any]) -> None:
    now = shareable(job.case.settings)
    for name, before in changed.items():
        raise InputError(
            f"{job.folder} was run with {name}={before!r}, and the sweep now has "
            f"{now.get(name)!r}. Choose another --output, or remove that run."
        )


def _train(job: Job) -> Path:
    before, settings = _content(job.case), shareable(job.case.settings)
    _command(job.folder, "train", f"--config={job.case.config}", changes=job.changes)
    files = {k: x for k, x in _content(job.case).items() if settings[k] != x == before[k]}
    finished = {"format_version": _FORMAT_VERSION, "settings": settings, "files": files}
    write_text(job.folder / _FINISHED, json.dumps(finished) + "\n")
    print(f"Done: {job.folder}", flush=True)
    return job.folder


def _command(folder: Path, *words: str, changes: Mapping[str, Any]) -> None:
    def as_text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    flags = [f"--config.{name}={as_text(value)}" for name, value in changes.items()]
    flags.append("system.CUDA_VISIBLE_DEVICES=null")  # the sweep deals the cards, and no YAML file
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (log := folder.with_name(f"{folder.name}.log")).open("a", encoding="utf-8") as file:
        command = [sys.executable, "-P", "-c", _PROGRAM, *words, f"--workdir={folder}", *flags]
        status = subprocess.run(command, stdout=file, stderr=file, env=_WORKER.variables).returncode
    if status:
        last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"{folder} ended with status {status}. {log} says: {last[-500:]}")


def _measure(case: Case, job: Job) -> dict[str, float]:
    folder = job.folder
    found = run_figures(records := read_metrics(RunFolder(folder)))
    for name, changes in case.evaluations.items():
        stem = digest([_content(case, changes), records[-1]["step"]])
        if not (file := folder / "evaluations" / f"{stem}.jsonl").exists():
            place = {"output.dir": file.parent, "output.filename": stem, "output.format": "jsonl"}
            place |= {"output.append_timestamp": False}
            # A run keeps neither credentials nor leave to run code, and the sweep gave both.
            anew = {
                k: x for k, x in case.settings.items() if is_given_anew(k, x) or may_name_code(k)
            }
            _command(folder, "eval", changes=anew | changes | place)
        played = [Episode([], line["metadata"], 0) for _, line in read_json_lines(file)]
        if not (counted := [episode for episode in played if episode.counted]):
            continue
        if judged := [episode for episode in counted if episode.judged]:
            found[f"{name} %"] = 100 * mean_of(judged, "success")
        else:
            found[f"{name} reward"] = mean_of(counted, "total_reward")
    return found
