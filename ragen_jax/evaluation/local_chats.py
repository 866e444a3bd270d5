"""A local model that answers chats as an API would, for prompts that differ by episode."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ragen_jax.engine.context import ContextSize, KVContext
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.sampler import Sampling
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.evaluation.agents import Prompt
from ragen_jax.evaluation.episodes import spelt
from ragen_jax.evaluation.text_agent import Answer
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.model_agent import RolloutConfig
from ragen_jax.rollout.written import PlainChats, TaggedChats, joined
from ragen_jax.sharding import PyTree, constrain
from ragen_jax.text.codec import Codec
from ragen_jax.text.conversation import ChatEncoder, shared_length
from ragen_jax.text.span import Tokens, cut
from ragen_jax.text.tokenizer import Tokenizer


class LocalChats:
    """Each episode of a chunk has a row of the cache, and runs only what that row lacks."""

    def __init__(
        self,
        rollout: RolloutConfig,
        tokenizer: Tokenizer,
        codec: Codec,
        mesh: Mesh,
        params: Params,
        *,
        seed: int,
        longest_note: int,
    ) -> None:
        rules, self._rows, self._seed = rollout.envs.config, rollout.envs.rows, seed
        self._tokenizer, self._mesh, self._context = tokenizer, mesh, rules.max_context
        self._reply = rollout.budget.reply
        self._static = rollout.engine, rollout.sampling, max(self._reply, longest_note)
        plain = PlainChats(ChatEncoder(tokenizer, rules.enable_think), sampled=True)
        self._replies = plain if rules.is_chat else TaggedChats(tokenizer, rules.enable_think)
        self._notes = PlainChats(ChatEncoder(tokenizer, thinks=False))
        self._codecs = codec, dataclasses.replace(codec, stop_table=codec.stop_table * 0)
        size = ContextSize(1, self._context, self._context, rollout.budget.chunk, rewinds=True)
        with jax.set_mesh(mesh):
            self._weights, self._kv = _open(rollout.engine, size, self._rows, params)
        self._held: list[list[int]] = [[] for _ in range(self._rows)]

    def answer(self, prompts: list[Prompt], envs: VectorEnv) -> list[Answer]:
        """The `prompts` are of different episodes of one chunk, and all of one kind."""
        fed = np.zeros((self._rows, self._context), np.int32)
        counts, caps = np.zeros((2, self._rows), np.int32)
        kept, keys = np.array(list(map(len, self._held))), np.zeros((self._rows, 2), np.uint32)
        rows = [prompt.place.episode % self._rows for prompt in prompts]
        for row, prompt in zip(rows, prompts, strict=True):
            ids = self._encode(prompt)
            room = self._context - len(ids)
            # A reply may run into the end of the context, unless it is the episode's first.
            if room < (prompt.max_tokens or (1 if prompt.place.turn else self._reply)):
                continue
            kept[row] = start = shared_length([self._held[row], ids[:-1]])
            counts[row], caps[row] = len(ids) - start, min(room, prompt.max_tokens or self._reply)
            fed[row, : counts[row]], self._held[row] = ids[start:], ids
            numbers = [self._seed, zlib.crc32(repr(prompt.place).encode()), prompt.place.episode]
            keys[row] = np.random.SeedSequence(numbers).generate_state(2)
        codec = self._codecs[any(prompt.max_tokens for prompt in prompts)]
        inputs = kept, Tokens(fed, counts), caps, keys  # type: ignore[arg-type]
        with jax.set_mesh(self._mesh):
            self._kv, found = _reply(*self._static, self._kv, self._weights, codec, *inputs)
        tokens, stopped = jax.device_get(found)
        return [
            self._as_answer(row, Tokens(*(x[row] for x in tokens)), stopped[row]) for row in rows
        ]

    def _encode(self, prompt: Prompt) -> list[int]:
        chats = self._notes if prompt.max_tokens else self._replies
        if isinstance(chats, PlainChats):
            return joined(chats.pieces(prompt.chat, prompt.tools))
        return joined(chats.pieces(prompt.chat))

    def _as_answer(self, row: int, tokens: Tokens, stopped: bool) -> Answer:
        if not (ids := tokens.data[: tokens.length].tolist()):
            return Answer("", no_room=True)
        counts = {"prompt_tokens": len(self._held[row]), "completion_tokens": len(ids)}
        self._held[row] += ids[:-1]  # the last has not been run
        return Answer(spelt(tokens, self._tokenizer), cut=not stopped, tokens=counts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _open(engine: Engine, size: ContextSize, rows: int, params: Params) -> tuple[Params, KVContext]:
    """Nothing is shared: the prefix is empty."""
    blank = Tokens(jnp.zeros((rows, 1), jnp.int32), jnp.zeros(rows, jnp.int32))
    first = blank._replace(length=blank.length + 1)
    kv, _ = engine.open_context(params, blank, jnp.arange(rows), first, group_size=1, size=size)
    return engine.prepare(params), kv.placed()


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _reply(
    engine: Engine,
    sampling: Sampling,
    most: int,
    kv: KVContext,
    weights: Params,
    codec: Codec,
    *per_row: Sequence[Array],
) -> tuple[KVContext, PyTree]:
    kept, fed, caps, keys = constrain(per_row, "rows")
    rest = cut(fed, jnp.ones_like(fed.length), fed.length)
    kv, reply = engine.generate(
        weights,
        engine.prefill(weights, kv.cut_to(kept, fed.data[:, 0]), rest),
        codec=codec,
        keys=jax.random.wrap_key_data(keys, impl="threefry2x32"),
        max_new_tokens=caps,
        max_reply=most,
        sampling=sampling,
    )
    return kv.placed(), (reply.tokens, reply.stopped)
