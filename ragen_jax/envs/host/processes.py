"""The trainer's end of an environment's server, and of its episodes' processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from ragen_jax import user_code
from ragen_jax.envs.host.clock import Clock
from ragen_jax.envs.host.protocol import Traits
from ragen_jax.envs.host.secrets import masked, secrets_of
from ragen_jax.envs.host.server import Failure
from ragen_jax.errors import InputError, visible

_ROOT = str(Path(__file__).parents[3])
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); import ragen_jax; sys.path.pop(0); "
    "from ragen_jax.envs.host.server import serve; serve(int(sys.argv[2]))"
)
_LONGEST_CAUSE = 1000
_QUICK = 0.5  # seconds between looks at a slow call

_OPEN: "weakref.WeakSet[Server]" = weakref.WeakSet()


class MostlyFailing(InputError):
    """So many episodes fail that playing on would teach nothing."""


@contextlib.contextmanager
def closing_servers() -> Iterator[None]:
    """Those started within. JAX's cache of compiled programs would keep them for good."""
    earlier = set(_OPEN)
    try:
        yield
    finally:
        for server in set(_OPEN) - earlier:
            server.close()


class EpisodeFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class Server:
    """It ends with this object, or with the program."""

    def __init__(self, kind: type, settings: Mapping[str, Any], offered: Mapping[str, Any]) -> None:
        if not hasattr(os, "fork"):
            raise InputError("Host environments need Linux or macOS. On Windows, use WSL.")
        try:  # by value, if the class is from a notebook
            arguments = user_code.sendable(kind), dict(settings), dict(offered)
            recipe = cloudpickle.dumps((user_code.given_among(settings.values()), arguments))
        except Exception as error:
            raise InputError(
                f"{kind.__name__} cannot be sent to its process ({error}). Open files and "
                "connections in __init__, and not at the top of the module."
            ) from error
        self._control, theirs = Pipe()
        self._secrets = secrets_of(settings)
        self._lock = threading.Lock()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, _ROOT, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what an environment prints must not mix with a command's results
                pass_fds=[theirs.fileno()],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # the accelerator is the trainer's
                start_new_session=True,  # Ctrl-C is for the trainer
            )
        self.close = weakref.finalize(self, _hang_up, self._control, process)
        self.process = process.pid
        _OPEN.add(self)
        answer = self._ask((sys.path, recipe))
        if isinstance(answer, Failure):
            self.close()
            raise InputError(f"{kind.__name__}: {self.safe(answer).cause}")
        self.traits: Traits = answer

    def safe(self, failure: Failure) -> Failure:
        """Without credentials, which clients put in their errors, and without control codes."""
        cause, details = (visible(masked(text, self._secrets)) for text in failure)
        return Failure(cause[:_LONGEST_CAUSE], details)

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            return self._ask(None, theirs), ours

    def end(self, process: int) -> int:
        return self._ask(process)

    def _ask(self, request: Any, passed: Connection | None = None) -> Any:
        try:
            with self._lock:
                self._control.send(request)
                if passed:
                    with socket.socket(fileno=os.dup(self._control.fileno())) as channel:
                        socket.send_fds(channel, [b"!"], [passed.fileno()])
                return self._control.recv()
        except (EOFError, ConnectionError) as error:
            raise MostlyFailing(
                "The environment's process has ended. If nothing above says why, it may have run "
                "out of memory."
            ) from error


def _hang_up(control: Connection, process: subprocess.Popen) -> None:
    control.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # it is still making the environment
        process.wait(5)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # with what the environment started
    process.wait()


class EpisodeProcess:
    """Calls the methods of a `Player` of its own."""

    def __init__(self, server: Server, time_limit: float) -> None:
        self._server, self._time_limit = server, time_limit
        self._process, self._connection = server.fork()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            if self._has_answered():
                result = self._connection.recv()
            else:
                result = Failure(f"{method} took over the time_limit of {self._time_limit:g} s")
        except (EOFError, ConnectionError):
            result = Failure(f"its process ended during {method}, with status {self.end()}")
        if isinstance(result, Failure):
            self.end()
            raise EpisodeFailed(self._server.safe(result))
        return result

    def _has_answered(self) -> bool:
        """The limit is passed only when both the wall clock and the episode's own say so."""
        poll, limit = self._connection.poll, self._time_limit
        tick = min(_QUICK, limit / 4)
        if poll(unseen := max(tick, limit / 20)):  # a look goes through all processes
            return True
        deadline = time.monotonic() + limit - unseen
        try:
            in_time = Clock(self._process, tick=tick).wait(poll, limit - unseen)
        except TimeoutError:
            return False
        return in_time or poll(max(deadline - time.monotonic(), 0))

    def end(self) -> int | None:
        if self._connection.closed:
            return None
        self._connection.close()
        return self._server.end(self._process)
