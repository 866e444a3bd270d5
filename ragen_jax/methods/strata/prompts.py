"""StraTA's requests and its strategy prefix, as token ids."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.methods.strata import text
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.models.encoder import SentenceEncoder
from ragen_jax.models.huggingface.encoder import load_encoder
from ragen_jax.rollout.context import without_end_of_turn
from ragen_jax.text import chat
from ragen_jax.text.codec import Codec, stop_table_for
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.parse import END_THINK, THINK, occurrences
from ragen_jax.text.span import Tokens, concatenate, either, from_list, resize, when
from ragen_jax.text.tokenizer import Tokenizer


class Request(NamedTuple):
    """For a strategy or a judgment."""

    before_reply: Tokens  # from the end of a message through the first forced tag
    tag: Tokens  # which opens the text itself
    stop_table: Int[Array, "state vocab"]


class Tables(NamedTuple):
    """`Codec.extras`."""

    strategy: Request
    judgment: Request
    judgment_midway: Tokens  # its `before_reply` where the episode goes on
    around_strategy: tuple[Tokens, ...]  # before it, its closing tag, and after that
    line_end: Tokens
    end_of_message: Tokens  # from an open end to the reply
    end_of_reasoning: Tokens
    reasoning_stop_table: Int[Array, "state vocab"]
    encoder: SentenceEncoder | None


def with_tables(
    codec: Codec, tokenizer: Tokenizer, rules: EpisodeConfig, config: StrataConfig
) -> Codec:
    """The codec that the functions below take."""
    reasons, enable_think, is_chat = config.max_reasoning > 0, rules.enable_think, rules.is_chat

    def ids(piece: str) -> Tokens:
        return from_list(tokenizer.encode(piece))

    def request(words: str, tag: str, stop: str) -> Request:
        forced = THINK if reasons else tag
        before_reply = from_list(
            chat.request_ids(tokenizer, words, forced, enable_think or reasons)
        )
        return Request(before_reply, ids(tag), stop_table_for(codec.spellings, stop))

    midway = text.judgment_request(reasons, is_chat, is_over=False)
    tables = Tables(
        request(text.strategy_request(reasons, is_chat), text.STRATEGY, text.END_STRATEGY),
        request(text.judgment_request(reasons, is_chat), text.JUDGMENT, text.END_JUDGMENT),
        request(midway, text.JUDGMENT, text.END_JUDGMENT).before_reply,
        tuple(map(ids, (text.BEFORE_STRATEGY, text.END_STRATEGY, text.AFTER_STRATEGY))),
        ids("\n"),
        from_list(chat.before_reply_ids(tokenizer, enable_think, is_chat)),
        ids(END_THINK),
        stop_table_for(codec.spellings, END_THINK),
        load_encoder(config.encoder, "strata.encoder") if config.encoder else None,
    )
    return replace(codec, extras=tables)


def open_ended(codec: Codec) -> Codec:
    """One whose messages can be added to. Packed ones would otherwise bring their own ending."""
    return replace(codec, chat=codec.chat and _open_ended(codec.chat))


@functools.lru_cache(8)  # an encoder keeps what it has learnt of the template
def _open_ended(encoder: ChatEncoder) -> ChatEncoder:
    return replace(encoder, open_ended=True)


def asking(codec: Codec, request: Request) -> Codec:
    """One that makes the request after a message, and stops at the end of what it asks for."""
    own = open_ended(codec)
    return replace(own, before_reply=request.before_reply, stop_table=request.stop_table)


def judging(codec: Codec, is_over: Bool[Array, " rows"]) -> Tokens:
    """The request for a judgment, through its forced tag."""
    return either(is_over, codec.extras.judgment.before_reply, codec.extras.judgment_midway)


def most_written(codec: Codec, config: StrataConfig, request: Request, cap: int) -> int:
    """The tokens that can follow a request whose text has this `cap`."""
    tags = codec.extras.end_of_reasoning.capacity + request.tag.capacity
    return cap + bool(config.max_reasoning) * (config.max_reasoning + tags)


def judging_tokens(codec: Codec, config: StrataConfig) -> int:
    """The most that a request for a judgment and its answer take."""
    request = codec.extras.judgment
    asked = max(request.before_reply.capacity, codec.extras.judgment_midway.capacity)
    return asked + most_written(codec, config, request, config.max_judgment)


def for_reasoning(codec: Codec) -> Codec:
    """One that stops at the end of a think block."""
    return replace(codec, stop_table=codec.extras.reasoning_stop_table)


def is_closed(codec: Codec, reasoning: Tokens) -> Bool[Array, " rows"]:
    """Whether the policy ended its think block."""
    return occurrences(codec.decode(reasoning), END_THINK).any(-1)


def after_reasoning(codec: Codec, request: Request, reasoning: Tokens) -> Tokens:
    """The opening tag is forced, so the text's ids begin on a token's boundary."""
    closing = when(~is_closed(codec, reasoning), codec.extras.end_of_reasoning)
    return concatenate([closing, request.tag])


def strategy_prefix(codec: Codec, strategies: Tokens) -> Tokens:
    """What comes between the system prefix and the first message: the strategy's sampled ids."""
    before, closing, after = codec.extras.around_strategy
    closed = occurrences(codec.decode(strategies), text.END_STRATEGY).any(-1)
    return concatenate(
        [before, without_end_of_turn(codec, strategies), when(~closed, closing), after]
    )


def with_strategy(codec: Codec, messages: Tokens, strategies: Tokens) -> Tokens:
    """A packed first message may hold a system prompt, so there the strategy comes at its end."""
    tables = codec.extras
    added = strategy_prefix(codec, strategies)
    return concatenate([messages, tables.line_end, added, tables.end_of_message])


def as_turns(*texts: Tokens) -> Tokens:
    """`[episode]` texts as the `[episode, turn]` of one dialogue."""
    capacity = max(x.capacity for x in texts)
    return jax.tree.map(lambda *x: jnp.stack(x, 1), *(resize(x, capacity) for x in texts))
