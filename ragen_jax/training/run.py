"""A run from start to end: open or resume its folder, train, and report."""

import contextlib
import errno
import functools
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from ragen_jax import distributed
from ragen_jax.config.loading import flatten
from ragen_jax.config.validation import validate
from ragen_jax.engine.kernels import explaining_kernels
from ragen_jax.envs.host.environment import logging_failures
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.envs.host.secrets import shareable
from ragen_jax.errors import InputError, explaining_memory
from ragen_jax.learner.state import Frozen, TrainState
from ragen_jax.report.page import write_report
from ragen_jax.runs.checkpoints import Checkpoints, save_frozen, saved_steps, set_aside
from ragen_jax.runs.folder import MODEL_COMMIT, MODEL_STEP, RunFolder
from ragen_jax.runs.lock import locked, remove_unfinished_files
from ragen_jax.runs.logs import MetricsLog, Record, best_steps
from ragen_jax.runs.tracker import import_wandb
from ragen_jax.training import console, start
from ragen_jax.training.experiment import Experiment, build_experiment
from ragen_jax.training.loop import RunEnd, run_steps, run_validation
from ragen_jax.training.memory import MEMORY_ADVICE
from ragen_jax.training.resume import record_changes, resume
from ragen_jax.training.sources import (
    TRANSCRIPTS,
    Digests,
    find_digests,
    validation_set,
    with_tasks_held_out,
)
from ragen_jax.training.states import checkpoint_items, restore_newest
from ragen_jax.training.stopping import OUT_OF_TIME, Clock, stop_requests
from ragen_jax.waits import waiting

_OF_START = (MODEL_COMMIT, MODEL_STEP, TRANSCRIPTS)


@explaining_memory(MEMORY_ADVICE)
@closing_servers()
def train(
    config: ConfigDict, folder: RunFolder, *, profile: bool = False, began: float | None = None
) -> RunEnd:
    """Trains up to `train.steps`, resuming what `folder` holds. `profile` traces one step.

    `train.max_minutes` counts from `began`, by `time.monotonic`, or else from now.
    """
    validate(config)
    clock = Clock(config.train.save_minutes, config.train.max_minutes, began)
    folder.check_writable()
    if config.wandb.project:
        import_wandb()
    try:
        with locked(folder.path) if distributed.is_leader() else contextlib.nullcontext():
            try:
                return _train(config, folder, clock, profile)
            finally:
                folder.upload()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"{folder.path} cannot be written: the disk is full. Its checkpoints are whole, and "
            "the same command resumes from the last."
        ) from error


def _train(config: ConfigDict, folder: RunFolder, clock: Clock, profile: bool) -> RunEnd:
    records: list[Record] = []
    config = with_tasks_held_out(config)
    if folder.config.exists():
        config, records = resume(config, folder)
    saved, before = saved_steps(folder.checkpoints), find_digests(flatten(config))
    begun = saved or saved_steps(folder.warm_start_checkpoints)
    experiment = build_experiment(config, folder.read_model() if begun else None)
    # A few episodes have now been played. A file that they changed is an output, such as a log.
    sources = dict(sorted(before.items() & find_digests(flatten(config)).items()))
    with explaining_kernels(experiment.rollout.engine.network.kernel):
        ending = _run(experiment, folder, saved, records, sources, clock, profile)
    if ending.unfinished:
        why = ", in time for train.max_minutes" * (ending.unfinished == OUT_OF_TIME)
        where = f"at step {ending.step}" if saved_steps(folder.checkpoints) else "in the warm start"
        print(f"Stopped and saved {where}{why}. The same command resumes the run.")
    return ending


