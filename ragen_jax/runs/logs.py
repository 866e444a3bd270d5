"""Metrics, written to metrics.jsonl and to TensorBoard."""

import contextlib
import json
import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from ragen_jax import distributed
from ragen_jax.errors import InputError, visible
from ragen_jax.files import write_text
from ragen_jax.names import SCORE
from ragen_jax.reading import GB, parse_json, read_text
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.tracker import start_wandb

Record = dict[str, Any]  # by name: numbers, and the few metrics that are words
VALIDATION_SET = "eval/set"  # a hash of a validation's levels, and of how they were played


def read_metrics(folder: RunFolder) -> list[Record]:
    """A record a step. A last line that a kill cut short is passed over."""
    if not folder.metrics.exists():
        return []
    lines = read_text(folder.metrics, 4 * GB, errors="replace").split("\n")
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = parse_json(line, folder.metrics, number)
        except InputError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif line.strip() and number < len(lines):  # a kill can leave the last line unfinished
            raise InputError(
                f"{folder.metrics}, line {number}, is not a JSON object with a step. "
                "Mend or delete that line."
            )
    return records


def by_tag(metrics: Record, figure: str) -> dict[str, float]:
    """One figure of a validation, for the tags that have it."""
    return {
        name.split("/")[1]: value
        for name, value in metrics.items()
        if name.startswith("val/") and name.split("/")[2:] == [figure] and value is not None
    }


def headline(metrics: Record) -> tuple[dict[str, float], dict[str, float]]:
    """Success by tag, and the reward of the tags whose environment gives no verdict."""
    rates = by_tag(metrics, "success")
    return rates, {tag: x for tag, x in by_tag(metrics, "reward").items() if tag not in rates}


def is_validation(record: Record) -> bool:
    """Whether this step was evaluated."""
    return any(name.startswith("val/") for name in record)


def comparable(records: Sequence[Record], like: Record | None = None) -> list[Record]:
    """The validations that played the same levels as `like`, which by default is the latest."""
    validations = list(filter(is_validation, records))
    played = (like or next(reversed(validations), {})).get(VALIDATION_SET)
    return [record for record in validations if record.get(VALIDATION_SET) == played]


def best_step(records: Sequence[Record], among: Collection[int]) -> int | None:
    """By validation success, as a mean over the tags; by reward if a tag gives no verdict.

    Only those on the latest levels are ranked. Ties go by a game's score, and then to the latest.
    """
    ranked = [record for record in comparable(records) if record["step"] in among]
    tags = {tag for record in ranked for tag in by_tag(record, "reward")}
    judged = {tag for record in ranked[-1:] for tag in by_tag(record, "success")}
    figure, tags = ("success", judged) if judged >= tags else ("reward", tags)
    missing = 0.0 if figure == "success" else -math.inf

    def rank(record: Record) -> tuple[float, float, int]:
        first = sum(by_tag(record, figure).get(tag, missing) for tag in tags)
        return first, sum(by_tag(record, SCORE).values()), record["step"]

    return max(ranked, key=rank)["step"] if ranked else None


def best_steps(records: Sequence[Record], among: Collection[int]) -> set[int | None]:
    """One for each set of levels that the run was validated on."""
    last_of_each = {x.get(VALIDATION_SET): x for x in records if is_validation(x)}.values()
    return {best_step(comparable(records, last), among) for last in last_of_each}


class MetricsLog(contextlib.AbstractContextManager["MetricsLog"]):
    """Steps from `first_step` on are run again after a resume, so their old records go.

    Its `records` are only those of step 0 and of validations, so that memory stays flat.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Mapping[str, Any],
        records: list[Record],
        first_step: int,
        validation_set: int,
    ) -> None:
        self._validation_set = validation_set
        records = [record for record in records if record["step"] < first_step]
        self.records = list(filter(_is_kept, records))
        self._writes = distributed.is_leader()
        if not self._writes:
            return
        self._wandb = start_wandb(folder, settings) if settings["wandb.project"] else None
        write_text(folder.metrics, "".join(map(_line, records)))
        self._file = folder.metrics.open("a", encoding="utf-8")
        # Not tensorboard's EventFileWriter, whose thread dies on a full disk and blocks the run.
        folder.tensorboard.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._events = RecordWriter((folder.tensorboard / name).open("wb"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def __exit__(self, *_: object) -> None:
        if self._writes:
            if self._wandb is not None:
                self._wandb.finish()
            self._file.close()
            self._events.close()

    def write(self, step: int, metrics: Record) -> None:
        if is_validation(metrics):
            metrics = metrics | {VALIDATION_SET: self._validation_set}
        if _is_kept(record := {"step": step, **metrics}):
            self.records.append(record)
        if not self._writes:
            return
        self._file.write(_line(record))
        self._file.flush()
        values = [
            _text(name, x) if isinstance(x, str) else Summary.Value(tag=name, simple_value=x)
            for name, x in metrics.items()
        ]
        self._add_event(step=step, summary=Summary(value=values))
        if self._wandb is not None:
            self._wandb.log(dict(record))

    def write_text(self, step: int, name: str, text: str) -> None:
        """To TensorBoard alone."""
        if self._writes:
            self._add_event(step=step, summary=Summary(value=[_text(name, text)]))

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _text(name: str, text: str) -> Summary.Value:
    """TensorBoard reads Markdown, so the text is indented as a block of code."""
    block = "\n".join(f"    {line}" for line in visible(text).split("\n"))
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=name, metadata=metadata, tensor=make_tensor_proto(block))


def _is_kept(record: Record) -> bool:
    return record["step"] == 0 or is_validation(record)


def _line(record: Record) -> str:
    # JSON has no NaN or infinity.
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite) + "\n"
