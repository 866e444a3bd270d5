"""The ids of a chat that is given as text, such as a user's own or a transcript.

They are made of the same pieces as in a rollout, since a template may rewrite earlier replies.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ragen_jax.errors import InputError
from ragen_jax.text import chat
from ragen_jax.text.codec import in_message
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import Message, Preamble, as_reply_text, parsed
from ragen_jax.text.parse import THINK, opening_tag
from ragen_jax.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    """Some ids of a chat."""

    ids: list[int]
    reply: Message | None = None  # that they are, through its end of turn; else they are only read


def joined(pieces: Iterator[Piece]) -> list[int]:
    """The ids alone."""
    return [id_ for piece in pieces for id_ in piece.ids]


class TaggedChats:
    """RAGEN's format, in which a reply's opening tag is forced, and so is part of the prompt."""

    def __init__(self, tokenizer: Tokenizer, enable_think: bool) -> None:
        self._tokenizer, self._thinks, self._tag = (
            tokenizer,
            enable_think,
            opening_tag(enable_think),
        )
        self._before = chat.before_reply_ids(tokenizer, enable_think)
        self._after, self._prefixes = chat.after_reply_ids(tokenizer), dict[str, list[int]]()

    def fits(self, messages: Sequence[Message]) -> bool:
        """Whether a chat that ends with a reply was written in this format."""
        replies = messages[2::2]
        tagged = all(
            x["content"].startswith(self._tag) and not x.get("tool_calls") for x in replies
        )
        return tagged and _take_turns(messages[:-1])

    def pieces(self, messages: Sequence[Message]) -> Iterator[Piece]:
        """Up to the next reply, or through the last one if the chat ends with that."""
        if not _take_turns(messages) and not self.fits(messages):
            raise InputError(
                f"The roles are {[x.get('role') for x in messages]}, but must be system, and then "
                "user and assistant in turns, ending with user."
            )
        if (system := messages[0]["content"]) not in self._prefixes:
            self._prefixes[system] = chat.system_prefix_ids(self._tokenizer, system, self._thinks)
        before = self._prefixes[system]
        for asked, reply in itertools.zip_longest(messages[1::2], messages[2::2]):
            yield Piece(before + in_message(self._tokenizer, asked["content"]) + self._before)
            if reply:
                ids = in_message(self._tokenizer, reply["content"].removeprefix(self._tag))
                yield Piece(ids + self._after[:1], reply)
            before = self._after[1:]


def _take_turns(messages: Sequence[Message]) -> bool:
    turns = ["user", "assistant"] * (len(messages) // 2 - 1)
    return [x.get("role") for x in messages] == ["system", *turns, "user"]


class PlainChats:
    """The chat format, in which the model's template lays out every message."""

    def __init__(self, encoder: ChatEncoder, *, sampled: bool = False) -> None:
        """Replies that this model has `sampled` are in its own syntax already, and are kept."""
        self._encoder, self._checked, self._sampled = encoder, set[str](), sampled
        asked = encoder.render([{"role": "user", "content": chat.USER_MARK}], Preamble())
        self._opened = THINK * asked.rstrip().endswith(THINK)  # by the template itself

    def pieces(self, messages: Sequence[Message], tools: Sequence[dict] = ()) -> Iterator[Piece]:
        """Up to the next reply, or through the last one. One before any question is only read."""
        roles = [x["role"] for x in messages]
        if "user" not in roles:
            raise InputError("A chat must have a user's message.")
        if tools and repr(tools) not in self._checked:
            self._encoder.prefix(Preamble(tools=tools))  # it refuses a template that hides them
            self._checked.add(repr(tools))
        replies = [at for at in range(roles.index("user"), len(roles)) if roles[at] == "assistant"]
        ends = [*replies, len(messages)]
        yield Piece(self._encoder.opening(messages[: ends[0]], Preamble(tools=tools)))
        for at, end in itertools.pairwise(ends):
            yield Piece(self._reply_ids(messages[at]), messages[at])
            if at + 1 < len(messages):
                yield Piece(self._encoder.later(messages[at + 1 : end]))

    def _reply_ids(self, message: Message) -> list[int]:
        if self._sampled:
            return self._encoder.written({"content": message["content"]})
        text = as_reply_text(message)
        if not (calls := parsed(text).get("tool_calls")):
            if self._opened and text.startswith(self._opened):
                text = text.removeprefix(self._opened).lstrip()
            return self._encoder.written({"content": text})
        ids = self._encoder.reply(text)
        if calls[0]["function"]["name"] not in self._encoder.tokenizer.decode(ids):
            raise InputError(
                "The model's chat template does not show tool calls. Set "
                "model.chat_template=tools for one that does, or give it a file of your own."
            )
        return ids
