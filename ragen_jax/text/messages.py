"""Chat messages and tool calls as plain data. An episode's process imports this, and no JAX."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ragen_jax.errors import InputError
from ragen_jax.names import CALL, END_CALL, END_THINK, THINK

Message = dict[str, Any]  # with `role` and `content`, as transformers has them
ROLES = ("system", "user", "assistant", "tool")

_MALFORMED = 'a call must be one JSON object, as in {"name": "tool", "%s": {"x": 1}}'
_JSON = json.JSONDecoder(strict=False)  # models write real line breaks inside code
_TAG = re.compile(f"(?={CALL}|{END_CALL}|{END_THINK})<")  # within a call, it would end it
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class Preamble(NamedTuple):
    """What all chats of one environment begin with."""

    system: str | None = ""  # None if each chat brings its own
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas


class Call(NamedTuple):
    """A tool call. One that cannot be read has only its text, and says what is wrong with it."""

    text: str
    name: str = ""
    arguments: Mapping[str, Any] = {}
    fault: str = ""


def pack(messages: Sequence[Message], preamble: Preamble | None = None) -> str:
    """What an environment says in one turn, as the text that crosses the `VectorEnv` seam.

    The first turn has its `preamble`. No content can pass for another role, since this is JSON.
    """
    text = json.dumps([messages, preamble], ensure_ascii=False)
    return text.encode(errors="replace").decode()


def unpack(text: str) -> tuple[list[Message], Preamble | None]:
    """The inverse of `pack`. A text that was cut short has no messages."""
    try:
        messages, preamble = json.loads(text)
    except json.JSONDecodeError:
        return [], None
    return messages, preamble and Preamble(*preamble)


def as_messages(value: Any, name: str) -> list[Message]:
    """Checked, and with each content as text. An error calls them by this `name`."""
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list of messages, and is {value!r:.60}")
    messages = []
    for given in value:
        if not isinstance(given, Mapping) or given.get("role") not in ROLES:
            roles = ", ".join(ROLES)
            raise InputError(f"{name} has {given!r:.60}, which is no message with a role ({roles})")
        message = {key: x for key, x in given.items() if x is not None}  # as tables fill gaps
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InputError(f"{name} has the content {content!r:.60}, and only text can be read")
        messages.append(message | {"content": content})
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def shown(messages: Sequence[Message]) -> str:
    """All but a system prompt, as one text for a person to read."""
    labels = {"user": "", "assistant": "assistant: "}
    return "\n".join(
        labels.get(x["role"], f"{x.get('name') or x['role']} returned: ") + x["content"]
        for x in messages
        if x["role"] != "system"
    )


def with_text_added(messages: Sequence[Message], text: str) -> list[Message]:
    """At the end of the last message if that is a user's, and otherwise as a new one."""
    if not messages or messages[-1]["role"] != "user":
        messages = [*messages, {"role": "user", "content": ""}]
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]


def split_reasoning(reply: str) -> tuple[str, str]:
    """The think block's text, and the rest. A template may have opened the block already."""
    reasoning, closed, rest = reply.partition(END_THINK)
    if not closed and not reply.lstrip().startswith(THINK):
        return "", reply
    return reasoning.lstrip().removeprefix(THINK), rest


def read_calls(answer: str) -> tuple[str, list[Call]]:
    """The text beside the calls, and the calls: Qwen's in tags, or Llama 3's bare objects."""
    content, *tagged = answer.split(CALL)
    calls = []
    for part in tagged:
        text, closed, after = part.partition(END_CALL)
        found = _read_objects(text.strip(), "arguments")
        whole = closed and len(found) == 1
        calls.append(found[0] if whole else Call(text.strip(), fault=_MALFORMED % "arguments"))
        content += after
    text = content.strip()
    if not calls and text.startswith("{") and '"name"' in text and '"parameters"' in text:
        return "", _read_objects(text, "parameters")
    return text, calls


def _read_objects(text: str, key: str) -> list[Call]:
    calls, start = [], 0
    while start < len(text):
        try:
            found, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError):
            found, end = None, len(text)
        name, arguments = map(found.get, ("name", key), ("", {})) if type(found) is dict else (0, 0)
        # Arguments under another key would be lost, and the tool run with its defaults.
        if name and isinstance(name, str) and isinstance(arguments, dict) and _has(found, key):
            calls.append(Call(text[start:end], name, arguments))
        else:
            calls.append(Call(text[start:end], fault=_MALFORMED % key))
        start = _BETWEEN_CALLS.match(text, end).end()  # type: ignore[union-attr]
    return calls


def _has(call: dict[str, Any], key: str) -> bool:
    return key in call or not any(isinstance(x, dict) and x for x in call.values())


def write_call(name: str, arguments: Mapping[str, Any] | str) -> str:
    """A call that `read_calls` reads. An API gives `arguments` as text, which may be no JSON."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {text}}}'
    return "\n".join([CALL, _TAG.sub(r"\\u003c", call), END_CALL])


def as_reply_text(message: Message, with_reasoning: bool = True) -> str:
    """The inverse of `parsed`: an assistant's message as a local model would have written it."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    try:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [write_call(x["name"], x.get("arguments") or {}) for x in functions]
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"tool_calls is {message['tool_calls']!r:.80}, but each call must have a function "
            "with a name and arguments"
        ) from error
    text = "\n".join(filter(None, [message["content"], *calls]))
    if with_reasoning and reasoning and END_THINK not in text:
        return f"{THINK}{reasoning}{END_THINK}{text}"
    return text


def parsed(reply: str) -> Message:
    """A reply as transformers parses one: with `reasoning_content` and `tool_calls` apart."""
    reasoning, answer = split_reasoning(reply)
    content, calls = read_calls(answer)
    if any(call.fault for call in calls):
        return {"role": "assistant", "content": reply}
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    parts = {
        "reasoning_content": reasoning.strip(),
        "tool_calls": [{"type": "function", "function": function} for function in functions],
    }
    return {"role": "assistant", "content": content} | {k: x for k, x in parts.items() if x}
