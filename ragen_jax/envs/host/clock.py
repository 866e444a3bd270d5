"""The time that a program takes by its own doing, which a busy machine does not add to."""

import contextlib
import time
from collections.abc import Callable

import psutil

_STARVED = 30  # times a limit, on the wall clock: by then it is the machine that is stuck
_WAITS_FOR_THE_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Clock:
    """Of a process and all that it starts: their CPU time, and the time that they all sleep."""

    def __init__(self, process: int, tick: float = 0.05) -> None:
        """It looks every `tick` seconds."""
        self._process, self._tick, self.seconds = process, tick, 0.0
        self._cpu: float | None = None
        self._looked, self._slept = time.monotonic(), False

    def wait(self, is_ready: Callable[[float], bool], seconds: float) -> bool:
        """False if the program takes `seconds` more. `is_ready` blocks for as long as it is told.

        It raises TimeoutError if the program is given no chance to.
        """
        began, limit = time.monotonic(), self.seconds + seconds
        while not is_ready(self._tick):
            self._look(waiting=True)
            if self.seconds >= limit:
                return is_ready(0)
            if time.monotonic() - began > _STARVED * max(seconds, 1):
                raise TimeoutError("the machine is too busy to run it")
        self._slept = False
        if time.monotonic() - self._looked > self._tick:  # many short waits add up too
            self._look(waiting=False)
        return True

    def _look(self, waiting: bool) -> None:
        cpu, sleeps, now = 0.0, waiting, time.monotonic()
        for process in self._family():
            with contextlib.suppress(psutil.Error):  # it has just ended
                cpu += sum(process.cpu_times()[:4])  # with that of its children that have
                sleeps = sleeps and not _wants_to_run(process)
        used = 0.0 if self._cpu is None else max(cpu - self._cpu, 0.0)
        self.seconds += max(used, now - self._looked) if sleeps and self._slept else used
        self._cpu, self._looked, self._slept = cpu, now, sleeps

    def _family(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._process)
            return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []


def running_under(process: int) -> int:
    """How many of the processes that this one started, or that they did, want a core now."""
    count = 0
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                count += _wants_to_run(child)
    return count


def _wants_to_run(process: psutil.Process) -> bool:
    """On Linux a process has the status of its first thread, which may be waiting for the rest."""
    threads = [psutil.Process(x.id) for x in process.threads()] if psutil.LINUX else [process]
    return any(thread.status() in _WAITS_FOR_THE_MACHINE for thread in threads)