def _run(
    experiment: Experiment,
    folder: RunFolder,
    saved: list[int],
    records: list[Record],
    sources: Digests,
    clock: Clock,
    profile: bool,
) -> RunEnd:
    config, claim = experiment.config, functools.partial(_claim, experiment, folder, sources)
    if saved:
        with waiting("Restoring the checkpoint"), clock.saving():
            like = start.state_shapes(experiment)
            state, frozen = restore_newest(folder.checkpoints, experiment.mesh, *like)
        if (step := int(state.step)) == saved[-1] and step >= config.train.steps:
            print(f"{folder.place} is already at step {step}. Raise train.steps to go on.")
            if distributed.is_leader() and not folder.report.exists():
                write_report([folder.path], folder.report)
            console.closing(folder, records)
            return RunEnd(step)
        console.introduce(experiment)
        print(f"Resuming from step {step}.")
        claim(step)
    else:
        console.introduce(experiment)
        if isinstance(started := _start(experiment, folder, clock, claim), RunEnd):
            return started
        (state, frozen, metrics), step = started, -1
    settings, ending = shareable(flatten(config)), RunEnd(0)
    with (
        logging_failures(folder.failures),
        MetricsLog(folder, settings, records, step + 1, validation_set(settings, sources)) as log,
        Checkpoints(
            folder.checkpoints,
            functools.partial(best_steps, log.records),
            frozen,
            config.train.keep,
        ) as checkpoints,
    ):
        if not saved:
            with clock.timing("validation"):
                if config.train.eval_first or not config.train.steps:
                    metrics |= run_validation(experiment, state, frozen, folder, log)
            log.write(0, metrics)
            with waiting("Saving step 0"), stop_requests() as request, clock.saving():
                folder.upload()
                checkpoints.save(0, checkpoint_items(state))
                checkpoints.wait()  # so that metrics of later steps always have a checkpoint
            ending = RunEnd(
                0, unfinished=clock.reason_to_stop(request) if config.train.steps else None
            )
        if distributed.is_leader():
            epath.Path(folder.warm_start_checkpoints).rmtree(missing_ok=True)
        if not ending.unfinished:
            ending = run_steps(experiment, state, frozen, folder, log, checkpoints, clock, profile)
    if ending.early_stop:
        print(f"Stopped early and saved at step {ending.step}: {ending.early_stop}")
    if not ending.unfinished:
        if distributed.is_leader():
            write_report([folder.path], folder.report)
        console.closing(folder, log.records)
    return ending


def _start(
    experiment: Experiment, folder: RunFolder, clock: Clock, claim: Callable[[int], None]
) -> tuple[TrainState, Frozen, Record] | RunEnd:
    """Step 0 and the warm start's metrics, unless the run is stopped before that."""
    if experiment.config.warm_start.data:
        imitation = start.begin_imitation(experiment, folder)
        claim(0)
        if stopped := imitation.run_saving(folder, clock):
            return RunEnd(0, unfinished=stopped)
        actor, metrics = imitation.finish()
        state, frozen = start.new_state(experiment, actor)
    else:
        (state, frozen), metrics = start.new_state(experiment, start.initial_actor(experiment)), {}
        claim(0)
    save_frozen(folder.checkpoints, frozen)
    return state, frozen, metrics


def _claim(experiment: Experiment, folder: RunFolder, sources: Digests, step: int) -> None:
    """To go on from `step`. Nothing is written before this, when all input is found good."""
    distributed.wait_for_all("input read")
    if distributed.is_leader():
        _prepare_folder(experiment, folder, sources, step)
    folder.upload()
    distributed.wait_for_all("folder ready")


def _prepare_folder(experiment: Experiment, folder: RunFolder, sources: Digests, step: int) -> None:
    remove_unfinished_files(folder.path)
    if folder.config.exists():
        record_changes(experiment.config, folder, step)
    folder.write_settings(flatten(experiment.config))
    # A resumed run reads none of these again.
    kept = {k: x for k, x in folder.read_sources().items() if k in _OF_START}
    if model := experiment.model:
        kept |= {MODEL_COMMIT: model.commit, MODEL_STEP: model.step}
    folder.write_sources({name: x for name, x in (kept | sources).items() if x})
    start.keep_levels(experiment.config, folder)
    if not (saved := saved_steps(folder.checkpoints)):
        folder.write_model(experiment.rollout.engine.decoder.architecture, experiment.tokenizer)
    for damaged in (x for x in saved if x > step):
        print(f"The files of step {damaged} are kept in {set_aside(folder.checkpoints, damaged)}.")
