"""What the judge reads under a window: the episode anew, as many turns at a time as fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from ragen_jax.methods.strata.prompts import open_ended
from ragen_jax.rollout.context import Context, close_reply, frame_ids
from ragen_jax.rollout.trajectories import Dialogue
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Span, Text, Tokens, at_turn, concatenate, either, resize


class Episodes(NamedTuple):
    """Played or demonstrated."""

    dialogue: Dialogue
    messages: Text  # [episode, turn]
    last_messages: Text

    @property
    def turns(self) -> Int[Array, " episode"]:
        """How many each has."""
        return (self.dialogue.replies.length > 0).sum(-1)


class Part(NamedTuple):
    """Some turns of each episode as one chat, and the message that answered the last of them."""

    tokens: Tokens  # up to where the request goes
    stop: Int[Array, " episode"]  # the first turn that it lacks


class _Reading(NamedTuple):
    part: Part  # the longest that is known to fit
    before: Tokens  # all that comes before the message of `turn`
    turn: Int[Array, " episode"]
    going: Bool[Array, " episode"]


def read_part(
    codec: Codec, context: Context, episodes: Episodes, first: Array, room: int, capacity: int
) -> Part:
    """From the turn `first`, as many as fit in `room` tokens, and at least one if any is left."""
    count, dialogue = episodes.turns, episodes.dialogue

    def add_turn(reading: _Reading) -> _Reading:
        part, before, turn, going = reading
        message = _message(episodes, turn)
        ids = codec.encode(message)
        ending = open_ended(codec).encode(message) if codec.chat else ids
        whole = concatenate([before, ending], capacity)
        fits = going & ((turn <= first + 1) | (whole.length <= room))
        part = Part(either(fits, whole, part.tokens), jnp.where(fits, turn, part.stop))
        prompt = frame_ids(codec, ids)
        if context.pins:  # as in the window, the task stands in place of the oldest message
            prompt = either(turn == first, at_turn(dialogue.prompts, 0), prompt)
        reply = at_turn(dialogue.replies, turn)
        before = concatenate([before, prompt, reply, close_reply(codec, reply)], capacity)
        return _Reading(part, before, turn + 1, fits & (turn < count))

    blank = Span(jnp.zeros((len(first), capacity), jnp.int32), jnp.zeros_like(first))
    start = _Reading(Part(blank, first), blank, first, first < count)
    return jax.lax.while_loop(lambda x: x.going.any(), add_turn, start).part


def _message(episodes: Episodes, turn: ArrayLike) -> Text:
    last = resize(episodes.last_messages, episodes.messages.capacity)
    return either(turn < episodes.turns, at_turn(episodes.messages, turn), last)
