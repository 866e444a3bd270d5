"""The host's part of training: call the compiled step, then log, evaluate and save."""

import contextlib
import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from ragen_jax import distributed
from ragen_jax.algos.calls import NON_FINITE, Report, non_finite_error
from ragen_jax.diagnostics.cross_scoring import SAMPLES
from ragen_jax.diagnostics.information import REGIMES
from ragen_jax.diagnostics.messages import stop_reason
from ragen_jax.diagnostics.monitor import observe_validation
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.evaluation.evaluator import evaluate, metrics_by_tag
from ragen_jax.evaluation.rollout_files import write_jsonl
from ragen_jax.evaluation.transcript import format_first_turns
from ragen_jax.learner.measures import DiagnosticsConfig
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.runs.checkpoints import Checkpoints
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import MetricsLog, Record, by_tag
from ragen_jax.training import console, start
from ragen_jax.training.compiling import Step, make_host_step, make_step, place_inputs
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.throughput import mesh_peak
from ragen_jax.waits import waiting

_SAMPLED_INPUTS = 5


class RunEnd(NamedTuple):
    """Where a run stopped, and why."""

    step: int
    early_stop: str | None = None  # the reason
    interrupted: bool = False


def run_steps(
    experiment: Experiment,
    state: TrainState,
    frozen: Frozen,
    folder: RunFolder,
    log: MetricsLog,
    checkpoints: Checkpoints,
    profile: bool,
) -> RunEnd:
    """Trains from the state's step up to `train.steps`, an early stop or a signal."""
    config, mesh, step = experiment.config, experiment.mesh, int(state.step)
    last, limits = config.train.steps, config.early_stop.to_dict()
    early_stop = stop_reason(jax.device_get(state.monitor), limits)
    if step >= last or early_stop:
        return RunEnd(step, early_stop)
    inputs = frozen, *place_inputs(experiment.codec, config.seed.train, mesh)
    train_step = _prepare_step(experiment, state, inputs)
    peak = mesh_peak(mesh, experiment.rollout.engine.network)
    extensions = experiment.learner.algorithm.extensions(experiment.learner.filter.score)
    envs = experiment.rollout.envs
    metrics: Record = {}
    traced = min(step + 2, last)  # the first call also loads the program

    def due(period: int) -> bool:
        return period > 0 and step % period == 0

    @contextlib.contextmanager
    def saving_on_faults() -> Iterator[None]:
        try:
            yield
        except InputError:  # most episodes failed, or a user's function did
            if int(state.step) == step:  # the step itself was made
                log.write(step, metrics)
            if int(state.step) not in checkpoints.steps:
                checkpoints.save(int(state.step), start.checkpoint_items(state))
            checkpoints.wait()
            raise

    with (
        stop_requests() as request,
        console.Progress(step, last) as progress,
        saving_on_faults(),
    ):
        while True:
            step += 1
            with _tracing(folder.tensorboard if profile and step == traced else None):
                began, waited = time.perf_counter(), envs.waited
                state, report = train_step(state, *inputs)
                metrics = _read_report(
                    experiment.diagnostics, step, report := jax.device_get(report)
                )
                metrics |= _rates(metrics, time.perf_counter() - began, peak)
                metrics |= _passes(envs, step)
                if envs.on_host:
                    metrics["time/env_share"] = (envs.waited - waited) / metrics["time/step"]
            if fault := non_finite_error(extensions, report):
                raise InputError(f"Step {step}: {fault} The run is saved.")
            if evaluated := due(config.train.eval_every):
                metrics |= run_validation(experiment, state, frozen, folder, log)
                if rates := by_tag(metrics, "success").values():
                    state = state._replace(monitor=observe_validation(state.monitor, max(rates)))
            monitor = jax.device_get(state.monitor)
            early_stop = stop_reason(monitor, limits)
            finished = step == last or early_stop is not None
            if finished and not evaluated:
                metrics |= run_validation(experiment, state, frozen, folder, log)
            log.write(step, metrics)
            stopping = finished or distributed.on_any(request.is_set())
            # First, so that a checkpoint is never ahead of the metrics.
            folder.upload(now=stopping or due(config.train.save_every))
            if stopping or due(config.train.save_every):
                checkpoints.save(step, start.checkpoint_items(state))
            progress.show(step, metrics, monitor)
            if stopping:
                checkpoints.wait()  # while a signal is still only a request
                return RunEnd(step, early_stop, interrupted=not finished)


def _prepare_step(experiment: Experiment, state: TrainState, inputs: tuple) -> Step:
    parts = experiment.step, experiment.mesh, state
    if experiment.rollout.envs.on_host:
        print("The first step also compiles its programs, so it takes longer than the rest.")
        return make_host_step(*parts)
    # Compiled ahead of time, so a second compilation would be an error and not a silent cost.
    with waiting("Compiling the step"):
        compiled = make_step(*parts).lower(state, *inputs).compile()
    console.memory(compiled, experiment.rollout.engine.network.platform)
    return compiled


def _read_report(diagnostics: DiagnosticsConfig, step: int, report: Report) -> Record:
    metrics = {
        f"{section}/{name}": REGIMES[int(value)]
        if section in SAMPLES and name == "regime"
        else float(value)
        for section, metrics in report.items()
        if section != NON_FINITE and diagnostics.is_due(section, step)
        for name, value in metrics.items()
    }
    if math.isnan(float(metrics["train/success"])):  # the environment gives no verdict
        del metrics["train/success"]
    return metrics


def _passes(envs: VectorEnv, step: int) -> Record:
    """Above 1, tasks have come again."""
    passes = [step * spec.groups / spec.count for spec in envs.specs if spec.count]
    return {"train/passes": max(passes)} if passes else {}


def _rates(metrics: Record, seconds: float, peak: float) -> Record:
    return {
        "time/step": seconds,
        "time/tokens_per_second": metrics["train/tokens"] / seconds,
        "time/sampled_tokens_per_second": metrics["train/sampled_tokens"] / seconds,
        "time/flop_utilization": metrics["train/flops"] / seconds / peak,
    }


@contextlib.contextmanager
def _tracing(folder: Path | None) -> Iterator[None]:
    with jax.profiler.trace(folder) if folder else contextlib.nullcontext():
        yield
    if folder:
        print(f"A step is traced. To see it: pip install xprof; xprof {shlex.quote(str(folder))}")


def run_validation(
    experiment: Experiment, state: TrainState, frozen: Frozen, folder: RunFolder, log: MetricsLog
) -> Record:
    """The episodes of the first and of the latest validation are kept, for the report."""
    first = state.step == 0
    with waiting("Validating before RL") if first else contextlib.nullcontext():
        results = evaluate(experiment.evaluators, actor_of(state, frozen))
    episodes = [episode for result in results for episode in result.episodes]
    if first:
        console.sample_episode(episodes[0])
    for result in results:
        sample = format_first_turns(result.episodes, _SAMPLED_INPUTS)
        log.write_text(int(state.step), f"val/{result.eval_set.tag}/reasonings", sample)
    if distributed.is_leader():
        write_jsonl(folder.rollouts / ("before.jsonl" if first else "latest.jsonl"), episodes)
    return {f"val/{name}": value for name, value in metrics_by_tag(results).items()}


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag: in mid-step there is no state to save.

    A second Ctrl-C stops at once. SIGTERM may come twice from a scheduler, and never does.
    """
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.getsignal(number) for number in signals}

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in signals:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
