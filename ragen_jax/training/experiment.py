"""Everything that a run needs, built and checked from its config before any weight is touched."""

import collections
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ragen_jax import build
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.validation import require, validate_batch
from ragen_jax.engine.batching import MicroBatchSize
from ragen_jax.engine.sampler import Sampling
from ragen_jax.engine.targets import Target
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.evaluation.evaluator import Evaluator, build_evaluators
from ragen_jax.evaluation.models import Model, open_model
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.learner.measures import DiagnosticsConfig
from ragen_jax.learner.minibatches import run_length
from ragen_jax.learner.state import Frozen, Optimizer, TrainState
from ragen_jax.mesh import make_mesh
from ragen_jax.methods.base import Method
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.context import END_OF_TURN, PLAYED
from ragen_jax.rollout.model_agent import RolloutConfig
from ragen_jax.rollout.planning import Survey, survey
from ragen_jax.rollout.sequences import Scorer
from ragen_jax.sharding import shard_count
from ragen_jax.step import StepConfig
from ragen_jax.text.builtin import train_chat_tokenizer, train_tokenizer
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.check_functions import check_functions
from ragen_jax.training.memory import micro_batch_tokens
from ragen_jax.waits import waiting

_SURVEYED_EPISODES = 1024
_TURNS_AN_INSTRUCTION = 32  # or long episodes would crowd it out of the built-in vocabulary


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run's static parts. The weights are not among them."""

    config: ConfigDict
    mesh: Mesh
    tokenizer: Tokenizer
    codec: Codec
    method: Method
    rollout: RolloutConfig
    learner: LearnerConfig
    diagnostics: DiagnosticsConfig
    demonstrations: VectorEnv  # the training environments, with one episode a level
    evaluators: list[Evaluator]
    cut_demonstrations: float  # the share of their replies that are over rollout.max_reply
    model: Model | None  # what model.path names, if this experiment has opened it

    @property
    def step(self) -> StepConfig:
        """What `train_step` takes."""
        return StepConfig(self.method, self.rollout, self.learner, self.diagnostics)


def build_experiment(
    config: ConfigDict,
    model: tuple[Architecture, Tokenizer | None] | None = None,
    target: Target | None = None,
) -> Experiment:
    """`config` has been validated. A resumed run passes its saved `model`.

    With a `target`, the experiment is for devices that are only described, and cannot run.
    """
    mesh = make_mesh(**config.mesh, devices=target.devices if target else None)
    validate_batch(config, shard_count(mesh, "rows"))
    check_functions(config)
    with waiting("Opening the environments"):
        envs, method = build.build_envs(config, "train"), build.build_method(config, "train")
    if config.algorithm.grounding_coef:
        any_does = any(spec.checks_reasoning for spec in envs.specs)
        require(
            config, "algorithm.grounding_coef", any_does, "0: none of train.tags checks reasoning"
        )
    demonstrations = dataclasses.replace(
        build.with_groups(envs, config.warm_start.episodes),
        group_size=1,
        shows_solutions=config.warm_start.actions == "solver",
    )
    architecture, tokenizer, opened = (*model, None) if model else named_model(config, weights=True)

    with waiting("Sampling the environments' text"):
        found = survey(demonstrations, _SURVEYED_EPISODES)
        if tokenizer is None:
            tokenizer = builtin_tokenizer(config, demonstrations, found)
    if config.model.path == BUILTIN:
        architecture = dataclasses.replace(architecture, vocab_size=tokenizer.size)
    engine = build.build_engine(
        config, architecture, mesh, platform=target.platform if target else None
    )
    sampling = Sampling(config.train.temperature)
    with waiting("Building and checking the tokenizer's tables"):
        method, rollout, codec = build.build_rollout(
            config, method, engine, tokenizer, envs, found, sampling
        )
    learner = build_learner(config, rollout, codec, mesh)
    with waiting("Preparing the validation levels"):
        evaluators = build_evaluators(config, engine, tokenizer, mesh)
    diagnostics = DiagnosticsConfig(**config.diagnostics, saved_groups=config.train.save_groups)
    if not config.rollout.enable_think:
        diagnostics = dataclasses.replace(diagnostics, collapse_every=0)
    shown = collections.Counter(reply for episode in found.replies for reply in episode)
    over = (n for x, n in shown.items() if len(tokenizer.encode_plain(x)) > rollout.budget.reply)
    cut = sum(over) / max(shown.total(), 1)
    parts = method, rollout, learner, diagnostics, demonstrations, evaluators, cut
    return Experiment(config, mesh, tokenizer, codec, *parts, opened)


