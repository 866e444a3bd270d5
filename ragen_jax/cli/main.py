"""The `ragen-jax` command. Commands import the library only when they run, so help is quick."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from ragen_jax.cli import (
    check_env,
    compare,
    config,
    convert,
    evaluate,
    export,
    play,
    report,
    score,
    sweep,
    train,
)
from ragen_jax.cli.settings import OVERRIDE
from ragen_jax.errors import InputError, visible
from ragen_jax.files import refuse_url

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "config": config,
    "sweep": sweep,
    "report": report,
    "compare": compare,
    "export": export,
    "score": score,
    "play": play,
    "check-env": check_env,
    "convert": convert,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command. Bad input is printed without a traceback, and gives status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {visible(str(message))}\n"
    try:
        flags = parse(sys.argv[1:] if arguments is None else arguments)
        return _COMMANDS[flags.command].run(flags)
    except InputError as error:
        print(f"Error: {visible(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, with our own `overrides` and the `upstream_overrides` among them."""
    parser = argparse.ArgumentParser(
        prog="ragen-jax", description="Multi-turn reinforcement learning for language-model agents."
    )
    parser.set_defaults(takes_settings=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_flags(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    rest, overrides = _split_overrides(arguments)
    flags, others = parser.parse_known_args(rest)
    if flags.takes_settings:
        strange = [argument for argument in others if argument.startswith("-")]
    else:
        strange = [*others, *(OVERRIDE + name for name in overrides)]
    if strange:
        commands.choices[flags.command].error(f"unrecognized arguments: {' '.join(strange)}")
    for value in vars(flags).values():
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path):
                refuse_url(path)
    flags.overrides, flags.upstream_overrides = overrides, others
    return flags


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--config.NAME=VALUE` and `--config.NAME VALUE`."""
    rest, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals:
            if not remaining or remaining[0].startswith("--"):
                raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
            value = remaining.pop(0)
        overrides[name] = value
    return rest, overrides
