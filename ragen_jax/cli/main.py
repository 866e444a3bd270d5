"""The `ragen-jax` command. Commands import the library only when they run, so help is quick."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from ragen_jax.cli import evaluate, runtime, train
from ragen_jax.errors import InputError

_COMMANDS = {"train": train, "eval": evaluate}
_OVERRIDE = "--config."


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ragen-jax", description="Multi-turn reinforcement learning for language-model agents."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"Change a setting with {_OVERRIDE}NAME=VALUE, as in {_OVERRIDE}eval.groups=64.",
            allow_abbrev=False,
        )
        module.add_flags(command)
        runtime.add_flags(command)
    try:
        rest, overrides = _split_overrides(sys.argv[1:] if arguments is None else arguments)
        flags = parser.parse_args(rest)
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        with runtime.started(flags):
            return _COMMANDS[flags.command].run(flags, overrides)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--config.NAME=VALUE` and `--config.NAME VALUE`."""
    rest, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            if not remaining or remaining[0].startswith("--"):
                raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
            value = remaining.pop(0)
        overrides[name] = value
    return rest, overrides