def build_learner(
    config: ConfigDict, rollout: RolloutConfig, codec: Codec, mesh: Mesh
) -> LearnerConfig:
    """Where the settings leave the size of a micro-batch open, the device's memory sets it."""
    (algorithm, keep, custom), train = build.build_algorithm(config), config.train
    learner = LearnerConfig(
        scorer=Scorer(rollout.engine, codec.vocab_size, rollout.sampling.temperature),
        algorithm=algorithm,
        custom=custom,
        filter=keep,
        optimizer=Optimizer(**config.optimizer),
        budget=rollout.budget,
        group_specs=tuple(rollout.envs.group_specs.tolist()),
        group_size=train.group_size,
        minibatch=train.minibatch,
        run=run_length(train.group_size, train.minibatch, keep.most_kept(train.groups)),
        micro_batch=MicroBatchSize(train.micro_batch_tokens, train.micro_batch),
        epochs=train.epochs,
    )
    if train.micro_batch or train.micro_batch_tokens:
        return learner
    tokens = micro_batch_tokens(rollout.engine.network, mesh, *initial_shapes(config, learner))
    return dataclasses.replace(learner, micro_batch=MicroBatchSize(tokens))


def initial_state(
    config: ConfigDict, learner: LearnerConfig, actor: Params
) -> tuple[TrainState, Frozen]:
    """What RL starts with, from the weights of the model."""
    algorithm, width = learner.algorithm, learner.scorer.engine.decoder.architecture.width
    trained, frozen = build.split_weights(config, actor)
    if not frozen and (algorithm.needs_reference or config.diagnostics.gradients_every):
        frozen = {"reference": jax.tree.map(jnp.copy, actor)}
    return learner.optimizer.initial_state(trained, algorithm.critic, width), frozen


def initial_shapes(config: ConfigDict, learner: LearnerConfig) -> tuple[TrainState, Frozen]:
    """The same, as shapes and types alone."""
    actor = learner.scorer.engine.decoder.param_shapes()
    return jax.eval_shape(functools.partial(initial_state, config, learner), actor)


def open_named_model(config: ConfigDict, weights: bool = True) -> Model:
    """What the `model` settings name, which is not the built-in model."""
    model = config.model
    return open_model(model.path, model.revision, step=model.step, weights=weights).under(config)


def named_model(
    config: ConfigDict, weights: bool
) -> tuple[Architecture, Tokenizer | None, Model | None]:
    """The built-in model has only its shape so far. `weights` may be downloaded, to see theirs."""
    if config.model.path == BUILTIN:
        return build.builtin_architecture(config), None, None
    with waiting(f"Opening {config.model.path}"):
        model = open_named_model(config, weights)
    return model.architecture, model.tokenizer, model


def builtin_tokenizer(config: ConfigDict, envs: VectorEnv, found: Survey) -> Tokenizer:
    """A BPE that is trained on all the kinds of text that this run's episodes have."""
    more, tags = build.build_method(config, "train").vocabulary(envs, _SURVEYED_EPISODES)
    if envs.preambles:
        turns, replies = map(itertools.chain.from_iterable, (found.messages, found.replies))
        tokenizer = train_chat_tokenizer(turns, [*replies, *more], config.builtin.vocab_size, tags)
        return tokenizer.with_template(config.model.chat_template)
    texts = [text for episode in found.messages + found.replies for text in episode]
    instructions = envs.instructions
    for spec, messages in zip(found.specs, found.messages, strict=True):
        texts += [instructions[spec]] * -(-len(messages) // _TURNS_AN_INSTRUCTION)
    if config.rollout.context_mode == "single_turn":
        texts += [PLAYED + text + END_OF_TURN for episode in found.actions for text in episode]
    tokenizer = train_tokenizer(texts + more, config.builtin.vocab_size, tags)
    return tokenizer.with_template(config.model.chat_template)
