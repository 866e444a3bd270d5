"""Reads a reply inside a compiled program. Every function takes one text; callers `vmap`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ragen_jax.names import END_THINK, THINK
from ragen_jax.text.span import Text, cut, resize, stack_rows

ANSWER, STOP = "<answer>", "</answer>"
NEVER_IN_UTF8 = 0xFF


class Reply(NamedTuple):
    well_formed: Bool[Array, ""]
    think_length: Int[Array, ""]  # in bytes
    answer: Text


def opening_tag(enable_think: bool, chat: bool = False) -> str:
    """The tag that every reply is forced to start with. The chat format has none."""
    return "" if chat else THINK if enable_think else ANSWER


@jax.named_scope("parse")
def parse_chat_reply(reply: Text, enable_think: bool) -> Reply:
    """The answer is all that follows any think block. Without one, all is reasoning too."""
    end = first_true(occurrences(reply, END_THINK))
    closed = end < reply.capacity
    answer = cut(reply, jnp.where(closed, end + len(END_THINK), 0), reply.length)
    return Reply(jnp.array(True), jnp.where(closed, end, reply.length * enable_think), answer)


@jax.named_scope("parse")
def parse_reply(reply: Text, enable_think: bool) -> Reply:
    r"""Matches `(.*?)</think>\s*<answer>(.*?)</answer>` at the start of `reply`.

    `reply` is what follows the opening tag, so without thinking the pattern is `(.*?)</answer>`.
    A reply that does not match has no reasoning and an empty answer.
    """
    position = jnp.arange(reply.capacity)
    think_length = start = jnp.int32(0)
    if enable_think:
        next_visible = jax.lax.cummin(
            jnp.where(is_space(reply.data), reply.capacity, position), reverse=True
        )
        after_tag = next_visible.at[position + len(END_THINK)].get(mode="clip")
        opens_answer = occurrences(reply, ANSWER).at[after_tag].get(mode="clip")
        think_length = first_true(occurrences(reply, END_THINK) & opens_answer)
        start = after_tag.at[think_length].get(mode="fill", fill_value=reply.capacity) + len(ANSWER)
    stop = first_true(occurrences(reply, STOP) & (position >= start))
    well_formed = stop < reply.capacity
    return Reply(
        well_formed,
        jnp.where(well_formed, think_length, 0),
        cut(reply, start, jnp.where(well_formed, stop, 0)),
    )


@jax.named_scope("parse")
def split_actions(answer: Text, separator: str | None, limit: int, capacity: int) -> Text:
    """The first `limit` non-empty pieces of `answer`, trimmed; unused slots have length 0.

    A piece longer than `capacity` is cut short and its last byte becomes 0xFF. No UTF-8 string
    holds that byte, so the stump never equals a valid action.
    """
    position = jnp.arange(answer.capacity)
    visible = answer.mask & ~is_space(answer.data)
    separates = occurrences(answer, separator) if separator else jnp.zeros_like(visible)
    separator_length = len((separator or "").encode())

    def read_piece(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        cursor, count, starts, stops = carry
        end = first_true(separates & (position >= cursor))
        content = visible & (position >= cursor) & (position < end)
        start, stop = first_true(content), jnp.max(jnp.where(content, position + 1, 0))
        slot = jnp.arange(limit) == count
        starts, stops = jnp.where(slot, start, starts), jnp.where(slot, stop, stops)
        return end + separator_length, count + (stop > 0), starts, stops

    unused = jnp.zeros(limit, jnp.int32)
    *_, starts, stops = jax.lax.while_loop(
        lambda carry: (carry[0] < answer.length) & (carry[1] < limit),
        read_piece,
        (jnp.int32(0), jnp.int32(0), unused, unused),
    )
    actions = cut(answer, starts, stops, capacity)
    spoilt = (stops - starts > capacity)[:, None] & (jnp.arange(capacity) == capacity - 1)
    return Text(jnp.where(spoilt, np.uint8(NEVER_IN_UTF8), actions.data), actions.length)


def match(text: Text, options: Sequence[str]) -> Int[Array, ""]:
    """The index of the first option equal to `text` but for ASCII case, or -1."""
    table = stack_rows([option.encode().lower() for option in options], np.uint8)
    data = lowered(resize(text, table.capacity).data)
    equal = jnp.all((data == table.data) | ~table.mask, -1) & (text.length == table.length)
    return jnp.where(equal.any(), jnp.argmax(equal), -1).astype(jnp.int32)


def occurrences(text: Text, pattern: str) -> Bool[Array, "*batch capacity"]:
    """Where `pattern` starts in `text`, overlaps included."""
    wanted = pattern.encode()
    padded = resize(text, text.capacity + len(wanted)).data
    found = jnp.arange(text.capacity) + len(wanted) <= jnp.asarray(text.length)[..., None]
    for offset, byte in enumerate(wanted):
        found &= padded[..., offset : offset + text.capacity] == byte
    return found


def between(data: Array, low: str, high: str) -> Array:
    """For each byte, whether it is a character from `low` to `high`."""
    return (data >= ord(low)) & (data <= ord(high))


def lowered(data: Array) -> Array:
    """With the letters of ASCII in lower case."""
    return jnp.where(between(data, "A", "Z"), data | 0x20, data)


def is_space(data: Array) -> Array:
    """For each byte, whether it is ASCII white space."""
    return (data == ord(" ")) | between(data, "\t", "\r")


def first_true(flags: Array) -> Array:
    """The index of the first true flag, or the number of flags."""
    return jnp.min(jnp.where(flags, jnp.arange(flags.size), flags.size))
