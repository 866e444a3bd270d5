"""The host's part of training: call the compiled step, then log, evaluate and save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from ragen_jax.config.loading import flatten
from ragen_jax.config.validation import validate
from ragen_jax.evaluation.metrics import summarize
from ragen_jax.runs.checkpoints import Checkpoints, latest_step
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import MetricsLog, read_metrics
from ragen_jax.sharding import replicated
from ragen_jax.training import console, start
from ragen_jax.training.experiment import Experiment, build_experiment
from ragen_jax.training.state import TrainState
from ragen_jax.training.step import make_step


def train(config: ConfigDict, folder: RunFolder) -> int:
    """Trains up to `train.steps`, resuming what `folder` holds. Returns the step reached."""
    validate(config)
    folder.check_writable()
    if folder.config.exists():
        start.check_resumable(config, folder)
    resumed = latest_step(folder.checkpoints)
    if resumed is not None and resumed >= config.train.steps:
        print(f"{folder.path} is already at step {resumed}. Raise train.steps to go on.")
        console.closing(folder, read_metrics(folder))
        return resumed

    experiment = build_experiment(config, None if resumed is None else folder.read_model())
    console.opening(experiment)
    if resumed is None:
        state, frozen = start.new_state(experiment, start.initial_actor(experiment))
    else:
        with Checkpoints(folder.checkpoints, experiment.mesh, read_only=True) as checkpoints:
            state, frozen = start.restore_state(experiment, checkpoints, resumed)
        print(f"Resuming from step {resumed}.")

    # All input has been read and found good. Only from here on is anything written.
    folder.write_settings(flatten(config))
    with (
        MetricsLog(folder, first_step=0 if resumed is None else resumed + 1) as log,
        Checkpoints(folder.checkpoints, experiment.mesh) as checkpoints,
    ):
        if resumed is None:
            folder.write_model(experiment.rollout.decoder.architecture, experiment.tokenizer)
            log.write(0, _evaluate(experiment, state, show_episode=True))
            checkpoints.save_frozen(frozen)
            checkpoints.save(0, start.checkpoint_items(state))
        reached = _run_steps(experiment, state, frozen, log, checkpoints)
    if reached < config.train.steps:
        print(f"Stopped and saved at step {reached}. The same command resumes the run.")
    else:
        console.closing(folder, read_metrics(folder))
    return reached


def _run_steps(
    experiment: Experiment,
    state: TrainState,
    frozen: start.Frozen,
    log: MetricsLog,
    checkpoints: Checkpoints,
) -> int:
    config, mesh, step = experiment.config, experiment.mesh, int(state.step)
    last = config.train.steps
    if step == last:
        return step
    inputs = (
        frozen,
        *jax.device_put((experiment.codec, jax.random.key(config.seed.train)), replicated(mesh)),
    )
    # Compiled ahead of time, so a second compilation would be an error and not a silent cost.
    train_step = make_step(experiment.rollout, experiment.learner, mesh, state)
    train_step = train_step.lower(state, *inputs).compile()
    console.memory(train_step)

    def due(period: int) -> bool:
        return step == last or (period > 0 and step % period == 0)

    with _stop_requests() as stop, tqdm(None, "train", last, initial=step, mininterval=1) as bar:
        stopping = False
        while step < last and not stopping:
            began = time.perf_counter()
            state, measured = train_step(state, *inputs)
            metrics = {f"train/{name}": float(x) for name, x in jax.device_get(measured).items()}
            metrics["time/step"] = time.perf_counter() - began
            step += 1
            if due(config.train.eval_every):
                metrics |= _evaluate(experiment, state)
            log.write(step, metrics)
            stopping = stop.is_set()
            if stopping or due(config.train.save_every):
                checkpoints.save(step, start.checkpoint_items(state))
            console.progress(bar, step, metrics)
    return step


def _evaluate(
    experiment: Experiment, state: TrainState, show_episode: bool = False
) -> dict[str, float]:
    metrics = {}
    for evaluator in experiment.evaluators:
        played = evaluator.play(state.trainable["actor"])
        if show_episode and evaluator is experiment.evaluators[0]:
            console.sample_episode(evaluator, experiment.tokenizer, played)
        summary = summarize(played, evaluator.rollout.arena.group_size)
        metrics |= {f"val/{evaluator.tag}/{name}": value for name, value in summary.items()}
    return metrics


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into a flag: in mid-step there is no state to save."""
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.getsignal(number) for number in signals}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        requested.set()
        restore()

    for number in signals:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()
