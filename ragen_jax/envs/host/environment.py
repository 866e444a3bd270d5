"""A plain Python class with its settings, running in a server."""

import collections
import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ragen_jax.envs.host.processes import MostlyFailing, Server
from ragen_jax.envs.host.server import Failure
from ragen_jax.envs.host.settings import COMMON, full_settings

_JUDGED_EPISODES = 64
_FIRST_EPISODES = 16
_WARNED_CAUSES = 8

LOG = logging.getLogger("ragen_jax.failures")  # has each failure, with its traceback
LOG.addHandler(logging.NullHandler())
LOG.propagate = False


@contextlib.contextmanager
def logging_failures(path: Path) -> Iterator[None]:
    """The file is made at the first failure."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="replace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    LOG.addHandler(handler)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        handler.close()


class HostEnvironment:
    """Compared by identity, as a static argument. `section` is "train" or "val"."""

    fewest_actions = 1
    action_capacity = 4096  # bytes of an action that are recorded; `step` gets all

    def __init__(self, kind: type, section: str, changes: dict[str, Any]) -> None:
        settings, self.name = full_settings(kind, changes), kind.__name__
        common = {name: settings.pop(name) for name in COMMON}
        self.max_actions: int = common["max_actions"]
        self.custom_instruction: str = common["custom_instruction"]
        self.token_hint: int = common["token_hint"]
        self.max_observation: int = common["max_observation"]
        self.time_limit: float = common["time_limit"]
        self.workers: int = common["workers"]  # 0 lets as many calls run as the cores can take
        offered = common | {"split": section, "workers": self.workers or cores()}
        self.server = Server(kind, settings, offered)
        self.waited = 0.0  # seconds, for all its episodes so far
        self.traits = traits = self.server.traits
        self.instruction, self.notation = traits.instruction, traits.notation
        self.example_actions, self.splits_answer = traits.example_actions, traits.splits_answer
        self.return_range = traits.return_range
        self.gives_verdict = traits.gives_verdict  # or else from the first that an episode gets
        self._recent: list[str | None] = []
        self._reported: set[str] = set()
        self._ever_rewarded = False
        for notice in traits.notice.splitlines():
            warnings.warn(notice, stacklevel=2)

    def tally(self, failures: Sequence[Failure | None]) -> None:
        """Logs a batch's failures. Raises if most of it, and of the last 64 episodes, failed."""
        causes = [failure and failure.cause for failure in failures]
        for failure in filter(None, failures):
            LOG.error("%s: %s\n%s", self.name, *failure)
        self._recent = (self._recent + causes)[-max(len(causes), _JUDGED_EPISODES) :]
        if not any(causes):
            return
        counts = collections.Counter(filter(None, self._recent))
        if counts.total() > len(self._recent) / 2:
            raise MostlyFailing(
                f"{counts.total()} of the last {len(self._recent)} episodes of {self.name} "
                f"failed. The most common cause: {counts.most_common(1)[0][0]}"
            )
        for cause in dict.fromkeys(filter(None, causes)):
            if cause not in self._reported and len(self._reported) < _WARNED_CAUSES:
                self._reported.add(cause)
                warnings.warn(
                    f"An episode of {self.name} failed, and is left out: {cause}", stacklevel=2
                )

    def tally_rewards(self, rewarded: Sequence[bool]) -> None:
        """Raises if none of the first episodes, which a run plays at its start, has a reward."""
        self._ever_rewarded |= any(rewarded)
        if not self._ever_rewarded and len(self._recent) >= _FIRST_EPISODES:
            raise MostlyFailing(
                f"No reward function applies to any of the first {len(self._recent)} episodes of "
                f"{self.name}: each gave None. Check that the rows have their answers."
            )


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
