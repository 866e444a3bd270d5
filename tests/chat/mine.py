"""What a user brings from TRL."""

import asyncio
import contextlib
import random
import time

import numpy as np


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def nap(seconds: float) -> str:
    """Sleeps, and swallows any error.

    Args:
        seconds: How long.
    """
    try:
        time.sleep(seconds)
    except Exception:
        return "woken"
    return "rested"


def retry(times: int) -> str:
    """Sleeps again after any interruption.

    Args:
        times: How often.
    """
    for _ in range(times):
        with contextlib.suppress(BaseException):
            time.sleep(600)
    return "gave up"


async def block() -> str:
    """Never lets the event loop run."""
    time.sleep(600)


_met = []


async def meet(count: int) -> str:
    """Waits until that many calls are here.

    Args:
        count: Of calls.
    """
    _met.append(count)
    while len(_met) < count:
        await asyncio.sleep(0.001)
    return "met"


def without_hints(a):
    """Says nothing of its argument."""


def said_answer(completions, answer, **kwargs):
    return [float(x[-1]["content"] == str(y)) for x, y in zip(completions, answer, strict=True)]


async def place_in_batch(prompts, log_metric, log_extra, **kwargs):
    log_metric("size", len(prompts))
    log_extra("asked", [x[-1]["content"] for x in prompts])
    return list(range(len(prompts)))


def only_with_bonus(bonus, **kwargs):
    return bonus


def calls_made(completions, **kwargs):
    return [sum(len(x.get("tool_calls") or ()) for x in one) for one in completions]


def too_few(completions, **kwargs):
    return [1.0] * (len(completions) - 1)


def one_number(completions, **kwargs):
    return 1.0


def words(completions, **kwargs):
    return ["1"] * len(completions)


def needs_solution(completions, solution, **kwargs):
    return [0.0] * len(completions)


class Counter:
    def reset(self, target=None, **kwargs):
        self.count, self.target = 0, target or random.randint(1, 10**6)
        return f" Count to {self.target}."

    def increase(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count == self.target)

    def _not_a_tool(self):
        pass


class Dice:
    """Draws from generators of its own, as one that is made once and reset many times can."""

    def __init__(self):
        self.seeded, self.unseeded = random.Random(42), np.random.default_rng()

    def reset(self, **kwargs):
        return f"{self.seeded.randrange(10**9)} {self.unseeded.integers(10**9)}"

    def get_reward(self):
        return 0.0


def count_reached(environments, **kwargs):
    return [x.count / 100 for x in environments]
