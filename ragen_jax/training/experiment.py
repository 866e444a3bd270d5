"""Everything that a run needs, built and checked from its config before any weight is touched."""

import dataclasses

from jax.sharding import Mesh
from ml_collections import ConfigDict

from ragen_jax.config import build
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.validation import validate_batch
from ragen_jax.envs.arena import Arena
from ragen_jax.evaluation.evaluator import Evaluator, build_evaluators
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface import locate_model, read_architecture
from ragen_jax.rollout.episode import Rollout
from ragen_jax.rollout.planning import Survey, survey
from ragen_jax.rollout.sampler import Sampling
from ragen_jax.sharding import make_mesh, shard_count
from ragen_jax.text.builtin import train_tokenizer
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.objective import Objective, Scorer
from ragen_jax.training.state import Optimizer
from ragen_jax.training.update import Learner

_SURVEYED_EPISODES = 1024


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: ConfigDict
    mesh: Mesh
    tokenizer: Tokenizer
    codec: Codec
    rollout: Rollout
    learner: Learner
    demonstrations: Arena  # the training tasks, with one episode a level
    evaluators: list[Evaluator]


def build_experiment(
    config: ConfigDict, saved: tuple[Architecture, Tokenizer] | None = None
) -> Experiment:
    """`config` has been validated. A resumed run passes the model that it `saved`."""
    mesh = make_mesh(**config.mesh)
    validate_batch(config, shard_count(mesh, "rows"))
    arena = build.build_arena(config, "train")
    demonstrations = dataclasses.replace(
        build.with_groups(arena, config.warm_start.episodes), group_size=1
    )
    architecture, tokenizer = saved or _named_model(config)
    decoder = build.build_decoder(config, architecture, mesh)

    found = survey(demonstrations, _SURVEYED_EPISODES)
    if tokenizer is None:
        tokenizer = _builtin_tokenizer(arena, found, architecture.vocab_size)
        decoder = decoder.clone(
            architecture=dataclasses.replace(architecture, vocab_size=tokenizer.size)
        )
    sampling = Sampling(config.train.temperature)
    rollout, codec = build.build_rollout(config, decoder, tokenizer, arena, found, sampling)
    learner = build_learner(config, rollout, tokenizer.size, mesh)
    evaluators = build_evaluators(config, decoder, tokenizer, mesh)
    return Experiment(config, mesh, tokenizer, codec, rollout, learner, demonstrations, evaluators)


def build_learner(config: ConfigDict, rollout: Rollout, vocab_size: int, mesh: Mesh) -> Learner:
    algorithm, train = config.algorithm.to_dict(), config.train
    if algorithm.pop("estimator") != "gae":
        algorithm["critic"] = None
    return Learner(
        scorer=Scorer(rollout.decoder, vocab_size, rollout.sampling.temperature),
        objective=Objective(**algorithm),
        optimizer=Optimizer(**config.optimizer),
        layout=rollout.layout,
        group_size=train.group_size,
        keep_share=config.filter.value,
        keep_tied=config.filter.include_zero,
        minibatch=train.minibatch,
        micro_batch=min(train.micro_batch * shard_count(mesh, "rows"), train.minibatch),
    )


def _named_model(config: ConfigDict) -> tuple[Architecture, Tokenizer | None]:
    if config.model.path == BUILTIN:
        return build.builtin_architecture(config), None
    folder = locate_model(config.model.path, weights=False)
    return read_architecture(folder), Tokenizer.load(folder)


def _builtin_tokenizer(arena: Arena, found: Survey, vocab_size: int) -> Tokenizer:
    texts = [text for episode in found.messages + found.replies for text in episode]
    return train_tokenizer(texts + [arena.instructions[task] for task in found.tasks], vocab_size)
