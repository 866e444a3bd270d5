"""One evaluation of one agent: play, save the episodes, and print the results."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from ragen_jax import distributed
from ragen_jax.build import build_context
from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import flatten
from ragen_jax.diagnostics.information import REGIMES
from ragen_jax.engine.kernels import explaining_kernels
from ragen_jax.envs.host.secrets import shareable
from ragen_jax.errors import InputError, explaining_memory, visible
from ragen_jax.evaluation import summary
from ragen_jax.evaluation.agents import ChatAgent, OutsideAgent, evaluate_agent
from ragen_jax.evaluation.endpoint import Endpoint
from ragen_jax.evaluation.eval_sets import EvalSet, Result, Tick, build_eval_sets
from ragen_jax.evaluation.evaluator import (
    ModelResult,
    build_evaluators,
    evaluate,
    metrics_by_tag,
)
from ragen_jax.evaluation.journal import Journal
from ragen_jax.evaluation.models import Model, run_config
from ragen_jax.evaluation.outputs import unused, write_output
from ragen_jax.evaluation.reflexion import Reflexion, evaluate_reflexion
from ragen_jax.files import user_path
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Params
from ragen_jax.runs.folder import RunFolder
from ragen_jax.waits import waiting

# An evaluation through an API may be resumed with others of these.
_INCIDENTAL = ("output.", "eval.batch", "api.concurrency", "api.retries", "api.timeout", "api.key_")
_SHOWN_CAUSES = 3


def stored_config(folder: RunFolder) -> ConfigDict:
    """The run's own, less what was only for the machine that it trained on.

    A folder may come from anyone, so it never says where a key is to be sent.
    """
    config, defaults = run_config(folder), default_config()
    config.mesh, config.api = defaults.mesh, defaults.api
    for section in ("train", "eval"):
        if config[section].levels:
            config[section].levels = str(folder.levels(section))
    return config


@explaining_memory("Lower eval.batch or rollout.max_context, or use more devices.")
def play_model(config: ConfigDict, model: Model, split: str) -> tuple[list[Result], Params]:
    """Loads the model and plays every level. It also gives the weights."""
    mesh = make_mesh(**config.mesh)
    engine = model.engine(config, mesh)
    with waiting("Preparing the levels"):
        evaluators = build_evaluators(config, engine, model.tokenizer, mesh, split)
    print(f"Evaluating {model.name}", flush=True)
    with waiting("Loading the weights"):
        params = model.load(mesh, engine.decoder.dtype)
    with _progress(evaluators) as tick:
        return evaluate(evaluators, params, tick), params


def play_agent(config: ConfigDict, agent: OutsideAgent, split: str) -> list[Result]:
    """Plays every level with an agent that is no local model."""
    if jax.process_count() > 1:
        raise InputError(f"{agent.name} is no local model, so evaluate it in one process.")
    if config.eval.method == "reflexion" and not isinstance(agent, ChatAgent):
        raise InputError(f"eval.method is reflexion, but {agent.name} writes no reflections.")
    with waiting("Preparing the levels"):
        eval_sets = build_eval_sets(config, split)
    print(f"Evaluating {agent.name}", flush=True)
    play: Callable[..., Result] = evaluate_agent
    if reflexion := Reflexion.of(config):
        play = functools.partial(evaluate_reflexion, reflexion)
    firsts = itertools.accumulate((x.groups for x in eval_sets), initial=0)
    with _progress(eval_sets) as tick:
        return [
            play(x, agent, build_context(config, x.envs.config), first, tick)
            for x, first in zip(eval_sets, firsts, strict=False)
        ]


@contextlib.contextmanager
def api_agent(config: ConfigDict, split: str) -> Iterator[OutsideAgent]:
    """The model at `api.url`. Its replies stay on the disk until a block ends with none missing."""
    settings = {k: x for k, x in flatten(config).items() if not k.startswith(_INCIDENTAL)}
    journal = Journal(user_path(config.output.dir), [shareable(settings), split])
    if len(journal):
        print(f"Going on from the {len(journal):,} replies in {journal.path}.")
    with Endpoint(config, journal) as endpoint:
        yield ChatAgent(f"{config.api.model} at {config.api.url}", endpoint.answer)
    counts = "".join(f", {n:,} {name.replace('_', ' ')}" for name, n in endpoint.tokens.items())
    print(f"API: {endpoint.answered:,} replies{counts}")
    if not endpoint.failures:
        journal.remove()
        return
    print(f"{endpoint.failures.total():,} request(s) failed. The same command asks only for those.")
    for cause, count in endpoint.failures.most_common(_SHOWN_CAUSES):
        print(f"  {count} x {visible(cause)}")


@contextlib.contextmanager
def _progress(eval_sets: Sequence[EvalSet]) -> Iterator[Tick]:
    total = sum(x.episodes for x in eval_sets)
    with tqdm(None, "eval", total, unit="episode", disable=not distributed.is_leader()) as bar:
        yield bar.update


def collapse_metrics(config: ConfigDict, result: Result, params: Params) -> dict[str, Any]:
    """By names such as "CoordSokoban/collapse_first_turn_sample/mi_estimate"."""
    assert isinstance(result, ModelResult)
    evaluator, count = result.eval_set, config.diagnostics.collapse_samples
    with explaining_kernels(evaluator.rollout.engine.network.kernel):
        samples = evaluator.collapse(params, result.trajectories, count)
    return {
        f"{evaluator.tag}/{sample}/{name}": REGIMES[int(x)] if name == "regime" else float(x)
        for sample, measures in samples.items()
        for name, x in measures.items()
    }


def report_results(
    config: ConfigDict, name: str, results: Sequence[Result], files: Sequence[Path]
) -> None:
    """Prints the metrics and their baselines, and writes the episodes to `files`."""
    by_tag = metrics_by_tag(results)
    print(*summary.metric_lines(results, by_tag), sep="\n", flush=True)
    settings = shareable(flatten(config))
    meta_info = {
        "model": name,
        "metrics": by_tag,
        "config": {key: x for key, x in settings.items() if not key.startswith("output.")},
    }
    files = unused(files) if config.output.append_timestamp else files
    for file in files if distributed.is_leader() else ():
        write_output(file, results, config.output, meta_info)
    for result in results:
        print("", *summary.comparison_lines(result), sep="\n", flush=True)
    print(f"\nEpisodes: {', '.join(map(str, files))}")
