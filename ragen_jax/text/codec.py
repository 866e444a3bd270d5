"""Everything that a compiled rollout needs from a tokenizer, as one pytree of tables."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from ragen_jax.errors import InputError
from ragen_jax.text import bpe, chat
from ragen_jax.text.bpe_tables import UnsupportedTokenizer, build_tables
from ragen_jax.text.callback import call_on_host
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import Preamble
from ragen_jax.text.parse import STOP
from ragen_jax.text.span import (
    Text,
    Tokens,
    concatenate,
    cut,
    flatten,
    from_list,
    stack_rows,
    take,
    to_list,
)
from ragen_jax.text.tokenizer import Tokenizer

Encoder = Callable[[str], list[int]]


@struct.dataclass
class Codec:
    """Pass it to a jitted function as an argument: closed over, its tables become constants."""

    system_prefixes: Tokens  # one row an instruction: the chat up to the first user message
    before_reply: Tokens  # from the end of a user message through the forced tag
    after_reply: Tokens  # from the end-of-turn token to the next user message
    is_end: Bool[Array, " vocab"]
    # The next state is `stop_table[state, id]`, from 0. The last state means that STOP was seen.
    stop_table: Int[Array, "state vocab"]
    spellings: Text  # the bytes of every token
    tables: bpe.BpeTables | None  # None if `host_tokenizer` does the encoding
    host_tokenizer: Tokenizer | None = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)
    ends_replies: bool = struct.field(pytree_node=False, default=False)  # by a token, not by STOP
    # With this, messages come packed, and their ids hold all the chat markers but the end of turn.
    chat: ChatEncoder | None = struct.field(pytree_node=False, default=None)
    extras: Any = None  # a method's own tables

    @jax.named_scope("tokenize")
    def encode(self, text: Text) -> Tokens:
        """The ids of each row of text, at the same capacity. Special tokens stay text."""
        if self.tables is not None:
            return bpe.encode(self.tables, self.spellings, text)
        return _called_back(self._host_encoder(text.capacity), text)

    def encode_on_host(self, text: Text) -> Tokens:
        """The same outside a compiled program, for a codec without tables."""
        return _encode_rows(self._host_encoder(text.capacity), text)

    def encode_turns(self, text: Text) -> Tokens:
        """The same for `[episode, turn]` text."""
        return _by_turn(self.encode, text)

    def encode_replies(self, text: Text) -> Tokens:
        """Written replies, `[episode, turn]`, as the model would have sampled them."""
        if self.chat:
            return _by_turn(functools.partial(_called_back, self.chat.reply), text)
        ids = self.encode_turns(text)
        if not self.ends_replies:
            return ids
        return concatenate([ids, cut(self.after_reply, 0, jnp.minimum(text.length, 1), 1)])

    def _host_encoder(self, capacity: int) -> Encoder:
        """A packed message has more room than any context, so one that fills it ends there."""
        assert self.host_tokenizer is not None
        if self.chat:
            return functools.partial(self.chat.turn, most=capacity)
        return functools.partial(in_message, self.host_tokenizer)

    def decode(self, tokens: Tokens) -> Text:
        """The bytes of each row of ids. Special tokens and padded ids give nothing."""
        known = tokens.mask & (tokens.data >= 0) & (tokens.data < self.vocab_size)
        ids = jnp.where(known, tokens.data, 0)
        lengths = jnp.where(known, self.spellings.length[ids], 0)
        return flatten(Text(self.spellings.data[ids], lengths))


def build_codec(
    tokenizer: Tokenizer,
    *,
    instructions: Sequence[str],
    alphabet: str | None,
    enable_think: bool,
    chat_format: bool = False,
) -> Codec:
    """`alphabet` lists what the text can hold beyond ASCII. With None, the host encodes it."""
    after_reply = chat.after_reply_ids(tokenizer)
    is_end = np.zeros(tokenizer.size, bool)
    is_end[[after_reply[0], *tokenizer.eos_ids]] = True
    try:
        tables = None if alphabet is None else build_tables(tokenizer, alphabet)
    except UnsupportedTokenizer as reason:
        tables = None
        warnings.warn(
            f"This tokenizer runs on the host, because {reason}. Every turn waits for it, "
            "and the compiled step cannot be cached or exported.",
            stacklevel=2,
        )
    spellings = stack_rows(tokenizer.token_bytes, np.uint8)
    return Codec(
        system_prefixes=stack_rows(
            [chat.system_prefix_ids(tokenizer, x, enable_think) for x in instructions]
        ),
        before_reply=from_list(chat.before_reply_ids(tokenizer, enable_think, chat_format)),
        after_reply=from_list(after_reply),
        is_end=jnp.asarray(is_end),
        stop_table=jnp.zeros((2, tokenizer.size), int)
        if chat_format
        else stop_table_for(spellings, STOP),
        spellings=spellings,
        tables=tables,
        host_tokenizer=tokenizer if tables is None else None,
        vocab_size=tokenizer.size,
        ends_replies=chat_format,
    )


def build_chat_codec(encoder: ChatEncoder, preambles: Sequence[Preamble]) -> Codec:
    """For environments that say packed messages."""
    codec = build_codec(
        encoder.tokenizer, instructions=[""], alphabet=None, enable_think=False, chat_format=True
    )
    return dataclasses.replace(
        codec,
        system_prefixes=stack_rows(list(map(encoder.prefix, preambles))),
        before_reply=from_list([]),
        after_reply=from_list([encoder.end]),
        chat=encoder,
    )


def check_codec(
    codec: Codec,
    tokenizer: Tokenizer,
    instruction_index: int,
    instruction: str,
    messages: Sequence[str],
    enable_think: bool,
) -> None:
    """Checks that a first turn put together from pieces has the ids of the whole rendered chat."""
    if not messages:
        return
    text = stack_rows([message.encode() for message in messages], np.uint8)
    encoded = jax.device_get(jax.jit(Codec.encode)(codec, text))
    prefix = to_list(take(codec.system_prefixes, instruction_index))
    ending = to_list(codec.before_reply)
    for message, data, length in zip(messages, *encoded, strict=True):
        actual = prefix + data[:length].tolist() + ending
        expected = tokenizer.encode(
            chat.first_prompt(tokenizer, instruction, message, enable_think, codec.ends_replies)
        )
        if actual == expected:
            continue
        pairs = zip([*actual, None], [*expected, None], strict=False)
        at = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
        ours, theirs = (
            [tokenizer.decode([id_]) for id_ in row[at : at + 4]] for row in (actual, expected)
        )
        raise InputError(
            f"The message {message!r} is tokenized as {ours} from token {at}, where the model's "
            f"chat template and tokenizer give {theirs}. A message must not start or end with "
            "white space or hold special tokens, and its characters beyond ASCII must be in the "
            "environment's alphabet."
        )


def _by_turn(encode: Callable[[Text], Tokens], text: Text) -> Tokens:
    ids = encode(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), text))
    return jax.tree.map(lambda x: x.reshape(*text.length.shape, *x.shape[1:]), ids)


def _called_back(encode: Encoder, text: Text) -> Tokens:
    shapes = Tokens(*(jax.ShapeDtypeStruct(part.shape, jnp.int32) for part in text))  # type: ignore[arg-type]
    return call_on_host(functools.partial(_encode_rows, encode), shapes, text)


def _encode_rows(encode: Encoder, text: Text) -> Tokens:
    data, lengths = np.zeros(text.data.shape, np.int32), np.zeros(len(text.data), np.int32)
    encode = functools.cache(encode)  # a group's rows often say the same
    for index, message in enumerate(as_strings(text)):
        if len(ids := encode(message) if message else []) > text.capacity:
            raise InputError(f"The message {message!r} has more tokens than {text.capacity} bytes.")
        data[index, : len(ids)], lengths[index] = ids, len(ids)
    return Tokens(data, lengths)  # type: ignore[arg-type]


def in_message(tokenizer: Tokenizer, text: str) -> list[int]:
    """A message follows a header, so it must not get the space that some tokenizers put first."""
    lead, ids = tokenizer.encode_plain("\n"), tokenizer.encode_plain("\n" + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode_plain(text)


def stop_table_for(spellings: Text, text: str) -> Int[Array, "state vocab"]:
    """An automaton over ids, whose state n means that the first n bytes of `text` were last."""
    stop = text.encode()
    by_byte = np.full((len(stop) + 1, 256), len(stop), np.int8)
    for state in range(len(stop)):
        for byte in range(256):
            seen = stop[:state] + bytes([byte])
            by_byte[state, byte] = max(n for n in range(state + 2) if seen.endswith(stop[:n]))
    data, lengths = np.asarray(spellings.data), np.asarray(spellings.length)
    table = np.repeat(np.arange(len(stop) + 1, dtype=np.int32)[:, None], len(data), axis=1)
    for offset in range(spellings.capacity):
        longer = np.flatnonzero(lengths > offset)
        table[:, longer] = by_byte[table[:, longer], data[longer, offset]]
    return jnp.asarray(table)
