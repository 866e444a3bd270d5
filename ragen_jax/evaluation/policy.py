"""A model that answers one chat at a time, outside any environment."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax.config.formats import format_of
from ragen_jax.engine.context import ContextSize
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.sampler import Sampling
from ragen_jax.envs.host.questions.tools import schema_of
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import spelt
from ragen_jax.evaluation.models import Model
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.rollout.written import PlainChats, TaggedChats, joined
from ragen_jax.sharding import init_sharded
from ragen_jax.text.codec import Codec, build_codec, in_message
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import as_messages
from ragen_jax.text.parse import opening_tag
from ragen_jax.text.span import Tokens, cut, resize, stack_rows, take

_CHUNK = 64

Chat = Sequence[Mapping[str, Any]]
Tools = Sequence[Any]  # functions, or their JSON schemas


class Policy:
    """Get one from `load_policy`."""

    def __init__(self, config: ConfigDict, model: Model) -> None:
        self._mesh = make_mesh(1, -1)
        self._tokenizer, self._settings = model.tokenizer, config.rollout
        self._engine = model.engine(config, self._mesh)
        params = model.load(self._mesh, self._engine.decoder.dtype)
        self._model, self.module = model, Decoder(model.architecture)
        self._params = init_sharded(self._mesh, self._engine.for_inference, params)
        think, is_chat = self._settings.enable_think, format_of(config, "train") == "chat"
        self._chats = (
            PlainChats(ChatEncoder(model.tokenizer, think))
            if is_chat
            else TaggedChats(model.tokenizer, think)
        )
        self._tag = opening_tag(think, is_chat)
        self._codec = build_codec(
            model.tokenizer,
            instructions=["-"],
            alphabet=None,
            enable_think=think,
            chat_format=is_chat,
        )

    @functools.cached_property
    def params(self) -> Params:
        """The weights for `module`, in float32 and with any LoRA merged. Read on first use."""
        return self._model.merged(self._mesh, jnp.float32)

    def act(
        self, messages: Chat, temperature: float = 0.0, seed: int = 0, *, tools: Tools = ()
    ) -> str:
        """The next reply, with its tags. `messages` are as in evaluation's JSONL."""
        if not 0 <= temperature <= 100:
            raise InputError(f"temperature is {temperature}, but must be from 0 to 100.")
        self._check_length(len(ids := self.encode(messages, tools=tools)))
        prompt = _padded(ids)
        static = self._engine, self._mesh, self._settings.max_reply, Sampling(temperature)
        reply = _reply(*static, self._params, self._codec, prompt, jax.random.key(seed))
        return self._tag + spelt(take(reply, 0), self._tokenizer)

    def log_probs(self, messages: Chat, reply: str, *, tools: Tools = ()) -> np.ndarray:
        """log p(token | all before it) for each token of `reply` after its opening tag."""
        prompt, whole = (self.encode(messages, text, tools=tools) for text in ("", reply))
        self._check_length(len(whole) - 1)
        written = whole[len(prompt) :]
        static = self._engine, self._mesh, self._codec.vocab_size
        found = _score(*static, self._params, _padded(prompt), _padded(written))
        return np.asarray(found)[0, : len(written)]

    def encode(self, messages: Chat, reply: str = "", *, tools: Tools = ()) -> list[int]:
        """The ids that the model reads before its next reply, and then those of `reply`."""
        chat, text = as_messages(messages, "messages"), reply.removeprefix(self._tag)
        if chat and chat[-1]["role"] == "assistant":
            raise InputError("A reply follows a chat, so give one ending with user or tool.")
        if isinstance(self._chats, PlainChats):
            schemas = [schema_of(x) if callable(x) else x for x in tools]
            return joined(self._chats.pieces(chat, schemas)) + self._tokenizer.encode_plain(text)
        if tools:
            raise InputError("Tools need the setting rollout.format=chat.")
        return joined(self._chats.pieces(chat)) + in_message(self._tokenizer, text)

    def _check_length(self, count: int) -> None:
        if 0 < (positions := self._engine.decoder.architecture.positions) <= count:
            raise InputError(f"The chat has {count} tokens, and the model {positions} positions.")


def _padded(ids: list[int]) -> Tokens:
    """To one of a few sizes, since each is compiled."""
    return resize(stack_rows([ids]), max(_CHUNK, 1 << len(ids).bit_length()))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    engine: Engine, mesh: Mesh, vocab_size: int, params: Params, prompt: Tokens, reply: Tokens
) -> Array:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        settings = {"vocab_size": vocab_size, "temperature": 1.0, "chunk": _CHUNK}
        return engine.continuation_scorer(params, **settings)(prompt, reply)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _reply(
    engine: Engine,
    mesh: Mesh,
    cap: int,
    sampling: Sampling,
    params: Params,
    codec: Codec,
    prompt: Tokens,
    key: Array,
) -> Tokens:
    size = ContextSize(prompt.capacity, cap + 1, cap + 1, _CHUNK)
    zero = jnp.zeros(1, jnp.int32)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        first, rest = cut(prompt, zero, 1, 1), cut(prompt, zero + 1, prompt.length)
        context, _ = engine.open_context(params, first, zero, rest, group_size=1, size=size)
        _, reply = engine.generate(
            engine.prepare(params),
            context,
            codec=codec,
            keys=key[None],
            max_new_tokens=zero + cap,
            max_reply=cap,
            sampling=sampling,
        )
        return reply.tokens
