"""Several processes that run one program. With a single process all of this does nothing."""

import pickle
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ragen_jax.errors import InputError

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def join_cluster() -> None:
    """Finds the other processes through Slurm, Open MPI or Cloud TPU."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"--distributed found no Slurm, Open MPI or Cloud TPU job ({error}). Elsewhere, give "
            "--coordinator=HOST:PORT, --processes and --process_id instead."
        ) from error


def join(coordinator: str, processes: int | None, process_id: int | None) -> None:
    """Connects to process 0 at `coordinator`, without looking for a cluster."""
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator is {coordinator!r}, but must be HOST:PORT of process 0.")
    if processes is None or process_id is None or not 0 <= process_id < processes:
        raise InputError(
            f"--coordinator needs --processes=N and a --process_id from 0 to N - 1, and they are "
            f"{processes} and {process_id}."
        )
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # By default it listens on every interface.
        coordinator_bind_address=coordinator if host in _LOOPBACK else None,
    )


def is_leader() -> bool:
    """The one process that prints, and writes all but checkpoints."""
    return jax.process_index() == 0


def on_any(flag: bool) -> bool:
    """Whether any process has `flag`. All must call it."""
    return bool(np.any(multihost_utils.process_allgather(flag))) if _several() else flag


def least(number: int) -> int:
    """The smallest `number` of any process. All must call it."""
    return int(np.min(multihost_utils.process_allgather(number))) if _several() else number


def own_share(count: int) -> range:
    """This process's part of so many things. The parts are in the order of the processes."""
    index, processes = jax.process_index(), jax.process_count()
    return range(count * index // processes, count * (index + 1) // processes)


def joined(own: list[Any]) -> list[Any]:
    """Every process's list, one after the other. All must call it."""
    if not _several():
        return own
    data = pickle.dumps(own)
    with jax.set_mesh(None):
        longest = int(np.max(multihost_utils.process_allgather(len(data))))
        padded = data.ljust(1 << longest.bit_length(), b"\0")  # each size is compiled
        parts = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [x for part in parts for x in pickle.loads(part.tobytes())]


def wait_for_all(place: str) -> None:
    """Returns once every process has reached `place`."""
    if _several():
        multihost_utils.sync_global_devices(place)


def _several() -> bool:
    return jax.process_count() > 1
