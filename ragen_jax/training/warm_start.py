"""Supervised training on the environments' demonstrations, before RL."""

import functools
import itertools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Key
from tqdm.auto import trange

from ragen_jax import distributed
from ragen_jax.engine.batching import MicroBatchSize, Schedule, Sequences
from ragen_jax.engine.engine import Engine
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.methods.base import Lesson, Method
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.model_agent import repeat_rows
from ragen_jax.rollout.sequences import Scorer, gather_sequences
from ragen_jax.rollout.trajectories import Dialogue, Transcripts
from ragen_jax.sharding import constrain, replicated, weight_shardings
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import resize, take, when
from ragen_jax.training import weight_cache
from ragen_jax.waits import waiting


@dataclass(frozen=True)
class WarmStartConfig:
    """All that is static about the warm start."""

    method: Method
    engine: Engine
    envs: VectorEnv  # one episode a level
    budget: TokenBudget
    micro_batch: MicroBatchSize
    steps: int
    learning_rate: float


def warm_start(
    config: WarmStartConfig, params: Params, codec: Codec, key: Key[Array, ""], mesh: Mesh
) -> Params:
    """The weights after imitation, or those kept from the same warm start. Consumes `params`."""
    optimizer = _optimizer(config)
    state = params, optimizer.init(params)
    shardings = weight_shardings(mesh, state)

    @functools.partial(jax.jit, out_shardings=(shardings, replicated(mesh)), donate_argnums=0)
    def imitate(state: tuple, codec: Codec, transcripts: Transcripts) -> tuple[tuple, Array]:
        params, moments = state
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            lessons = tokenize(config, codec, constrain(transcripts, "rows"))
            tokens = jnp.maximum(sum(dialogue.replies.length.sum() for _, dialogue in lessons), 1)
            sums = [_gradients(config, params, x, codec.vocab_size) for x in lessons]
            loss, gradients = jax.tree.map(lambda *parts: sum(parts) / tokens, *sums)
        changes, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, changes), moments), loss

    def demonstrate(step: int) -> Transcripts:
        return config.method.demonstrate(config.envs, key, step * config.envs.groups)

    state, entry = jax.device_put(state, shardings), None
    # A tokenizer on the host, which every host environment has, is no part of the program.
    if weight_cache.has_room(params) and not codec.host_tokenizer:
        with waiting("Looking for this warm start in the cache"):
            inputs = itertools.chain([params, codec], map(demonstrate, range(config.steps)))
            entry = weight_cache.entry_for(imitate.lower(state, codec, demonstrate(0)), inputs)
            kept = weight_cache.load(entry, state[0])
        if kept:
            print(f"The warm start's weights come from {entry.parent}.")
            return kept
    quiet = not distributed.is_leader()
    for step in (bar := trange(config.steps, desc="warm start", mininterval=1, disable=quiet)):
        state, loss = imitate(state, codec, demonstrate(step))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    if entry:
        weight_cache.save(entry, state[0])
    return state[0]


def _optimizer(config: WarmStartConfig) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 20, config.steps
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.98))


def tokenize(
    config: WarmStartConfig, codec: Codec, transcripts: Transcripts, *, only_rl: bool = False
) -> list[Lesson]:
    """The episodes, and what else the method teaches, with a row for each training sequence."""
    budget = config.budget
    replies = resize(codec.encode_replies(transcripts.replies), budget.reply)
    prompts = budget.context.prompts(codec, transcripts.messages, replies, transcripts.actions)
    episodes = Dialogue(take(codec.system_prefixes, config.envs.group_specs), prompts, replies)
    lessons = config.method.lessons(codec, (budget, episodes), transcripts, only_rl=only_rl)
    return [(budget, _as_sequences(budget, dialogue)) for budget, dialogue in lessons]


def _as_sequences(budget: TokenBudget, dialogue: Dialogue) -> Dialogue:
    """A reply that would not fit in the context is left out."""
    prompts, replies = budget.context.by_sequence(dialogue[1:])
    system = repeat_rows(dialogue[0], len(replies.length) // len(dialogue[0].length))
    shared = budget.shared_length(system.length, prompts.length[:, 0])
    ends = (system.length - shared)[:, None] + jnp.cumsum(prompts.length + replies.length, -1)
    return Dialogue(system, prompts, when(ends <= budget.suffix, replies))


def _gradients(
    config: WarmStartConfig, params: Params, lesson: Lesson, vocab_size: int
) -> tuple[Array, Params]:
    """Of -log p, summed over the replies' tokens."""
    scorer, (budget, dialogue) = Scorer(config.engine, vocab_size, temperature=1.0), lesson

    def loss(params: Params, hidden: dict[str, Array], sequences: Sequences, _: None) -> tuple:
        total = -scorer(params, hidden["actor"], sequences)[0].sum()
        return total, total

    rows = group_size = len(dialogue.system_prefixes.length)
    if len(config.envs.specs) == 1:  # no two rows share a level, but all share the system prefix
        system = dialogue.system_prefixes.capacity
        budget = replace(budget, prefix=system, suffix=budget.prefix + budget.suffix - system)
    else:
        group_size //= config.envs.rows
    return config.engine.value_and_grad(
        loss,
        params,
        gather_sequences(dialogue, budget, group_size),
        None,
        trunks=lambda params: {"actor": params},
        schedule=Schedule(config.micro_batch, rows, budget.usual_suffix),
        wanted=dialogue.replies.length.any(-1),
        sums=jnp.zeros(()),
    )
