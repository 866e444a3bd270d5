"""Python functions as tools: their schemas, and running the calls of a reply."""

import asyncio
import collections
import contextlib
import inspect
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ragen_jax.errors import InputError
from ragen_jax.text.messages import Call, Message

COUNTS = ("calls", "malformed", "unknown", "errors", "timeouts")
_REPEAT = 0.2  # seconds between interruptions


class _OutOfTime(BaseException):
    """Not an `Exception`, which a tool may catch."""


def schema_of(tool: Callable) -> dict[str, Any]:
    """From its type hints and its Google-style docstring, as transformers makes it."""
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # of two types of its own, or of a hint that cannot be evaluated
        raise InputError(
            f"the tool {getattr(tool, '__name__', tool)} needs a type hint for each argument, and "
            f"a docstring that describes each under `Args:`. {error}"
        ) from error


def schemas_of(tools: Sequence[Callable]) -> tuple[dict[str, Any], ...]:
    """In a process of its own: with transformers imported, every later fork would be slower."""
    names = [getattr(tool, "__name__", "") for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tools are named {twice[0]}.")
    if not tools:
        return ()
    ours, theirs = multiprocessing.Pipe()

    def describe() -> None:
        try:
            theirs.send(tuple(map(schema_of, tools)))
        except InputError as error:
            theirs.send(error)

    (process := multiprocessing.get_context("fork").Process(target=describe)).start()
    theirs.close()
    schemas = ours.recv()
    process.join()
    if isinstance(schemas, InputError):
        raise schemas
    return schemas


class Toolbox:
    """The tools of one episode. Whatever goes wrong in a call is its result, and is counted."""

    def __init__(self, tools: Sequence[Callable], seconds: float) -> None:
        self._tools, self._seconds = {tool.__name__: tool for tool in tools}, seconds
        self.counts = collections.Counter(dict.fromkeys(COUNTS, 0))
        self._runner = asyncio.Runner()  # one loop for the episode, so a tool can keep a session

    def run(self, calls: Sequence[Call]) -> list[Message]:
        """Plain functions run in order, and then all async ones at once."""
        self.counts["calls"] += len(calls)
        results = list(map(self._start, calls))
        if any(map(inspect.isawaitable, results)):
            # A tool that blocks stops the loop's own clock, so the signal stands behind it.
            with contextlib.suppress(_OutOfTime), _time_limit(self._seconds + _REPEAT):
                self._runner.run(self._complete(results))
            results = [self._timed_out() if inspect.isawaitable(x) else x for x in results]
        return [
            {"role": "tool", "name": call.name, "content": result}
            for call, result in zip(calls, results, strict=True)
        ]

    def wait_for(self, result: Any) -> Any:
        """Of a function that may be async."""
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    def _start(self, call: Call) -> Any:
        if call.fault:
            return self._error("malformed", call.fault)
        if call.name not in self._tools:
            return self._error("unknown", f"there is no such tool, only {', '.join(self._tools)}")
        try:
            with _time_limit(self._seconds):
                result = self._tools[call.name](**call.arguments)
                return result if inspect.isawaitable(result) else str(result)
        except _OutOfTime:
            return self._timed_out()
        except (Exception, SystemExit) as error:
            return self._error("errors", str(error))

    async def _complete(self, results: list[Any]) -> None:
        """In place. A call that is out of time stays as it is."""
        deadline = asyncio.get_running_loop().time() + self._seconds

        async def one(index: int) -> None:
            try:
                async with (limit := asyncio.timeout_at(deadline)):
                    results[index] = str(await results[index])
            except _OutOfTime:
                pass
            except Exception as error:
                if not limit.expired():
                    results[index] = self._error("errors", str(error))

        await asyncio.gather(*(one(at) for at, x in enumerate(results) if inspect.isawaitable(x)))

    def _timed_out(self) -> str:
        return self._error("timeouts", f"the call took over {self._seconds:g} s")

    def _error(self, kind: str, message: str) -> str:
        self.counts[kind] += 1
        return str({"error": message})


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """It goes on interrupting a tool that swallows everything, and then raises in its place."""
    expired = False

    def expire(*_: object) -> None:
        nonlocal expired
        expired = True
        raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    if expired:
        raise _OutOfTime
