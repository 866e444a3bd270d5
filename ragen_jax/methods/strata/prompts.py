"""StraTA's requests and its strategy prefix, as token ids."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ragen_jax.methods.strata import text
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.models.encoder import SentenceEncoder
from ragen_jax.models.huggingface.encoder import load_encoder
from ragen_jax.rollout.context import without_end_of_turn
from ragen_jax.text import chat
from ragen_jax.text.codec import Codec, stop_table_for
from ragen_jax.text.parse import END_THINK, THINK, occurrences
from ragen_jax.text.span import Tokens, concatenate, from_list, resize, when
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
    around_strategy: tuple[Tokens, ...]  # before it, its closing tag, and after that
    end_of_reasoning: Tokens
    reasoning_stop_table: Int[Array, "state vocab"]
    encoder: SentenceEncoder | None


def with_tables(
    codec: Codec, tokenizer: Tokenizer, enable_think: bool, config: StrataConfig
) -> Codec:
    """The codec that the functions below take."""
    reasons = config.max_reasoning > 0

    def ids(piece: str) -> Tokens:
        return from_list(tokenizer.encode(piece))

    def request(words: str, tag: str, stop: str) -> Request:
        forced = THINK if reasons else tag
        before_reply = from_list(
            chat.request_ids(tokenizer, words, forced, enable_think or reasons)
        )
        return Request(before_reply, ids(tag), stop_table_for(codec.spellings, stop))

    tables = Tables(
        request(text.strategy_request(reasons), text.STRATEGY, text.END_STRATEGY),
        request(text.judgment_request(reasons), text.JUDGMENT, text.END_JUDGMENT),
        tuple(map(ids, (text.BEFORE_STRATEGY, text.END_STRATEGY, text.AFTER_STRATEGY))),
        ids(END_THINK),
        stop_table_for(codec.spellings, END_THINK),
        load_encoder(config.encoder, "strata.encoder") if config.encoder else None,
    )
    return replace(codec, extras=tables)


def asking(codec: Codec, request: Request) -> Codec:
    """One that makes the request after a message, and stops at the end of what it asks for."""
    return replace(codec, before_reply=request.before_reply, stop_table=request.stop_table)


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


def as_turns(*texts: Tokens) -> Tokens:
    """`[episode]` texts as the `[episode, turn]` of one dialogue."""
    capacity = max(x.capacity for x in texts)
    return jax.tree.map(lambda *x: jnp.stack(x, 1), *(resize(x, capacity) for x in texts))
