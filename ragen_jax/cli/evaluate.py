"""Evaluate a run, a model, an API or a baseline, and save its episodes."""

import argparse
import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ragen_jax.cli import runtime, settings
from ragen_jax.errors import InputError
from ragen_jax.names import EVAL_METHODS, SCRIPTS, SPLITS

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from ragen_jax.evaluation.models import Model


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares this command's flags."""
    parser.add_argument(
        "--workdir", metavar="DIR", help="a run or one checkpoint of it; else model.path"
    )
    parser.add_argument("--step", metavar="STEP", help="latest (the default), best or a number")
    settings.add_flags(parser, required=False)
    settings.add_levels_flag(parser)
    parser.add_argument("--collapse", action="store_true", help="add the collapse diagnostics")
    parser.add_argument(
        "--split", choices=SPLITS, default="val", help="train plays the training levels"
    )
    parser.add_argument("--method", choices=EVAL_METHODS, help="how the agent is prompted")
    other = parser.add_argument_group("another agent", "It plays in place of the model.")
    one = other.add_mutually_exclusive_group()
    one.add_argument("--agent", choices=SCRIPTS, help="one of the baselines")
    one.add_argument("--api", metavar="URL", help="an OpenAI-compatible endpoint, ending in /v1")
    other.add_argument("--api_model", metavar="NAME", help="the model's name there")
    runtime.add_flags(parser)


def run(flags: argparse.Namespace) -> int:
    """Runs the command, and gives its exit status."""
    from ragen_jax.config.stored import make_playable
    from ragen_jax.config.validation import refuse_idle_settings, validate_evaluation

    given = {"api.url": flags.api, "api.model": flags.api_model, "eval.method": flags.method}
    flags.overrides |= {name: x for name, x in given.items() if x is not None}
    named = flags.config is not None or flags.config_name is not None
    # Before JAX is imported, so that a typo is answered at once.
    chosen = settings.read(flags) if named else None

    from ragen_jax.evaluation import session
    from ragen_jax.evaluation.models import open_checkpoint
    from ragen_jax.evaluation.outputs import output_files
    from ragen_jax.runs.folder import RunFolder
    from ragen_jax.training.start import model_of

    folder = None if flags.workdir is None else RunFolder(flags.workdir)
    chosen = chosen or settings.read(flags, folder and session.stored_config(folder))
    config = chosen.config
    with runtime.started(flags), chosen.naming_origins():
        if folder and not named:
            make_playable(config, folder.path, chosen.typed, flags.split)
        if folder:
            refuse_idle_settings(sorted(chosen.typed))
        if flags.agent or config.api.url:
            _evaluate_other(config, flags)
            return 0
        validate_evaluation(config, flags.collapse)
        files = output_files(config)
        if folder:
            if origin := chosen.origins.get("model.path"):
                warnings.warn(f"{origin} gives way to --workdir.", stacklevel=1)
            model = open_checkpoint(folder, flags.step or "latest")
        else:
            model = model_of(config, flags.step)
        _evaluate_model(config, model, files, flags)
    return 0


def _evaluate_model(
    config: "ConfigDict", model: "Model", files: Sequence[Path], flags: argparse.Namespace
) -> None:
    from ragen_jax.evaluation import session, summary

    results, params = session.play_model(config, model, flags.split)
    session.report_results(config, model.name, results, files)
    for result in results if flags.collapse else ():
        found = session.collapse_metrics(config, result, params)
        print("", *summary.collapse_lines(found), sep="\n")


def _evaluate_other(config: "ConfigDict", flags: argparse.Namespace) -> None:
    from ragen_jax.config.validation import validate_outside_agent
    from ragen_jax.evaluation import session
    from ragen_jax.evaluation.agents import ScriptAgent
    from ragen_jax.evaluation.outputs import output_files

    if flags.step:
        raise InputError("--step chooses a checkpoint, and another agent plays in its place.")
    validate_outside_agent(config, flags.collapse)
    files, script = output_files(config), flags.agent and ScriptAgent(flags.agent)
    opened = contextlib.nullcontext(script) if script else session.api_agent(config, flags.split)
    with opened as agent:
        results = session.play_agent(config, agent, flags.split)
        session.report_results(config, agent.name, results, files)
