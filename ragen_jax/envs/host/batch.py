"""A batch of host episodes. Their calls run side by side, and each process has its own groups."""

import collections
import contextlib
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from ragen_jax import distributed
from ragen_jax.envs.config import EpisodeConfig, Split
from ragen_jax.envs.host.chat import ChatEpisode
from ragen_jax.envs.host.clock import running_under
from ragen_jax.envs.host.environment import HostEnvironment, cores
from ragen_jax.envs.host.episodes import HostEpisode, Start
from ragen_jax.envs.host.processes import EpisodeFailed, EpisodeProcess
from ragen_jax.envs.host.server import Failure

_MOST_AT_ONCE = 1024
_TICK = 0.05  # seconds between looks for idle cores

Result = TypeVar("Result")


class HostBatch(contextlib.AbstractContextManager):
    """Episodes that have begun. On leaving it, they are finished and failures are tallied.

    An episode whose `reset` failed shows its group's start, and ends at its first reply.
    `episodes` are this process's. All else is of every row, so all processes must call it.
    """

    def __init__(
        self,
        starts: Sequence[Start],
        config: EpisodeConfig,
        split: Split,
        group_size: int = 1,
        step: int = 0,
    ) -> None:
        groups, kind = distributed.own_share(len(starts) // group_size), _EPISODES[config.format]
        self._rows = slice(groups.start * group_size, groups.stop * group_size)
        self._starts, self._step = starts, step
        self.episodes = [
            kind(x.env, config, random.Random(x.luck), step) for x in starts[self._rows]
        ]
        self._envs = dict.fromkeys(start.env for start in starts)
        _allow_open_files(len(self.episodes))
        self._pool = ThreadPoolExecutor(_MOST_AT_ONCE)
        try:
            self.each(lambda episode, start: episode.begin(start, split), starts)
        except BaseException:
            self.close()
            raise
        for first in range(0, len(self.episodes), group_size):
            _share_start(self.episodes[first : first + group_size])

    def __exit__(self, error: type | None, *_: object) -> None:
        try:
            if not error:
                self.each(HostEpisode.finish)
                for env in self._envs:
                    self._settle(env)
        finally:
            self.close()

    def close(self) -> None:
        """Ends every process."""
        self._pool.shutdown(cancel_futures=True)
        for episode in self.episodes:
            episode.end()

    def each(self, function: Callable[..., Result], *per_row: Iterable[Any]) -> list[Result]:
        """Calls `function(episode, *its rows)` concurrently."""
        own = zip(self.episodes, *(list(x)[self._rows] for x in per_row), strict=True)
        waiting, results = collections.deque(enumerate(own)), {}

        def work() -> None:
            while waiting:
                try:
                    index, arguments = waiting.popleft()
                except IndexError:  # another took the last
                    return
                results[index] = function(*arguments)

        with self._timed():
            try:
                self._run(work, waiting)
            finally:
                waiting.clear()
            return distributed.joined([results[index] for index in range(len(self.episodes))])

    def read(self, function: Callable[[HostEpisode], Result]) -> list[Result]:
        """As `each`, for what calls no environment."""
        return distributed.joined(list(map(function, self.episodes)))

    @property
    def messages(self) -> list[str]:
        """What each episode says next."""
        return self.read(lambda episode: episode.message)

    @property
    def done(self) -> np.ndarray:
        """Whether each episode is over."""
        return np.array(self.read(lambda episode: episode.done))

    def _run(self, work: Callable[[], None], waiting: Sequence[Any]) -> None:
        """Without a set number of workers, it starts one a core, and more while cores stand idle.

        All at once would slow each call down, and a user's own time limits would then expire.
        """
        fixed = min((env.workers for env in self._envs if env.workers), default=0)
        workers = [self._pool.submit(work) for _ in range(min(fixed or cores(), len(waiting)))]
        while waiting and not fixed and not any(x.done() for x in workers):
            wait(workers, _TICK, FIRST_EXCEPTION)
            running = sum(running_under(env.server.process) for env in self._envs if waiting)
            more = cores() - running if running else 3 * len(workers)
            workers += [self._pool.submit(work) for _ in range(min(more, len(waiting)))]
        for worker in workers:
            worker.result()

    def _settle(self, env: HostEnvironment) -> None:
        with self._timed():
            _score_together(env, [x for x in self.episodes if x.env is env], self._step)
        endings = self.read(lambda x: (x.failure, env.gives_verdict, x.ending.reward is not None))
        own = (x for start, x in zip(self._starts, endings, strict=True) if start.env is env)
        failures, verdicts, rewarded = zip(*own, strict=True)
        env.gives_verdict = any(verdicts)
        env.tally(failures)
        env.tally_rewards(rewarded)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        for env in self._envs:
            env.waited += time.perf_counter() - began


_EPISODES = {"ragen": HostEpisode, "chat": ChatEpisode}


def _score_together(env: HostEnvironment, episodes: list[HostEpisode], step: int) -> None:
    """In one call, for those whose ending is only a sample."""
    if not (episodes := [x for x in episodes if x.ending.sample is not None]):
        return
    process = EpisodeProcess(env.server, env.time_limit)
    try:
        endings = process.call("score_batch", [x.ending.sample for x in episodes], step)
        for episode, ending in zip(episodes, endings, strict=True):
            episode.take_ending(ending)
    except EpisodeFailed as error:
        for episode in episodes:
            episode.failure = error.failure
    finally:
        process.end()


def _share_start(group: list[HostEpisode]) -> None:
    """A group's first message is run through the model once, so all must have the same."""
    shown = next((x.observation for x in group if not x.failure), group[0].observation)
    for episode in group:
        if episode.observation != shown:
            cause = "reset gave another observation for the same seed"
            episode.observation, episode.failure = shown, episode.failure or Failure(cause)


def _allow_open_files(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := count + 1024):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )
