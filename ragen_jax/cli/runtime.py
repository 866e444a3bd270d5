"""What must be settled before JAX starts: its hosts, and where compiled programs are kept."""

import argparse
import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from ragen_jax.errors import InputError


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    how = group.add_mutually_exclusive_group()
    how.add_argument(
        "--distributed", action="store_true", help="under Slurm, Open MPI or on a Cloud TPU"
    )
    how.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: process 0's address")
    group.add_argument("--processes", type=int, metavar="N", help="with --coordinator")
    group.add_argument("--process_id", type=int, metavar="I", help="with --coordinator; from 0")


@contextlib.contextmanager
def started(flags: argparse.Namespace) -> Iterator[None]:
    from ragen_jax import hosts

    keep_compiled_programs()
    if flags.coordinator is not None:
        hosts.join(flags.coordinator, flags.processes, flags.process_id)
    elif flags.processes is not None or flags.process_id is not None:
        raise InputError("--processes and --process_id need --coordinator=HOST:PORT.")
    elif flags.distributed:
        hosts.join_cluster()
    with contextlib.ExitStack() as stack:
        if (flags.distributed or flags.coordinator) and not hosts.is_leader():
            nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
        yield


def keep_compiled_programs() -> None:
    """Turns JAX's persistent cache on, unless its own settings already say what to do."""
    import jax

    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ragen-jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warnings.warn(
            f"Compiled programs cannot be kept in {folder} ({error.strerror}), so every start "
            "compiles. Set JAX_COMPILATION_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))
