"""A data set's distinct tasks on disk, with the hashes that they are found and split by."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from ragen_jax.envs.host.data_files import Say
from ragen_jax.envs.host.protocol import VALIDATION_ONE_IN, is_for_validation
from ragen_jax.envs.host.store import Records, writing_records
from ragen_jax.errors import InputError

# The table's rows. It has a column for each task, in an order that the file's does not change.
_NUMBER, _NAME, _QUESTION, _FAMILY, _HELD, _WORDS, _FAMILY_WORDS, _LABEL, _DISPUTED = range(9)


class Posed(Protocol):
    """It may also have a `label`, and the `original` question that it is a rewrite of.

    A `context` tells apart tasks that ask the same question.
    """

    @property
    def name(self) -> str:
        """The data set's id for it, if there is one."""

    @property
    def question(self) -> str: ...


Task = TypeVar("Task", bound=Posed)


def write_tasks(folder: Path, tasks: Iterable[Posed], say: Say) -> None:
    """Of equal tasks the last is kept. Those that differ only in their labels are all disputed."""
    columns, digests = bytearray(), bytearray()
    with writing_records(folder / "tasks") as add:
        for task in tasks:
            digests += hashlib.sha256(ascii((task.name, _whole(task))).encode()).digest()[:16]
            columns += _column(add(task), task).tobytes()
    if not digests:
        raise InputError("no row has a task.")
    keys = np.frombuffer(digests, "S16")
    order = keys.argsort(kind="stable")
    table = np.frombuffer(columns, np.uint64).reshape(len(keys), -1)[order].T
    last = np.append(keys[order][1:] != keys[order][:-1], True)
    alike = np.cumsum(last) - last
    table[_DISPUTED] = disputed = np.isin(alike, alike[table[_LABEL] != table[_LABEL, last][alike]])
    np.save(folder / "table.npy", np.ascontiguousarray(table[:, last | disputed]))
    if disputed.any():
        example: Posed = Records(folder / "tasks")[table[_NUMBER, disputed][0]]
        complaint = (
            f"{disputed.sum():,} rows are left out, since they give different labels to the same "
            f"question, such as {example.question!r:.80}"
        )
        if disputed.all():
            raise InputError(f"no task is left. {complaint}")
        say(complaint)
    if repeats := np.sum(~last & ~disputed):
        say(f"{repeats:,} row(s) repeat another, and are left out.")


class Tasks(Sequence[Task]):
    """Some of a table's tasks. Each is read from the disk when it is asked for."""

    def __init__(self, records: Records[Task], table: np.ndarray, chosen: np.ndarray) -> None:
        self._records, self._table, self._chosen = records, table, chosen

    @classmethod
    def open(cls, folder: Path) -> "Tasks[Any]":
        table = np.load(folder / "table.npy", mmap_mode="r")
        return cls(Records(folder / "tasks"), table, np.flatnonzero(table[_DISPUTED] == 0))

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        return self._records[self._table[_NUMBER, self._chosen[index]]]

    def find(self, level: str) -> list[Task]:
        """In the whole table, a task for each label of this id or else of this question."""
        for row in (_NAME, _QUESTION) if level else ():
            if len(found := np.flatnonzero(self._table[row] == np.uint64(_hash(level)))):
                firsts = np.unique(self._table[_LABEL, found], return_index=True)[1]
                return [self._records[number] for number in self._table[_NUMBER, found[firsts]]]
        return []

    def without(self, others: "Tasks[Task]") -> "Tasks[Task]":
        """Less those with the words of one of `others`, or of its original question."""
        rows = [_WORDS] if self._are_alike(_QUESTION) else [_WORDS, _FAMILY_WORDS]
        shared: Any = np.isin(self._table[rows][:, self._chosen], others._table[rows]).any(0)
        return self._where(~shared)

    def of_split(self, split: str) -> "Tasks[Task] | None":
        """Rewrites of one question stay together. None if there is only one task.

        Where all ask the same question, their contexts are split.
        """
        families, held, words = self._table[[_FAMILY, _HELD, _WORDS]][:, self._chosen]
        if self._are_alike(_QUESTION):
            families, held = words, words % VALIDATION_ONE_IN == 0
        if (first := families == families[0]).all():
            return None
        if held.all() or not held.any():  # as can happen to a few
            held = first
        return self._where((held != 0) == (split == "val"))

    def _are_alike(self, row: int) -> bool:
        return bool((self._table[row, self._chosen] == self._table[row, self._chosen[0]]).all())

    def _where(self, wanted: np.ndarray) -> "Tasks[Task]":
        return Tasks(self._records, self._table, self._chosen[wanted])


def label_of(task: Posed) -> str:
    """Empty for a kind of task that has none."""
    return getattr(task, "label", "")


def _whole(task: Posed) -> str:
    return task.question + getattr(task, "context", "")


def _column(number: int, task: Posed) -> np.ndarray:
    family = getattr(task, "original", "") or task.question
    whole = task.question.rstrip() + getattr(task, "context", "").lstrip()
    words = (" ".join(text.casefold().split()) for text in (whole, family))
    texts = map(_hash, (task.name, task.question.strip(), family))
    rest = map(_hash, (*words, label_of(task)))
    return np.array([number, *texts, is_for_validation(family), *rest, 0], np.uint64)


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest)
