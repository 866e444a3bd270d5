"""Train an agent, or resume the run in --workdir."""

import argparse
import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ragen_jax.cli import runtime, settings
from ragen_jax.errors import InputError, unknown
from ragen_jax.files import check_writable, is_replaceable
from ragen_jax.names import CARDS
from ragen_jax.waits import waiting

if TYPE_CHECKING:
    from ragen_jax.config.upstream.translation import Translation

_MOST_DEVICES = 4096


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares this command's flags."""
    settings.add_flags(parser)
    settings.add_levels_flag(parser)
    parser.add_argument("--workdir", metavar="DIR", help="the run folder (default: runs/CONFIG)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--profile", action="store_true", help="save an XProf trace of one step")
    mode.add_argument(
        "--dry_run",
        action="store_true",
        help="show an episode, the sharding and the memory needed, without weights or training",
    )
    plan = parser.add_argument_group("with --dry_run")
    plan.add_argument(
        "--target",
        metavar="CARD",
        help="compile for a GPU that is not here: h100, a100, a100-40gb, l4 or t4",
    )
    plan.add_argument(
        "--devices", type=int, metavar="N", help="plan for N devices: of --target, or of the CPU"
    )
    plan.add_argument("--hlo", type=Path, metavar="FILE", help="write the compiled step as text")
    runtime.add_flags(parser)


def checked_settings(flags: argparse.Namespace) -> "Translation":
    """Before JAX is imported, so that a typo is answered at once."""
    from ragen_jax.config.validation import validate, validate_environments

    _check_plan_flags(flags)
    chosen = settings.read(flags)
    with chosen.naming_origins():
        validate(chosen.config)
        validate_environments(chosen.config)
    return chosen


def run(flags: argparse.Namespace) -> int:
    """Runs the command, and gives its exit status."""
    began, chosen = time.monotonic(), checked_settings(flags)

    # A process does not yet know whether it is the one that prints.
    alone = not (flags.distributed or flags.coordinator)
    with waiting("Importing JAX") if alone else contextlib.nullcontext():
        from ragen_jax.engine.targets import open_target
        from ragen_jax.runs.folder import RunFolder
        from ragen_jax.training.dry_run import dry_run
        from ragen_jax.training.run import train
        from ragen_jax.training.stopping import INTERRUPTED

    _choose_platform(flags)
    with runtime.started(flags), chosen.naming_origins():
        if flags.dry_run:
            target = None if flags.target is None else open_target(flags.target, flags.devices or 1)
            dry_run(chosen.config, target, flags.hlo)
            return 0
        folder = RunFolder(flags.workdir or chosen.workdir)
        ending = train(chosen.config, folder, profile=flags.profile, began=began)
        return 130 if ending.unfinished == INTERRUPTED else 0


def _check_plan_flags(flags: argparse.Namespace) -> None:
    given = [name for name in ("target", "devices", "hlo") if getattr(flags, name) is not None]
    if given and (not flags.dry_run or flags.distributed or flags.coordinator):
        raise InputError(
            f"--{given[0]} is for --dry_run on one host. Training uses the real devices."
        )
    if flags.devices is not None and not 1 <= flags.devices <= _MOST_DEVICES:
        raise InputError(
            f"--devices is {flags.devices}, but must be at least 1 and at most {_MOST_DEVICES:,}."
        )
    if flags.hlo:
        check_writable(flags.hlo, "--hlo")
        if not is_replaceable(flags.hlo, b"HloModule"):
            raise InputError(f"{flags.hlo} exists, and is no compiled step. Choose another --hlo.")
    if flags.target is not None and flags.target not in CARDS:
        raise unknown("--target", flags.target, CARDS)


def _choose_platform(flags: argparse.Namespace) -> None:
    """A plan for other devices leaves any accelerator here alone."""
    import jax

    if flags.target is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)  # only a real card can load one
    elif flags.devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", flags.devices)
