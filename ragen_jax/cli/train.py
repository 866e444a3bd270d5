"""Train an agent, or resume the run in --workdir."""

import argparse
from collections.abc import Mapping


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="a config file or a preset's name, as in configs/sokoban.py or bandit:smollm2-135m",
    )
    parser.add_argument("--workdir", metavar="DIR", help="the run folder (default: runs/CONFIG)")


def run(flags: argparse.Namespace, overrides: Mapping[str, str]) -> int:
    from ragen_jax.config.loading import apply, load_config
    from ragen_jax.runs.folder import RunFolder
    from ragen_jax.training.loop import train

    config, name = load_config(flags.config)
    ending = train(apply(config, overrides), RunFolder(flags.workdir or f"runs/{name}"))
    return 130 if ending.interrupted else 0
