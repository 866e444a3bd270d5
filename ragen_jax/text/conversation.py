"""The chat format's ids: messages of any role, as the model's own template lays them out.

Earlier turns are never rendered again. A turn's ids are what the template puts between the end
of one reply and the start of the next.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ragen_jax.errors import InputError
from ragen_jax.names import CALL, END_THINK, THINK
from ragen_jax.text import chat
from ragen_jax.text.messages import (
    Message,
    Preamble,
    as_reply_text,
    parsed,
    unpack,
    with_text_added,
    write_call,
)
from ragen_jax.text.tokenizer import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter, at which a text is cut before it is encoded
_OPEN_END = "\ufdd1"  # another, at which it ends
_ASKED = {"role": "user", "content": chat.USER_MARK}


@dataclass(frozen=True)
class ChatEncoder:
    """It runs on the host. `thinks` is the template's `enable_thinking`."""

    tokenizer: Tokenizer
    thinks: bool
    open_ended: bool = False  # a turn stops inside a user's message, so that more can be added

    def prefix(self, preamble: Preamble) -> list[int]:
        """The ids that every chat with this preamble begins with."""
        systems = ["", "A", "1"] if preamble.system is None else [preamble.system]
        heads = [[{"role": "system", "content": x}] if x else [] for x in systems]
        chats = [[*head, {"role": "user", "content": text}] for head in heads for text in "A1"]
        if preamble.tools and self.render(chats[0], preamble) == self.render(chats[0], Preamble()):
            raise InputError(
                "The model's chat template does not show tools. Set model.chat_template=tools for "
                "one that does, or give it a file of your own."
            )
        each = [self._encode(self.render(messages, preamble)) for messages in chats]
        common = each[0][: shared_length(each)]
        # The last token may merge with a message's first characters.
        last = self._added.get(common[-1]) if common else None
        return common if last and not last.content.isspace() else common[:-1]

    def opening(self, messages: Sequence[Message], preamble: Preamble) -> list[int]:
        """From the start of the chat to its first reply."""
        return self._encode(self.render(messages, preamble))

    def later(self, messages: Sequence[Message]) -> list[int]:
        """From after a reply's end-of-turn token to the next reply."""
        return self._encode(self.render(messages, None))[1:]

    def turn(self, packed: str, most: int) -> list[int]:
        """Of what `pack` gave, less the `prefix`. One that was cut short fills the `most` ids."""
        messages, preamble = unpack(packed)
        if self.open_ended:
            messages = with_text_added(messages, _OPEN_END)
        elif not messages:
            return [self.end] * most
        if not preamble:
            return self.later(messages)[:most]
        ids, prefix = self.opening(messages, preamble), self._prefix_of(preamble)
        if ids[: len(prefix)] != prefix:
            raise InputError(
                f"The chat template does not begin {messages!r:.200} as it begins other chats. "
                "After any system prompt, a chat must start with a user's message."
            )
        return ids[len(prefix) :][:most]

    def reply(self, text: str) -> list[int]:
        """A demonstration as the model would sample it, with any calls in its own syntax."""
        message = parsed(text)
        return self.written(message if "tool_calls" in message else {"content": text})

    def written(self, message: Message) -> list[int]:
        """An assistant's message, through its end-of-turn token."""
        if not (message := self._with_visible_calls(message)).get("tool_calls"):
            return [*self.tokenizer.encode_plain(message["content"]), self.end]
        before = self.render([_ASKED], Preamble())
        whole = self._rendered([_ASKED, self._defused(message)], add_generation_prompt=False)
        ids = self._encode(whole[shared_length([before, whole]) :])
        return [*ids[: ids.index(self.end) if self.end in ids else None], self.end]

    def render(self, messages: Sequence[Message], preamble: Preamble | None) -> str:
        """The text of `opening`, or without a preamble that of `later`."""
        messages = list(map(self._with_visible_calls, self._defused(messages)))
        if preamble:
            if not self._has_system_role:
                messages = _without_system(messages)
            return self._rendered(messages, tools=list(preamble.tools) or None)
        # The reply has no think block and is not the last message, so no template rewrites it.
        answered = [_ASKED, {"role": "assistant", "content": chat.REPLY_MARK}]
        return self._rendered([*answered, *messages]).partition(chat.REPLY_MARK)[2].lstrip()

    @functools.cached_property
    def end(self) -> int:
        """The token that ends a reply."""
        return chat.after_reply_ids(self.tokenizer)[0]

    def _rendered(self, messages: Sequence[Message], **options: Any) -> str:
        options = {"add_generation_prompt": True, "enable_thinking": self.thinks} | options
        return self.tokenizer.render_chat(messages, **options)

    def _with_visible_calls(self, message: Message) -> Message:
        """SmolLM3's template leaves `tool_calls` out, and expects them as text in the content."""
        if not message.get("tool_calls") or not self._takes_calls_as_text:
            return message
        text = as_reply_text(message, with_reasoning=False)
        if reasoning := message.get("reasoning_content"):
            text = f"{THINK}\n{reasoning}\n{END_THINK}\n{text}"
        return {"role": "assistant", "content": text}

    def _defused(self, value: Any) -> Any:
        """With a break inside each control token, so that it is encoded as the text that it is."""
        if isinstance(value, str):
            return self._control.sub(rf"\1{_BREAK}", value)
        if isinstance(value, dict):
            return {self._defused(key): self._defused(x) for key, x in value.items()}
        return list(map(self._defused, value)) if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> list[int]:
        if self.open_ended and _OPEN_END in text:
            text = text.rpartition(_OPEN_END)[0]
        return [id_ for piece in text.split(_BREAK) for id_ in self.tokenizer.encode(piece)]

    def _prefix_of(self, preamble: Preamble) -> list[int]:
        if (name := repr(preamble)) not in self._prefixes:
            self._prefixes[name] = self.prefix(preamble)
        return self._prefixes[name]

    @functools.cached_property
    def _prefixes(self) -> dict[str, list[int]]:
        return {}

    @functools.cached_property
    def _added(self) -> dict[int, Any]:
        return self.tokenizer.backend.get_added_tokens_decoder()

    @functools.cached_property
    def _control(self) -> re.Pattern[str]:
        """Tags such as Qwen's <tool_response> steer a model too, though they are not special.

        Gemma's <table> does not: it is in the vocabulary proper, and the template never writes it.
        """
        model = self.tokenizer.backend.model
        template = self.tokenizer.settings.get("chat_template") or ""

        def is_tag(text: str) -> bool:
            return text[0] in "<[" and (model.token_to_id(text) is None or text in template)

        tokens = [x.content for x in self._added.values() if x.special or is_tag(x.content)]
        return re.compile(f"(?={'|'.join(map(re.escape, tokens))})(.)", re.DOTALL)

    @functools.cached_property
    def _takes_calls_as_text(self) -> bool:
        """Whether the template asks for calls in tags, and does not write them itself."""
        if CALL not in (self.tokenizer.settings.get("chat_template") or ""):
            return False
        reply = parsed(write_call(chat.REPLY_MARK, {}))
        return chat.REPLY_MARK not in self._rendered([_ASKED, reply], add_generation_prompt=False)

    @functools.cached_property
    def _has_system_role(self) -> bool:
        return chat.has_system_role(self.tokenizer)


def shared_length(sequences: Sequence[Sequence]) -> int:
    """How many first items all of them have in common."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, x in columns if len(set(x)) > 1), min(map(len, sequences)))


def _without_system(messages: Sequence[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system" or not rest:
        return [first, *rest]
    return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
