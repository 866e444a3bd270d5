"""The host's part of training: call the compiled step, then log, evaluate and save."""

import contextlib
import math
import shlex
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
from ragen_jax.learner.samples import SAMPLE
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.runs.checkpoints import Checkpoints
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import MetricsLog, Record, by_tag
from ragen_jax.sharding import fetched
from ragen_jax.training import console
from ragen_jax.training.compiling import Step, make_host_step, make_step, place_inputs
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.samples import SampleWriter
from ragen_jax.training.states import checkpoint_items
from ragen_jax.training.stopping import Clock, stop_requests
from ragen_jax.training.throughput import mesh_peak
from ragen_jax.waits import waiting

_SAMPLED_INPUTS = 5


class RunEnd(NamedTuple):
    """Where a run stopped, and why."""

    step: int
    early_stop: str | None = None  # the reason
    unfinished: str | None = None  # INTERRUPTED or OUT_OF_TIME


def run_steps(
    experiment: Experiment,
    state: TrainState,
    frozen: Frozen,
    folder: RunFolder,
    log: MetricsLog,
    checkpoints: Checkpoints,
    clock: Clock,
    profile: bool,
) -> RunEnd:
    """Trains from the state's step up to `train.steps`, an early stop, a signal or a time limit."""
    config, mesh, step = experiment.config, experiment.mesh, int(state.step)
    last, limits = config.train.steps, config.early_stop.to_dict()
    early_stop = stop_reason(jax.device_get(state.monitor), limits)
    if step >= last or early_stop:
        return RunEnd(step, early_stop)
    inputs = frozen, *place_inputs(experiment.codec, config.seed.train, mesh)
    train_step = _prepare_step(experiment, state, inputs)
    peak = mesh_peak(mesh, experiment.rollout.engine.network)
    extensions = experiment.learner.algorithm.extensions(experiment.learner.filter.score)
    envs, samples = experiment.rollout.envs, SampleWriter(experiment, folder, step)
    metrics: Record = {}
    traced = min(step + 2, last)  # the first call also loads the program

    def due(period: int) -> bool:
        return period > 0 and step % period == 0

    def validate() -> Record:
        with clock.timing("validation"):
            return run_validation(experiment, state, frozen, folder, log)

    @contextlib.contextmanager
    def saving_on_faults() -> Iterator[None]:
        try:
            yield
        except InputError:  # most episodes failed, or a user's function did
            if int(state.step) == step:  # the step itself was made
                log.write(step, metrics)
            if int(state.step) not in checkpoints.steps:
                checkpoints.save(int(state.step), checkpoint_items(state))
            checkpoints.wait()
            samples.write()
            raise

    with (
        stop_requests() as request,
        console.Progress(step, last) as progress,
        saving_on_faults(),
    ):
        while True:
            step, metrics = step + 1, {}
            trace = folder.tensorboard if profile and step == traced else None
            with _tracing(trace), clock.timing("step"):
                began, waited = time.perf_counter(), envs.waited
                state, report = train_step(state, *inputs)
                samples.write()  # the last step's
                report = fetched(report)
                samples.hold(step, report.pop(SAMPLE, None))
                metrics = _read_report(experiment.diagnostics, step, report)
                metrics |= _rates(metrics, time.perf_counter() - began, peak)
                metrics |= _passes(envs, step)
                if envs.on_host:
                    metrics["time/env_share"] = (envs.waited - waited) / metrics["time/step"]
            if fault := non_finite_error(extensions, report):
                raise InputError(f"Step {step}: {fault} The run is saved.")
            if evaluated := due(config.train.eval_every):
                metrics |= validate()
                if rates := by_tag(metrics, "success").values():
                    state = state._replace(monitor=observe_validation(state.monitor, max(rates)))
            monitor = jax.device_get(state.monitor)
            early_stop = stop_reason(monitor, limits)
            finished = step == last or early_stop is not None
            if finished and not evaluated:
                metrics |= validate()
            log.write(step, metrics)
            unfinished = None if finished else clock.reason_to_stop(request)
            stopping = finished or unfinished is not None
            saving = stopping or due(config.train.save_every) or clock.save_is_due()
            if saving:
                samples.write()
            folder.upload(now=saving)  # first, so that a checkpoint is never ahead of the metrics
            if saving:
                with clock.saving():
                    checkpoints.save(step, checkpoint_items(state))
            progress.show(step, metrics, monitor)
            if stopping:
                checkpoints.wait()  # while a signal is still only a request
                return RunEnd(step, early_stop, unfinished)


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
