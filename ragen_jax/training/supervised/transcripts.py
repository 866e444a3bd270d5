"""Reads transcripts, from a rollout file or from plain `messages`, and chooses those to imitate."""

import collections
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import LEFT_OUT
from ragen_jax.evaluation.rollout_files import Line, read_lines
from ragen_jax.reading import parse_json
from ragen_jax.text.messages import Message, as_messages, shown

# Why a transcript is not used: its metric, and what is printed.
REASONS = {
    "filtered": "do not pass warm_start.filter",
    "incomplete": "have a reply that was cut, or ended on a failure",
    "validation_level": "are on levels for validation",
    "no_reply": "have no reply to learn from",
    "too_long": "are over rollout.max_context",
}


class Transcript(NamedTuple):
    """One chat, which ends with a reply. A reply with a `weight` of 0 is only read."""

    place: str  # in the file, for errors
    messages: list[Message]
    tools: list[dict[str, Any]]
    actions: list[str] | None  # that each of its last replies ran, if the file says
    start: str  # its level's hash, or else its first message


class Filter(NamedTuple):
    """Which transcripts are wanted."""

    name: str  # `warm_start.filter`
    min_reward: float
    barred: Collection[str] = ()  # the hashes and first messages of validation levels
    barred_tags: Collection[str] = ()  # of which no episode of the validation split is wanted


def read_transcripts(
    path: Path, wanted: Filter, separator: str, unused: collections.Counter[str]
) -> Iterator[Transcript]:
    """Those that are not wanted are counted in `unused`, by their reason."""
    for place, line in read_lines(path):
        # Half an emoji, as a cut text may end with, cannot be tokenized.
        line = json.loads(json.dumps(line, ensure_ascii=False).encode(errors="replace"))
        try:
            metadata = line["metadata"] if isinstance(line.get("metadata"), dict) else {}
            transcript = _read(place, line, metadata, separator)
            reason = _reason_against(transcript, line | metadata, wanted)
        except InputError as error:
            raise InputError(f"{place}: {str(error).removesuffix('.')}.") from error
        if reason:
            unused[reason] += 1
        else:
            yield transcript


def _read(place: str, line: Line, metadata: Line, separator: str) -> Transcript:
    if "messages" not in line:
        raise InputError(f"a transcript needs `messages`, and this has {list(line)!r:.80}")
    messages, actions = as_messages(line["messages"], "messages"), _actions(metadata, separator)
    replies = [x for x in messages if x["role"] == "assistant"]
    if any("function_call" in x for x in replies):
        raise InputError("a reply has the former `function_call`. Write it as `tool_calls`")
    if odd := [x["weight"] for x in replies if x.get("weight", 1) not in (0, 1)]:
        raise InputError(f"a reply's weight is {odd[0]!r:.40}, but must be 0 or 1")
    given = [] if actions is None else replies[: max(0, len(replies) - len(actions))]
    for reply in given:  # a prompt's own examples
        reply["weight"] = 0
    roles = [x["role"] for x in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    taught = [
        at
        for at in range(asked, len(roles))
        if roles[at] == "assistant" and is_taught(messages[at])
    ]
    start = metadata.get("start") or shown(messages[: taught[0] if taught else 0])
    whole = messages[: taught[-1] + 1] if taught else []
    return Transcript(place, whole, _tools(line), actions, str(start))


def is_taught(reply: Message) -> bool:
    """Whether the loss is taken on its tokens."""
    return bool(reply.get("weight", 1))


def _tools(line: Line) -> list[dict[str, Any]]:
    tools = line.get("tools") or []
    tools = parse_json(tools, "tools", 1) if isinstance(tools, str) else tools  # as tables have it
    if not isinstance(tools, list) or not all(isinstance(x, dict) for x in tools):
        raise InputError(f"tools is {tools!r:.60}, but must be a list of JSON schemas")
    return tools


def _actions(metadata: Line, separator: str) -> list[str] | None:
    """None unless the line is from one of our rollout files."""
    try:
        return [f" {separator} ".join(turn["actions"]) for turn in metadata["turns"]]
    except (LookupError, TypeError):
        return None


def _reason_against(transcript: Transcript, facts: Line, wanted: Filter) -> str | None:
    if any(map(facts.get, (*LEFT_OUT, "cut_replies"))):
        return "incomplete"
    if wanted.name != "all":
        field = {"success": "success", "reward": "total_reward"}[wanted.name]
        if not isinstance(value := facts.get(field), int | float):
            raise InputError(
                f"warm_start.filter={wanted.name} needs metadata.{field}, which is {value!r:.40}"
            )
        if not (value >= wanted.min_reward if wanted.name == "reward" else value):
            return "filtered"
    if not transcript.messages:
        return "no_reply"
    is_marked = facts.get("split") == "val" and str(facts.get("tag")) in wanted.barred_tags
    return "validation_level" if is_marked or transcript.start in wanted.barred else None
