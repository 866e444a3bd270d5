import contextlib
import os
import subprocess
import sys
import time

import psutil

from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.host.batch import HostBatch
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.episodes import Start

PLAIN = EpisodeConfig(enable_think=False, actions_left="budget")
TINY = {
    "builtin.layers": 1,
    "builtin.width": 16,
    "warm_start.steps": 50,
    "warm_start.episodes": 2,
    "warm_start.learning_rate": 0.03,
    "rollout.max_turns": 2,
    "train.groups": 4,
    "train.group_size": 2,
    "train.minibatch": 8,
    "train.steps": 2,
    "eval.groups": 8,
    "diagnostics.collapse_every": 0,
    "mesh.data": 1,
}


@contextlib.contextmanager
def games(kind, seeds, group_size=1, split="any", **settings):
    env = HostEnvironment(kind, "train", settings)
    starts = [Start(env, seed, row) for row, seed in enumerate(seeds)]
    with HostBatch(starts, PLAIN, split, group_size) as batch:
        yield batch


def act(batch, *answers):
    return batch.each(lambda episode, text: episode.play_turn(f"{text}</answer>".encode()), answers)


@contextlib.contextmanager
def busy_cores(each):
    command = [sys.executable, "-c", "while True: pass"]
    spinning = [subprocess.Popen(command) for _ in range(each * len(os.sched_getaffinity(0)))]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def assert_none_left(wanted):
    """A killed process takes a moment to go."""
    for _ in range(200):
        running = psutil.process_iter(["cmdline", "status"])
        left = [x for x in running if x.info["status"] != psutil.STATUS_ZOMBIE and wanted(x)]
        if not left:
            return
        time.sleep(0.05)
    raise AssertionError(f"still running: {left}")
