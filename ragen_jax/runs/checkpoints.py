"""Orbax checkpoints: one folder a step with an item for each part, and the frozen weights once."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh
from orbax.checkpoint.experimental.v1.options import SerializationStatusCallback, TransferPriority

from ragen_jax.errors import InputError, first_line, is_out_of_memory
from ragen_jax.runs.echoes import silence_echoes
from ragen_jax.runs.folder import FORMAT_VERSION, check_format
from ragen_jax.sharding import PyTree, placed_like

_COPIED_WHOLE = 16 * 10**9  # bytes: a larger state passes through host memory in parts
_PART_GB = 2  # of each item, in each process

FROZEN = "frozen"  # an item that all steps share, and each has the checksum of

Chooser = Callable[[Collection[int]], Collection[int | None]]  # the best of some steps


class Damaged(InputError):
    """A checkpoint cannot be read, or does not hold what was saved."""


def saved_steps(folder: Path) -> list[int]:
    """Reads only, unlike opening `Checkpoints` for writing."""
    entries = folder.iterdir() if folder.is_dir() else ()
    steps = [path for path in entries if path.name.isdecimal() and path.is_dir()]
    # Orbax gives a step its bare number once it is whole; in a bucket, it then adds a file.
    if isinstance(folder, epath.Path):
        steps = [path for path in steps if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in steps)


def set_aside(folder: Path, step: int) -> Path:
    """Frees the number of a damaged step, and keeps its files."""
    names = (
        folder.parent / f"damaged-checkpoint-{step}{f'-{n}' * (n > 1)}" for n in itertools.count(1)
    )
    (folder / str(step)).rename(name := next(name for name in names if not name.exists()))
    return name


def save_frozen(folder: Path, frozen: PyTree) -> None:
    """Call it before opening `Checkpoints`, which sweeps unfinished saves in the background."""
    if frozen:
        with _saving(folder), ocp.Checkpointer(_Transfers(in_parts=True).handler()) as checkpointer:
            checkpointer.save(folder / FROZEN, args=ocp.args.PyTreeSave(frozen), force=True)


class _Transfers(SerializationStatusCallback):
    """When orbax copies arrays to the host: all before `save` returns, or in parts as it writes."""

    def __init__(self, in_parts: bool) -> None:
        self.in_parts = in_parts

    def key_priority(self, keypath: object) -> TransferPriority:
        if self.in_parts:
            return TransferPriority.ASYNCHRONOUS_PRIORITIZED
        return TransferPriority.SYNCHRONOUS  # which is exempt from the limit

    def handler(self) -> ocp.PyTreeCheckpointHandler:
        types = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, ocp.type_handlers.ArrayHandler(callback=self)),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
        )
        return ocp.PyTreeCheckpointHandler(
            save_device_host_concurrent_gb=_PART_GB, type_handler_registry=types
        )


class _LatestAndBest:
    """An orbax preservation policy."""

    def __init__(self, latest: int, best: Chooser) -> None:
        self._first, self._best = -max(latest, 0), best

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[self._first :], *self._best(steps)}
        return [step in kept for step in steps]


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Small saves run in the background; leaving the `with` block waits for them."""

    def __init__(self, folder: Path, best: Chooser, frozen: PyTree, latest: int) -> None:
        """The `latest` steps are kept, or with -1 all, and the `best`. `frozen` has been saved."""
        self._folder, self._shared = folder, _sums({FROZEN: frozen})
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_LatestAndBest(latest, best), cleanup_tmp_directories=True
        )
        self._transfers = _Transfers(in_parts=False)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handlers.add(None, ocp.args.PyTreeSave, self._transfers.handler())
        handlers.add("format", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=handlers)

    def __exit__(self, *_: object) -> None:
        with _saving(self._folder):
            self._manager.close()

    def wait(self) -> None:
        with _saving(self._folder):
            self._manager.wait_until_finished()

    @property
    def steps(self) -> Sequence[int]:
        return self._manager.all_steps()

    def save(self, step: int, items: Mapping[str, PyTree]) -> None:
        parts = {name: ocp.args.PyTreeSave(item) for name, item in items.items()}
        sums = _sums(items) | self._shared
        header = ocp.args.JsonSave({"format_version": FORMAT_VERSION, "sums": sums})
        self._transfers.in_parts = sum(x.nbytes for x in jax.tree.leaves(items)) > _COPIED_WHOLE
        with _saving(self._folder):
            if not self._manager.save(
                step, args=ocp.args.Composite(format=header, **parts), force=True
            ):
                raise RuntimeError(f"orbax refused step {step}")
        if self._transfers.in_parts:  # the next step overwrites arrays that are yet to be read
            self.wait()


def restore(folder: Path, step: int, mesh: Mesh, like: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The items named in `like`, sharded for this mesh whichever one saved them."""
    source = folder / str(step)
    with _reading(source), ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
        header = reader.restore(source / "format")
        version = header["format_version"]
    check_format(source, version)
    if not isinstance(saved := header.get("sums"), dict):
        raise Damaged(f"The checkpoint {source} is damaged: it has lost its checksums.")
    places = {name: folder / FROZEN if name == FROZEN else source / name for name in like}
    items = {name: x and _restore_tree(places[name], mesh, x) for name, x in like.items()}
    for name, found in _sums(items).items():
        if found != saved.get(name) and (version, name) != (1, FROZEN) and items[name]:
            raise Damaged(f"The checkpoint {source} is damaged: {name} is not what was saved.")
    return items


def _restore_tree(source: Path, mesh: Mesh, like: PyTree) -> PyTree:
    # Orbax reads up to 96 GB ahead unless told otherwise, and must have room for any one array.
    largest = max((x.size * x.dtype.itemsize for x in jax.tree.leaves(like)), default=0)
    handler = ocp.StandardCheckpointHandler(
        restore_concurrent_gb=_PART_GB + math.ceil(largest / 10**9)
    )
    with _reading(source), ocp.Checkpointer(handler) as checkpointer:
        return checkpointer.restore(source, args=ocp.args.StandardRestore(placed_like(mesh, like)))


def _sums(items: Mapping[str, PyTree]) -> dict[str, int]:
    """Orbax has no checksum of an array's bytes. This one is the same on any mesh."""
    return {name: int(total) for name, total in jax.device_get(_sum_bits(dict(items))).items()}


@jax.jit
def _sum_bits(items: dict[str, PyTree]) -> dict[str, jax.Array]:
    def of_array(x: jax.Array) -> jax.Array:
        return x.view(f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32)

    return {
        name: sum(map(of_array, jax.tree.leaves(x)), jnp.uint32(0)) for name, x in items.items()
    }


@contextlib.contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tensorstore's failures have no type of their own
        if is_out_of_memory(error):
            raise
        raise Damaged(
            f"The checkpoint {source} is damaged or of another model: {first_line(error)}"
        ) from error


@contextlib.contextmanager
def _saving(folder: Path) -> Iterator[None]:
    silence_echoes()
    try:
        yield
    except Exception as error:
        cause = "the disk is full" if "No space left" in str(error) else first_line(error)
        raise InputError(
            f"A checkpoint cannot be saved in {folder}: {cause}. "
            "Earlier ones are whole, and the same command resumes from the last."
        ) from error
