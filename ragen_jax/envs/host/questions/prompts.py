"""A row of the type `questions`: its prompt, and its other columns."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ragen_jax.envs.host.rows import Row, as_text
from ragen_jax.envs.host.store import store_folder
from ragen_jax.errors import InputError
from ragen_jax.files import write_text
from ragen_jax.text.messages import Message, as_messages

EMPTY_PROMPT = [{"role": "user", "content": ""}]  # for an environment's `reset` to add to


class Question(NamedTuple):
    name: str
    question: str  # all but a system prompt
    context: str  # a digest of whatever else makes the task
    prompt: str | list[Message]
    columns: dict[str, Any]

    @property
    def messages(self) -> list[Message]:
        is_text = isinstance(self.prompt, str)
        return [{"role": "user", "content": self.prompt}] if is_text else list(self.prompt)  # type: ignore[arg-type]


def read_question(row: Row, column: str, has_environment: bool) -> Question:
    """An environment may make a task of any column, so then all but the id tell tasks apart."""
    prompt: str | list[Message]
    if has_environment and row.fields and row.value(column) is None:
        prompt = EMPTY_PROMPT
    elif isinstance(row.value(row.which(column)), list):
        prompt = _read_messages(row, column)
    else:
        prompt = row.text(column)
    columns = {name: row.value(name) for name in sorted(row.fields) if name != "prompt"}
    name = _digest(prompt, columns) if row.value("id") is None else str(as_text(row.value("id")))
    messages = (task := Question(name, "", "", prompt, columns)).messages
    said = "\n".join(x["content"] for x in messages if x["role"] != "system")
    rest = {k: x for k, x in columns.items() if has_environment and k not in ("id", column)}
    system = [x["content"] for x in messages if x["role"] == "system"]
    return task._replace(question=said, context=_digest(system, rest))


def _digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _read_messages(row: Row, column: str) -> list[Message]:
    try:
        messages = as_messages(row.get(column, list), "it")
    except InputError as error:
        raise row.fault(column, f"cannot be used: {error}") from error
    messages = [x for x in messages if x["content"] or x["role"] != "system"]
    roles = [message["role"] for message in messages]
    turns = roles[roles[:1] == ["system"] :]
    if turns[:1] != ["user"] or "system" in turns or turns[-1] == "assistant":
        expected = "any system prompt, then a user's message, and no assistant's at the end"
        raise row.fault(column, f"has the roles {', '.join(roles):.80}, and must have {expected}")
    return messages


def saved_rows(rows: Iterable[Any]) -> str:
    """The path of a file that holds a program's rows, so that a run can be opened without it."""
    lines = []
    for number, row in enumerate(rows):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"it is {row!r:.60}, and not a dict of columns")
            lines.append(json.dumps(dict(row), default=_as_plain) + "\n")
        except (TypeError, ValueError) as error:
            raise InputError(f"Row {number} of the data cannot be used: {error}.") from error
    text = "".join(lines)
    path = store_folder() / "rows" / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.jsonl"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_text(path, text)
    return str(path)


def _as_plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as NumPy's arrays and numbers do
        raise TypeError(f"JSON cannot hold {value!r:.60}")
    return value.tolist()
