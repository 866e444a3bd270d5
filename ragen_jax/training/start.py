"""The state that a new run starts from."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.build import level_text
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.origins import PRESET, origins_of
from ragen_jax.config.validation import validate
from ragen_jax.evaluation.models import Model, open_checkpoint
from ragen_jax.files import write_text
from ragen_jax.learner.state import Frozen, TrainState
from ragen_jax.models import lora
from ragen_jax.models.decoder import Params
from ragen_jax.runs.folder import RunFolder
from ragen_jax.sharding import init_sharded
from ragen_jax.training.experiment import (
    Experiment,
    build_experiment,
    initial_shapes,
    initial_state,
    open_named_model,
)
from ragen_jax.training.supervised.loop import Imitation
from ragen_jax.training.warm_start import WarmStartConfig, warm_start
from ragen_jax.waits import waiting


def keep_levels(config: ConfigDict, folder: RunFolder) -> None:
    """So that the run folder is all that evaluation needs."""
    for section in ("train", "eval"):
        if config[section].levels:
            write_text(folder.levels(section), level_text(config[section].levels))


def initial_actor(experiment: Experiment) -> Params:
    """The weights that RL starts from. Under LoRA, transcripts give them adapters already."""
    if not experiment.config.warm_start.data:
        return _demonstrated(experiment)
    imitation = begin_imitation(experiment)
    imitation.run()
    return imitation.finish()[0]


def begin_imitation(experiment: Experiment, folder: RunFolder | None = None) -> Imitation:
    """The warm start on `warm_start.data`, as far as `folder` has saved it."""
    dtype = lora.BASE_DTYPE if experiment.config.lora.rank else jnp.float32
    return Imitation(experiment, functools.partial(_weights, experiment, dtype), folder)


def _keys(config: ConfigDict) -> Array:
    """For the weights and for the levels. Steps fold their numbers in, and never reach this one."""
    return jax.random.split(jax.random.fold_in(jax.random.key(config.seed.train), 2**31))


def _weights(experiment: Experiment, dtype: DTypeLike) -> Params:
    config, decoder, mesh = experiment.config, experiment.rollout.engine.decoder, experiment.mesh
    if config.model.path == BUILTIN:
        return init_sharded(mesh, decoder.initial_params, _keys(config)[0])
    with waiting("Loading the weights"):
        return (experiment.model or open_named_model(config)).merged(mesh, dtype)


def _demonstrated(experiment: Experiment) -> Params:
    """A pretrained model has a warm start on demonstrations only on request."""
    config = experiment.config
    builtin, plan = config.model.path == BUILTIN, warm_start_config(experiment)
    warmed = plan.steps and (builtin or config.warm_start.actions != "auto")
    if experiment.model and experiment.model.step:
        # A preset's warm start is for its own model, and would undo what this run has learnt.
        if warmed and origins_of(config).get("warm_start.actions", "").startswith(PRESET):
            print("No warm start, since model.path is a run. For one, give warm_start.actions.")
            warmed = False
    elif plan.steps and not warmed:
        print(
            "No warm start: with warm_start.actions=auto only the built-in model has one. For "
            f"{plan.steps} warm_start.steps, set it to naive or solver, or set warm_start.data."
        )
    params = _weights(
        experiment, lora.BASE_DTYPE if config.lora.rank and not warmed else jnp.float32
    )
    if not warmed:
        return params
    if cut := experiment.cut_demonstrations:
        print(f"{cut:.1%} of the warm start's replies are cut at rollout.max_reply.")
    return warm_start(plan, params, experiment.codec, _keys(config)[1], experiment.mesh)


def model_of(config: ConfigDict, step: str | None) -> Model:
    """What `model.path` names. The built-in model is as a run of `config` would begin with it."""
    if step is not None:
        return open_checkpoint(RunFolder(config.model.path), step).under(config)
    if config.model.path != BUILTIN:
        return open_named_model(config)
    validate(config)
    experiment = build_experiment(config)
    decoder = experiment.rollout.engine.decoder
    name = "the built-in model, after its warm start and before any RL"
    scale = decoder.lora_scale if config.lora.rank else None
    return Model(
        name,
        decoder.architecture,
        experiment.tokenizer,
        lambda *_: initial_actor(experiment),
        scale,
    )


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
