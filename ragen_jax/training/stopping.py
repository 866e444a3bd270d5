"""When a run saves or stops before its last step: on a signal, or by the clock."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from ragen_jax import distributed

INTERRUPTED, OUT_OF_TIME = "interrupted", "out of time"
_MARGIN = 1.5  # on the longest times so far
_SPARE_SHARE = 0.01  # of the limit, for what has not been timed yet


class Clock:
    """For `train.save_minutes` and `train.max_minutes`. All processes get the same answers."""

    def __init__(self, save_minutes: float, max_minutes: float, began: float | None = None) -> None:
        """`began` is by `time.monotonic`, and by default now."""
        self._period, self._limit = 60 * save_minutes, 60 * max_minutes
        self._saved = time.monotonic()
        self._began = self._saved if began is None else began
        self._longest = collections.defaultdict[str, float](float)

    @contextlib.contextmanager
    def timing(self, task: str) -> Iterator[None]:
        """A stop leaves time for each `task` to be done once more."""
        start = time.monotonic()
        yield
        self._longest[task] = max(self._longest[task], time.monotonic() - start)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around writing a checkpoint, or reading one, which takes about as long."""
        with self.timing("save"):
            yield
        self._saved = time.monotonic()

    def save_is_due(self, most_minutes: float = math.inf) -> bool:
        """By `train.save_minutes`, or by the caller's own period if that is shorter."""
        period = min(self._period or math.inf, 60 * most_minutes)
        return period < math.inf and distributed.on_any(time.monotonic() - self._saved >= period)

    def reason_to_stop(self, request: threading.Event) -> str | None:
        """`request` is from `stop_requests`."""
        needed = _MARGIN * sum(self._longest.values()) + _SPARE_SHARE * self._limit
        is_late = 0 < self._limit <= time.monotonic() - self._began + needed
        if not distributed.on_any(is_late or request.is_set()):
            return None
        return INTERRUPTED if distributed.on_any(request.is_set()) else OUT_OF_TIME


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag: in mid-step there is no state to save.

    A second Ctrl-C stops at once. SIGTERM may come twice from a scheduler, and never does.
    """
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.getsignal(number) for number in signals}

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in signals:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
