"""The library for programs and notebooks. docs/api.md describes it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax.compilation import keep_compiled_programs
from ragen_jax.config.choosing import with_settings
from ragen_jax.config.defaults import default_config
from ragen_jax.config.stored import copied, make_playable
from ragen_jax.config.validation import (
    refuse_idle_settings,
    validate_each,
    validate_evaluation,
    validate_outside_agent,
)
from ragen_jax.envs import registry
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.errors import InputError, unknown
from ragen_jax.evaluation import export as exporting
from ragen_jax.evaluation import session
from ragen_jax.evaluation.agents import ScriptAgent, function_agent
from ragen_jax.evaluation.episodes import as_json_lines
from ragen_jax.evaluation.eval_sets import Result
from ragen_jax.evaluation.evaluator import metrics_by_tag
from ragen_jax.evaluation.models import open_checkpoint, open_model, run_config
from ragen_jax.evaluation.policy import Policy as Policy
from ragen_jax.files import is_replaceable, user_path
from ragen_jax.models.decoder import Decoder
from ragen_jax.names import SCRIPTS
from ragen_jax.report import page
from ragen_jax.report.comparison import Comparison as Comparison
from ragen_jax.report.comparison import compare_sides
from ragen_jax.report.sides import read_side
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import read_metrics
from ragen_jax.training import run, start
from ragen_jax.training.stopping import INTERRUPTED

_Path = str | os.PathLike[str]
_Settings = Mapping[str, Any] | None


class Evaluation(NamedTuple):
    metrics: dict[str, Any]  # such as "CoordSokoban/success". All but a regime are numbers
    episodes: list[dict[str, Any]]  # as the lines of evaluation's JSONL


def register_environment(tag: str, environment: type) -> None:
    """Makes a tag of a class, for the configs that are made from now on."""
    registry.register(tag, environment)


def train(config: ConfigDict, workdir: _Path) -> list[dict[str, Any]]:
    """Trains or resumes, and gives each step's metrics. An interrupted run is saved first."""
    keep_compiled_programs()
    folder = RunFolder(os.fspath(workdir))
    if run.train(config, folder).unfinished == INTERRUPTED:
        raise KeyboardInterrupt
    return read_metrics(folder)


@closing_servers()
def evaluate(
    source: _Path | ConfigDict,
    settings: _Settings = None,
    *,
    step: int | str = "latest",
    collapse: bool = False,
    agent: Callable[..., Sequence[Any]] | str | None = None,
    split: str = "val",
) -> Evaluation:
    """Plays a run folder's checkpoint, a config's model, or another `agent` on their levels.

    That is "solver", "random", or a function from a list of chats to a list of replies.
    """
    keep_compiled_programs()
    if isinstance(source, ConfigDict):
        config, folder = with_settings(copied(source), settings, "eval").config, None
    else:
        folder = RunFolder(os.fspath(source))
        chosen = with_settings(session.stored_config(folder), settings, "eval")
        refuse_idle_settings(sorted(chosen.typed))
        make_playable(config := chosen.config, folder.path, chosen.typed, split)
    if agent is not None or config.api.url:
        validate_outside_agent(config, collapse)
        return _as_evaluation(_play_other(config, agent, split))
    validate_evaluation(config, collapse)
    if folder:
        model = open_checkpoint(folder, str(step))
    else:
        model = start.model_of(config, None if step == "latest" else str(step))
    results, params = session.play_model(config, model, split)
    evaluation = _as_evaluation(results)
    for result in results if collapse else ():
        evaluation.metrics.update(session.collapse_metrics(config, result, params))
    return evaluation


def _play_other(config: ConfigDict, agent: Any, split: str) -> list[Result]:
    if agent is None:
        with session.api_agent(config, split) as remote:
            return session.play_agent(config, remote, split)
    if not callable(agent) and agent not in SCRIPTS:
        raise unknown("agent", str(agent), SCRIPTS)
    own = function_agent(agent) if callable(agent) else ScriptAgent(agent)
    return session.play_agent(config, own, split)


def _as_evaluation(results: Sequence[Result]) -> Evaluation:
    episodes = [episode for result in results for episode in result.episodes]
    return Evaluation(metrics_by_tag(results), list(as_json_lines(episodes, range(len(episodes)))))


def compare(a: _Path | Sequence[_Path], b: _Path | Sequence[_Path]) -> list[Comparison]:
    """As `ragen-jax compare`, with one result a tag. A list has the seeds of one side."""
    return compare_sides(
        *(read_side([x] if isinstance(x, str | os.PathLike) else x) for x in (a, b))
    )


def load_policy(source: _Path, settings: _Settings = None, *, step: int | str = "latest") -> Policy:
    """From a run folder or one checkpoint of it, a hub id, a Hugging Face folder or an adapter."""
    keep_compiled_programs()
    is_run = (folder := RunFolder(os.fspath(source))).holds_run() or step != "latest"
    config = session.stored_config(folder) if is_run else default_config()
    validate_each((chosen := with_settings(config, settings, "eval")).config)
    if is_run:  # which holds the template that it was trained with
        model = open_checkpoint(folder, str(step))
        return Policy(
            config, model.under(config) if "model.chat_template" in chosen.typed else model
        )
    return Policy(config, open_model(os.fspath(source), config.model.revision).under(config))


def load_module(workdir: _Path) -> Decoder:
    """The Flax module that a run's checkpoints hold the parameters of. No weight is read."""
    lora = run_config(folder := RunFolder(os.fspath(workdir))).lora
    ranks = tuple((name, lora.rank) for name in lora.targets if lora.rank)
    scale = lora.alpha / lora.rank if lora.rank else 1.0
    return Decoder(folder.read_model()[0], lora_scale=scale, lora_ranks=ranks)


def export(
    workdir: _Path, output: _Path, *, step: int | str = "latest", adapter: bool = False
) -> None:
    """As `ragen-jax export`."""
    exporting.export(RunFolder(os.fspath(workdir)), str(step), Path(output), adapter, "float32")


def write_report(paths: _Path | Sequence[_Path], output: _Path) -> None:
    """As `ragen-jax report`."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not is_replaceable(file := user_path(os.fspath(output)), page.MARK):
        raise InputError(f"{file} exists, and is no report. Choose another output.")
    page.write_report([Path(path) for path in paths], file)
