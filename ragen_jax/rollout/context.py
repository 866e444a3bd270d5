"""What the model reads at each turn. A chat is assembled here, or in written.py from its text.

After the system prefix, a turn's prompt is made of its history and its message. The context
modes differ in what the history keeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.names import has_window
from ragen_jax.sharding import PyTree
from ragen_jax.text.codec import Codec
from ragen_jax.text.format import join, literal
from ragen_jax.text.messages import Message, shown
from ragen_jax.text.span import Span, Text, Tokens, concatenate, cut, flatten, resize, when

PLAYED, NO_ACTION, END_OF_TURN = "\nYou played: ", "nothing", "\n\n"


class PastTurn(NamedTuple):
    """A turn that has just been played, with a row an episode."""

    message: Text
    prompt: Tokens
    reply: Tokens
    actions: Text  # those that ran


class Exchange(NamedTuple):
    """A turn of one episode as plain messages, for an agent or a transcript that has no ids."""

    messages: list[Message]  # the environment's
    reply: Message
    actions: str = ""  # those that ran


class TurnSize(NamedTuple):
    """The most bytes of a message and of the actions, and the most tokens of a reply."""

    message: int
    reply: int
    actions: int


@dataclass(frozen=True)
class Context:
    """The `full` mode: one chat that only grows, so a prompt is what follows the last reply."""

    windowed: ClassVar[bool] = False  # each turn is prefilled anew, and trained on as a sequence
    pins: ClassVar[bool] = False  # the window always begins with the first prompt

    turns: int  # that the model sees at most, the current one included

    def no_history(self, codec: Codec, rows: int, size: TurnSize) -> Span:
        """The history of a first turn."""
        return _blank((rows,), codec.after_reply.capacity, jnp.int32)

    def prompt(
        self, codec: Codec, history: Span, message: Text, ids: Tokens | None = None
    ) -> Tokens:
        """The ids that come before the next reply. `ids` are the message's, if they are known."""
        return concatenate([history, frame_message(codec, message, ids)])

    def remember(self, codec: Codec, history: Span, turn: PastTurn) -> Span:
        """The history of the turn after `turn`."""
        return close_reply(codec, turn.reply)

    def chat(self, past: Sequence[Exchange], latest: list[Message]) -> list[Message]:
        """What follows the system prompt before the next reply, as messages."""
        seen = past[max(0, len(past) + 1 - self.turns) :] if self.windowed else past
        return [x for turn in seen for x in (*turn.messages, turn.reply)] + latest

    def most_tokens(self, codec: Codec, size: TurnSize) -> int:
        """Of any sequence, after its system prefix. No text has more tokens than bytes."""
        return self.turns * _as_chat_turn(codec, size)

    def by_sequence(self, tree: PyTree) -> PyTree:
        """Arrays that are `[episode, turn, ...]`, with a row for each training sequence."""
        return (
            jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), tree) if self.windowed else tree
        )

    def prompts(self, codec: Codec, messages: Text, replies: Tokens, actions: Text) -> Tokens:
        """Every prompt of episodes that are already written. All are `[episode, turn]`."""

        def add_turn(history: Span, turn: tuple[Text, Tokens, Text]) -> tuple[Span, Tokens]:
            prompt = when(turn[0].length > 0, self.prompt(codec, history, turn[0]))
            return self.remember(codec, history, PastTurn(turn[0], prompt, *turn[1:])), prompt

        size = TurnSize(messages.capacity, replies.capacity, actions.capacity)
        by_turn = jax.tree.map(lambda x: x.swapaxes(0, 1), (messages, replies, actions))
        _, found = jax.lax.scan(
            add_turn, self.no_history(codec, len(messages.length), size), by_turn
        )
        return jax.tree.map(lambda x: x.swapaxes(0, 1), found)


@dataclass(frozen=True)
class ChatWindow(Context):
    """`limited_multi_turn`: the last few turns as chat messages. The history has their ids."""

    windowed = True

    def no_history(self, codec: Codec, rows: int, size: TurnSize) -> Span:
        return _blank((rows, self.turns - 1), _as_chat_turn(codec, size), jnp.int32)

    def prompt(
        self, codec: Codec, history: Span, message: Text, ids: Tokens | None = None
    ) -> Tokens:
        return concatenate([*_earlier(history), frame_message(codec, message, ids)])

    def remember(self, codec: Codec, history: Span, turn: PastTurn) -> Span:
        own = cut(turn.prompt, history.length.sum(-1), turn.prompt.length)
        return _pushed(history, concatenate([own, turn.reply, close_reply(codec, turn.reply)]))


