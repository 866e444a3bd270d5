"""The state that a run starts from: new, or restored from its folder."""

import functools
import warnings

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ragen_jax.build import level_text
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.validation import validate
from ragen_jax.diagnostics.monitor import Monitor
from ragen_jax.evaluation.models import Model, open_checkpoint, open_model
from ragen_jax.files import write_text
from ragen_jax.learner.state import Frozen, TrainState
from ragen_jax.models import lora
from ragen_jax.models.decoder import Params
from ragen_jax.runs.checkpoints import FROZEN, Damaged, restore, saved_steps
from ragen_jax.runs.folder import RunFolder
from ragen_jax.sharding import PyTree, init_sharded
from ragen_jax.training.experiment import (
    Experiment,
    build_experiment,
    initial_shapes,
    initial_state,
)
from ragen_jax.training.warm_start import WarmStartConfig, warm_start
from ragen_jax.waits import waiting


def keep_levels(config: ConfigDict, folder: RunFolder) -> None:
    """So that the run folder is all that evaluation needs."""
    for section in ("train", "eval"):
        if config[section].levels:
            write_text(folder.levels(section), level_text(config[section].levels))


def initial_actor(experiment: Experiment) -> Params:
    """The weights that RL starts from. A pretrained model has a warm start only on request."""
    config, decoder, mesh = experiment.config, experiment.rollout.engine.decoder, experiment.mesh
    # Training steps fold their own numbers into the seed, and never reach this one.
    weights_key, levels_key = jax.random.split(
        jax.random.fold_in(jax.random.key(config.seed.train), 2**31)
    )
    builtin, plan = config.model.path == BUILTIN, warm_start_config(experiment)
    warmed = plan.steps and (builtin or config.warm_start.actions != "auto")
    if plan.steps and not warmed:
        print(
            "No warm start: with warm_start.actions=auto only the built-in model has one. For "
            f"{plan.steps} warm_start.steps, set it to naive or solver."
        )
    if builtin:
        params = init_sharded(mesh, decoder.initial_params, weights_key)
    else:
        dtype = lora.BASE_DTYPE if config.lora.rank and not warmed else jnp.float32
        with waiting("Loading the weights"):
            params = open_model(config.model.path, experiment.commit).merged(mesh, dtype)
    if warmed:
        if cut := experiment.cut_demonstrations:
            print(f"{cut:.1%} of the warm start's replies are cut at rollout.max_reply.")
        return warm_start(plan, params, experiment.codec, levels_key, mesh)
    return params


def model_of(config: ConfigDict, step: str | None) -> Model:
    """What `model.path` names. The built-in model is as a run of `config` would begin with it."""
    if step is not None:
        return open_checkpoint(RunFolder(config.model.path), step).under(config)
    if config.model.path != BUILTIN:
        return open_model(config.model.path, config.model.revision).under(config)
    validate(config)
    experiment = build_experiment(config)
    architecture = experiment.rollout.engine.decoder.architecture
    name = "the built-in model, after its warm start and before any RL"
    return Model(name, architecture, experiment.tokenizer, lambda *_: initial_actor(experiment))


def warm_start_config(experiment: Experiment) -> WarmStartConfig:
    """On the experiment's demonstrations, at its rollout's sizes."""
    rollout, settings = experiment.rollout, experiment.config.warm_start
    return WarmStartConfig(
        method=experiment.method,
        engine=rollout.engine,
        envs=experiment.demonstrations,
        budget=rollout.budget,
        micro_batch=experiment.learner.micro_batch,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
    )


def state_shapes(experiment: Experiment) -> tuple[TrainState, Frozen]:
    """What `new_state` would give, as shapes and types alone."""
    return initial_shapes(experiment.config, experiment.learner)


def new_state(experiment: Experiment, actor: Params) -> tuple[TrainState, Frozen]:
    """The state of step 0, born on its shards."""
    begin = functools.partial(initial_state, experiment.config, experiment.learner)
    return init_sharded(experiment.mesh, begin, actor)


def restore_state(experiment: Experiment, folder: RunFolder) -> tuple[TrainState, Frozen]:
    """From the newest checkpoint that is whole."""
    (like, frozen), faults = state_shapes(experiment), []
    wanted = checkpoint_items(like) | {FROZEN: frozen}
    for step in reversed(saved_steps(folder.checkpoints)):
        try:
            items = restore(folder.checkpoints, step, experiment.mesh, wanted)
        except Damaged as fault:
            faults.append(fault)
            continue
        frozen = items.pop(FROZEN)
        for passed_over in faults:
            warnings.warn(f"{passed_over} The run falls back to step {step}.", stacklevel=2)
        optimizer, monitor = items.pop("optimizer"), Monitor(**items.pop("watch"))
        return TrainState(optimizer["step"], items, optimizer["moments"], monitor), frozen
    raise faults[0]


def checkpoint_items(state: TrainState) -> dict[str, PyTree]:
    """The actor is an item of its own, so that evaluation reads nothing else."""
    optimizer = {"step": state.step, "moments": state.moments}
    return {**state.trainable, "optimizer": optimizer, "watch": state.monitor._asdict()}
