"""Supervised training on the environments' demonstrations: the built-in model's pretraining."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Key

from ragen_jax.envs.arena import Arena
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.rollout.context import Layout
from ragen_jax.rollout.scripted import Script, Transcripts, play_script
from ragen_jax.rollout.trajectories import Dialogue, frame_message
from ragen_jax.sharding import constrain, replicated, weight_shardings
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import resize, take, when
from ragen_jax.training.sequences import gather_sequences, hidden_states, reply_log_probs


@dataclass(frozen=True)
class WarmStart:
    decoder: Decoder
    arena: Arena  # one episode a level
    layout: Layout
    steps: int
    learning_rate: float


def warm_start(
    plan: WarmStart, params: Params, codec: Codec, key: Key[Array, ""], mesh: Mesh
) -> Iterator[tuple[Params, Array]]:
    """Yields the weights and the loss after each step."""
    rates = optax.warmup_cosine_decay_schedule(
        0.0, plan.learning_rate, plan.steps // 20, plan.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rates, b2=0.98))
    state = params, optimizer.init(params)
    shardings = weight_shardings(mesh, state)

    @functools.partial(jax.jit, out_shardings=(shardings, replicated(mesh)))
    def imitate(state: tuple, codec: Codec, transcripts: Transcripts) -> tuple[tuple, Array]:
        params, moments = state
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            dialogue = _tokenize(plan, codec, constrain(transcripts, "rows"))
            loss, gradients = jax.value_and_grad(_loss)(params, plan, dialogue, codec.vocab_size)
        changes, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, changes), moments), loss

    state = jax.device_put(state, shardings)
    for step in range(plan.steps):
        shown = play_script(plan.arena, Script.DEMONSTRATION, key, step * plan.arena.groups)
        state, loss = imitate(state, codec, shown)
        yield state[0], loss


def _tokenize(plan: WarmStart, codec: Codec, transcripts: Transcripts) -> Dialogue:
    rows, turns = transcripts.messages.length.shape
    messages, replies = jax.tree.map(
        lambda x: x.reshape(rows * turns, *x.shape[2:]), transcripts[:2]
    )
    first = jnp.arange(rows * turns) % turns == 0
    prompts = when(messages.length > 0, frame_message(codec, messages, first, terminated=False))
    prompts, replies = jax.tree.map(
        lambda x: x.reshape(rows, turns, *x.shape[1:]),
        (prompts, resize(codec.encode(replies), plan.layout.reply)),
    )
    openings = take(codec.openings, plan.arena.group_tasks)
    ends = openings.length[:, None] + jnp.cumsum(prompts.length + replies.length, -1)
    fits = ends - plan.layout.shared_length(openings.length, prompts.length[:, 0])[:, None]
    return Dialogue(openings, prompts, when(fits <= plan.layout.own, replies))


def _loss(params: Params, plan: WarmStart, dialogue: Dialogue, vocab_size: int) -> Array:
    sequences = gather_sequences(dialogue, plan.layout, rows_per_prefix=1)
    hidden = hidden_states(plan.decoder, params, sequences)
    log_probs, _ = reply_log_probs(params, hidden, sequences, vocab_size, temperature=1.0)
    return -log_probs.sum() / jnp.maximum(dialogue.replies.length.sum(), 1)
