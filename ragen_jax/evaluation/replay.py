"""Plays chosen levels with replies from a file, or from a person."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.evaluation.episodes import TURN_RESULTS
from ragen_jax.evaluation.text_agent import Answer, TextAgent, Turn
from ragen_jax.rollout.episodes import run_episodes

# From a turn's number and each row's message to its reply. None ends that row's episode.
Replies = Callable[[int, list[str]], Sequence[str | None]]


class Replayed(NamedTuple):
    """One episode."""

    turns: list[dict[str, Any]]  # each with `TURN_RESULTS`
    last_message: str
    ending: dict[str, Any]


def replay(
    envs: VectorEnv, spec: EnvSpec, seeds: Sequence[int], levels: Sequence[Any], replies: Replies
) -> list[Replayed]:
    """An episode of `spec` for each seed, under the rules of `envs`. See `VectorEnv.reset_each`."""

    def player(turn: Turn) -> list[Answer | None]:
        texts = replies(turn.number, [log.history[-1]["state"] for log in turn.logs])
        return [None if (x := texts[row]) is None else Answer(x) for row in turn.waiting]

    specs = (replace(spec, groups=len(seeds)),)
    envs = replace(envs, specs=specs, group_size=1, whole_texts=True)
    starts = envs.reset_each(np.array(seeds, np.uint32), levels)
    logs, episodes = run_episodes(
        envs, TextAgent(envs, player, dict.fromkeys(range(envs.rows), "")), *starts
    )
    return [
        Replayed(
            [{k: turn[k] for k in TURN_RESULTS if k in turn} for turn in log.history[:-1]],
            log.history[-1]["state"],
            ending,
        )
        for log, ending in zip(logs, envs.endings(episodes), strict=True)
    ]