@dataclass(frozen=True)
class PinnedWindow(ChatWindow):
    """The chat format's window: the first prompt, which has the task, and the last few exchanges.

    An exchange is a reply and the message that answers it, so a result never loses its call.
    The history has the first prompt, and then replies and messages in turns.
    """

    pins = True

    def no_history(self, codec: Codec, rows: int, size: TurnSize) -> Span:
        return _blank((rows, 2 * (self.turns - 1)), _as_chat_turn(codec, size), jnp.int32)

    def remember(self, codec: Codec, history: Span, turn: PastTurn) -> Span:
        own = cut(turn.prompt, history.length.sum(-1), turn.prompt.length, history.capacity)
        first, later = (
            jax.tree.map(lambda x, at=at: x[:, at], history) for at in (0, slice(1, None))
        )
        opens = first.length == 0
        first = concatenate([first, when(opens, own)], history.capacity)
        reply = concatenate([turn.reply, close_reply(codec, turn.reply)])
        later = _pushed(_pushed(later, when(~opens, own)), reply)
        return jax.tree.map(lambda x, xs: jnp.concatenate([x[:, None], xs], 1), first, later)

    def chat(self, past: Sequence[Exchange], latest: list[Message]) -> list[Message]:
        if len(past) < self.turns:
            return super().chat(past, latest)
        oldest, *others = past[1 - self.turns :]
        return super().chat([oldest._replace(messages=past[0].messages), *others], latest)


@dataclass(frozen=True)
class TextWindow(Context):
    """`single_turn`: one user message, with the last few states and the actions that ran."""

    windowed = True

    def no_history(self, codec: Codec, rows: int, size: TurnSize) -> Span:
        return _blank((rows, self.turns - 1), _as_text_turn(size), jnp.uint8)

    def prompt(
        self, codec: Codec, history: Span, message: Text, ids: Tokens | None = None
    ) -> Tokens:
        return frame_message(codec, concatenate([*_earlier(history), message]))

    def remember(self, codec: Codec, history: Span, turn: PastTurn) -> Span:
        nothing = when(turn.actions.length == 0, literal(NO_ACTION))
        return _pushed(history, join(turn.message, PLAYED, turn.actions, nothing, END_OF_TURN))

    def chat(self, past: Sequence[Exchange], latest: list[Message]) -> list[Message]:
        earlier = (
            shown(turn.messages) + PLAYED + (turn.actions or NO_ACTION) + END_OF_TURN
            for turn in past[max(0, len(past) + 1 - self.turns) :]
        )
        return [{"role": "user", "content": "".join(earlier) + shown(latest)}]

    def most_tokens(self, codec: Codec, size: TurnSize) -> int:
        current = size.message + codec.before_reply.capacity + size.reply
        return (self.turns - 1) * _as_text_turn(size) + current


def context_for(mode: str, window: int, max_turns: int, is_chat: bool = False) -> Context:
    """For `rollout.context_mode` and `rollout.window`. One that forgets nothing is `full`."""
    if not has_window(mode, window, max_turns):
        return Context(max_turns)
    if is_chat:
        return PinnedWindow(min(max(window, 1) + 1, max(max_turns, 2)))
    kind = {"limited_multi_turn": ChatWindow, "single_turn": TextWindow}[mode]
    return kind(min(max(window, 1), max_turns))


def frame_message(codec: Codec, message: Text, ids: Tokens | None = None) -> Tokens:
    """A user message, with the chat markers that lead from it to the reply."""
    return frame_ids(codec, ids or codec.encode(message))


def frame_ids(codec: Codec, message: Tokens) -> Tokens:
    """The same for a message that is already encoded."""
    return concatenate([message, codec.before_reply])


def close_reply(codec: Codec, reply: Tokens) -> Tokens:
    """The chat markers from a reply to the next message, less an end of turn that it has."""
    closing = cut(codec.after_reply, _ends_of_turn(codec, reply), codec.after_reply.length)
    return when(reply.length > 0, closing)


def without_end_of_turn(codec: Codec, reply: Tokens) -> Tokens:
    """The reply, less the end-of-turn token if the model sampled one."""
    return cut(reply, 0, reply.length - _ends_of_turn(codec, reply))


def _as_chat_turn(codec: Codec, size: TurnSize) -> int:
    return size.message + codec.before_reply.capacity + size.reply + codec.after_reply.capacity


def _as_text_turn(size: TurnSize) -> int:
    return size.message + len(PLAYED) + max(size.actions, len(NO_ACTION)) + len(END_OF_TURN)


def _blank(shape: tuple[int, ...], capacity: int, dtype: type) -> Span:
    return Span(jnp.zeros((*shape, capacity), dtype), jnp.zeros(shape, jnp.int32))


def _earlier(history: Span) -> list[Span]:
    return [flatten(history)] if history.length.size else []


def _pushed(history: Span, turn: Span) -> Span:
    """With `turn` as the newest, and without the oldest."""

    def push(earlier: Array, newest: Array) -> Array:
        return jnp.concatenate([earlier, newest[:, None]], 1)[:, 1:]

    return jax.tree.map(push, history, resize(turn, history.capacity))


def _ends_of_turn(codec: Codec, reply: Tokens) -> Array:
    last = cut(reply, jnp.maximum(reply.length - 1, 0), reply.length, 1).data[..., 0]
    return codec.is_end[last].astype(jnp.int32)
