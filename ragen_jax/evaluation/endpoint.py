"""A model behind an OpenAI-compatible endpoint, asked through the official client."""

import collections
import contextlib
import itertools
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.envs.host.secrets import masked
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.errors import InputError, first_line, needs_extra
from ragen_jax.evaluation.agents import TOKEN_COUNTS, Prompt, as_answer
from ragen_jax.evaluation.journal import Journal
from ragen_jax.evaluation.text_agent import Answer
from ragen_jax.text.messages import Message, as_reply_text, parsed, shown

_OF_EVERY_REQUEST = (401, 402, 404, 405)  # the key, the account, the address or the model
_OF_ONE_REQUEST = (400, 403, 413, 422)  # such as a chat that is too long, or is moderated
_OF_LENGTH = (400, 413)
_MOST_IN_A_ROW = 16  # failures, before the server counts as gone


class Endpoint(contextlib.AbstractContextManager["Endpoint"]):
    """Leaving it waits for the requests that are under way, so that their replies are kept."""

    def __init__(self, config: ConfigDict, journal: Journal) -> None:
        with needs_extra("api"):
            import openai
        self._openai, self._api, self._journal = openai, config.api, journal
        self._key, self._options = _read_key(config.api.key_variable), _options(config)
        self._client = openai.OpenAI(
            base_url=config.api.url,
            api_key=self._key or "none",  # a local server needs none, but the client does
            max_retries=config.api.retries,
            timeout=config.api.timeout,
        )
        self._pool, self._lock = ThreadPoolExecutor(config.api.concurrency), threading.Lock()
        self._in_a_row, self._fatal = 0, ""
        self.answered, self.tokens = 0, collections.Counter[str]()
        self.failures = collections.Counter[str]()  # by cause

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._client.close()

    def answer(self, prompts: list[Prompt], envs: VectorEnv) -> list[Answer | None]:
        """None for a request that failed after all its retries."""
        answers = list(self._pool.map(lambda prompt: self._answer(prompt, envs), prompts))
        if self.failures and not self.answered:
            self._fatal = self._fatal or self.failures.most_common(1)[0][0]
        if self._fatal:
            kept = " The same command goes on from the replies so far." * bool(self.answered)
            raise InputError(f"{self._api.model} at {self._api.url} fails: {self._fatal}{kept}")
        return answers

    def _answer(self, prompt: Prompt, envs: VectorEnv) -> Answer | None:
        body = {"model": self._api.model, "messages": as_openai(prompt.chat)}
        body |= {"tools": prompt.tools} if prompt.tools else {}
        request = prompt.place, body, self._options
        if self._fatal:
            return None
        try:
            reply = (kept := self._journal.get(request)) or self._request(body)
            answer = as_answer(reply["message"], envs)
        except (self._openai.OpenAIError, ValueError) as error:
            if prompt.max_tokens and getattr(error, "status_code", 0) in _OF_LENGTH:
                return Answer("", no_room=True)  # so that it is asked again with a shorter record
            self._note_failure(error)
            return None
        if not kept:
            self._journal.add(request, reply)
        with self._lock:
            self.answered, self._in_a_row = self.answered + 1, 0
            self.tokens.update(reply["tokens"])
        return answer._replace(cut=reply["cut"], tokens=reply["tokens"])

    def _request(self, body: dict[str, Any]) -> dict[str, Any]:
        create = self._client.chat.completions.with_raw_response.create
        text = create(**body, extra_body=self._options).text
        try:
            # Half a surrogate pair could not be sent back.
            found = json.loads(
                json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
            )
            choice, usage = found["choices"][0], found.get("usage") or {}
            reason, message = choice.get("finish_reason"), dict(choice["message"])
            tokens = {name: int(usage[name]) for name in TOKEN_COUNTS if usage.get(name)}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"its answer is no chat completion: {self._safe(text)!r}") from error
        if reason in ("error", "content_filter"):
            raise ValueError(f"its answer has the finish_reason {reason}")
        return {"message": message, "cut": reason == "length", "tokens": tokens}

    def _note_failure(self, error: Exception) -> None:
        status, cause = 0, self._safe(str(error))
        if isinstance(error, self._openai.APIStatusError):
            status = error.status_code
            cause = self._safe(f"status {status}, {' '.join(str(error.body or '').split())}")
        if status == 401:
            state = "is refused" if self._key else "is not set"
            cause += f" The key in the variable {self._api.key_variable} {state}."
        with self._lock:
            self.failures[cause] += 1
            self._in_a_row += status not in _OF_ONE_REQUEST
            if status in _OF_EVERY_REQUEST or self._in_a_row >= _MOST_IN_A_ROW:
                self._fatal = cause

    def _safe(self, text: str) -> str:
        """A server may quote the key back."""
        return first_line(ValueError(masked(text, filter(None, [self._key]))))


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The variable {variable} holds characters that no API key has.")
    return key


def _options(config: ConfigDict) -> dict[str, Any]:
    """What a request says besides its chat. A null in `api.options` takes a field out."""
    settings, given = config.eval, json.loads(config.api.options or "{}")
    own = {
        "temperature": settings.temperature,
        "top_p": settings.top_p if settings.top_p < 1 else None,
        "top_k": settings.top_k or None,
        "max_tokens": None if "max_completion_tokens" in given else config.api.max_tokens or None,
    }
    return {name: x for name, x in (own | given).items() if x is not None}


def as_openai(chat: Sequence[Message]) -> list[Message]:
    """With an id on each call and on its result. What cannot be paired so becomes plain text."""
    messages, ids = [], list[str]()
    for at, message in enumerate(chat):
        if message["role"] == "assistant":
            results = len(list(itertools.takewhile(lambda x: x["role"] == "tool", chat[at + 1 :])))
            text = as_reply_text(message, with_reasoning=False)
            calls = parsed(text).get("tool_calls", [])
            if not calls or len(calls) != results:
                message = {"role": "assistant", "content": text}
            else:
                message = message if "tool_calls" in message else parsed(text)
                numbered = enumerate(message["tool_calls"], 1000 * at)
                message = message | {"tool_calls": [_as_call(*pair) for pair in numbered]}
            ids = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and ids:
            message = {"role": "tool", "tool_call_id": ids.pop(0), "content": message["content"]}
        elif message["role"] == "tool":
            message = {"role": "user", "content": shown([message])}
        messages.append(message)
    return messages


def _as_call(number: int, call: dict[str, Any]) -> dict[str, Any]:
    function = dict(call["function"])
    if not isinstance(arguments := function.get("arguments") or {}, str):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return call | {"id": call.get("id") or f"{number:09}", "type": "function", "function": function}
