"""A few JVMs for all episodes of an environment, which take turns at them.

Episodes are processes that may be killed at any time, so all that they hold is a lock on a file.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from ragen_jax.envs.host.scienceworld import keeper
from ragen_jax.errors import InputError
from ragen_jax.reading import MB, read_text

_GET_JAVA = (
    "To get Java, run `apt install default-jre-headless`, `conda install -c conda-forge openjdk` "
    "or `brew install openjdk`, and have `java` on the PATH or set JAVA_HOME."
)
_OPTIONS = (
    # The simulator keeps its objects in sets, whose order follows their identity hashes. With one
    # hash for all, the same actions give the same episode in any JVM at any time.
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:hashCode=2",
    "-XX:+UseSerialGC",  # a JVM serves one call at a time
    "-Xms64m",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",  # or a killed JVM would leave a file behind
    "-Djava.net.preferIPv4Stack=true",
)
# It listens on 127.0.0.1. Whoever connects can run any code, so it asks for a token.
_SERVER = "py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0"
_TICK = 0.02  # seconds between looks at a JVM that is starting or ending


class Address(NamedTuple):
    process: int
    port: int
    token: str


class Seat(NamedTuple):
    """Its number is this episode's alone, until the file is closed or the process ends."""

    number: int
    file: BinaryIO


class Pool:
    """It is made before the episodes are forked, and its JVMs end with the process that made it."""

    def __init__(self, jars: Sequence[str], size: int) -> None:
        command = [find_java(), *_OPTIONS, "-classpath", os.pathsep.join(jars), *_SERVER]
        self._folder, self._size = Path(tempfile.mkdtemp(prefix="jvms-")), size
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", keeper.__file__, self._folder, str(size), *command],
            stdin=subprocess.PIPE,
            cwd=self._folder,
        )

    def take_seat(self) -> Seat:
        """The first that is free. Seats go round the JVMs."""
        for number in itertools.count():
            file = (self._folder / f"{number}.seat").open("wb")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                file.close()
        return Seat(number, file)

    @contextlib.contextmanager
    def turn(self, seat: Seat) -> Iterator[Address]:
        """Waits until the seat's JVM is running and nobody else is using it."""
        number = seat.number % self._size
        with (self._folder / f"{number}.turn").open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_size:  # its last user was killed, and that call may go on
                self.replace(self._address(number))
            address = self._address(number)
            file.truncate(1)
            try:
                yield address
            finally:
                file.truncate(0)

    def replace(self, address: Address) -> None:
        """Kills that JVM, for the keeper to start another."""
        while self._is_running(address):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(address.process).kill()
            time.sleep(_TICK)

    def close(self) -> None:
        """Returns when the JVMs are gone. Forks share the keeper's input, so end those first."""
        self._keeper.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _address(self, number: int) -> Address:
        file = keeper.address_file(self._folder, number)
        while _parent_of(self._keeper.pid):
            if file.exists():
                if "error" in (facts := json.loads(read_text(file, MB))):
                    raise InputError(f"Java does not start ({facts['error']}). {_GET_JAVA}")
                if self._is_running(address := Address(**facts)):
                    return address
            time.sleep(_TICK)
        raise InputError("the process that keeps its JVMs running has ended.")

    def _is_running(self, address: Address) -> bool:
        """By its parent, since another process may have its number by now."""
        return _parent_of(address.process) == self._keeper.pid


def find_java() -> str:
    """The one in JAVA_HOME, as the package would take it, or else the one on the PATH."""
    home = os.environ.get("JAVA_HOME")
    if not (java := shutil.which(os.path.join(home, "bin", "java") if home else "java")):
        place = f"in JAVA_HOME, which is {home}" if home else "on the PATH"
        raise InputError(f"it needs Java, and there is none {place}. {_GET_JAVA}")
    return os.path.abspath(java)


def _parent_of(number: int) -> int | None:
    """None if the process has ended."""
    try:
        process = psutil.Process(number)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.ppid()
    except psutil.Error:
        return None
