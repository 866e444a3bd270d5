"""Numbers that describe evaluated episodes."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ragen_jax.evaluation.episodes import LEFT_OUT, Episode

ARMS = ("reflexion", "retries")  # each has a success within k trials, as ARM@k
_Z_95 = 1.959964


def summarize(episodes: Sequence[Episode], measures: Sequence[str] = ()) -> dict[str, float]:
    """Of one tag, with the environment's own `measures`. Figures of replies are shares of turns.

    An episode that is left out is in no figure but the share of those like it.
    """
    counted = [episode for episode in episodes if episode.counted]
    left_out = set(LEFT_OUT) & set(episodes[0].metrics)
    counts = {name: mean_of(episodes, name) for name in sorted(left_out)}
    counts["distinct_levels"] = float(len({episode.metrics["start"] for episode in counted}))
    if not counted:
        return counts
    turns = [turn for episode in counted for turn in episode.turns]
    # A method's own.
    optional = sorted(x for x in counted[0].metrics if x.endswith("_is_valid") and "/" not in x)

    def share(result: str) -> float:
        return sum(turn[result] for turn in turns) / max(len(turns), 1)

    found = {"num_actions": mean_of(counted, "num_actions")}
    if judged := [episode for episode in counted if episode.judged]:
        wins, tries = _tally(judged, [episode.group_id for episode in judged])
        size = int(tries.max())
        sizes = sorted({size, *(2**power for power in range(size.bit_length()))})
        passes = {f"pass@{k}": pass_at(k, wins, tries) for k in sizes}
        by_trial = (x for x in judged[0].metrics if x.rpartition("@")[0] in ARMS)
        passes |= {name: mean_of(judged, name) for name in by_trial}
        found = {"success": mean_of(judged, "success"), **found, **passes}
    return found | {
        "action_is_valid": share("valid"),
        "action_is_effective": share("effective"),
        **_spent(counted),
        "reward": mean_of(counted, "total_reward"),
        "cut_replies": mean_of(counted, "cut_replies") * len(counted) / max(len(turns), 1),
        **{name: mean_of(counted, name) for name in ("truncated", "split_fallback")},
        **{name: mean_of(counted, name) for name in (*optional, *measures)},
        **means_of(episode.metrics for episode in counted),
        **counts,
    }


def _spent(episodes: Sequence[Episode]) -> dict[str, float]:
    """An episode's turns and sampled tokens, with those of any strategy or earlier trial."""
    own = [x.metrics for x in episodes]
    turns = [x.get("total_turns", len(one.turns)) for x, one in zip(own, episodes, strict=True)]
    tokens: list[Any] = [x.get("total_tokens", x.get("n_tokens")) for x in own]
    counted = {"tokens": float(np.mean(tokens))} if None not in tokens else {}
    return {"turns": float(np.mean(turns)), **counted}


def means_of(episodes: Iterable[Mapping[str, Any]] | None) -> dict[str, Any]:
    """Of each number with a name like `info/x`, over the episodes that have it."""
    found = collections.defaultdict(list)
    for figures in () if episodes is None else episodes:
        for name, value in figures.items():
            if "/" in name and isinstance(value, int | float):
                found[name].append(value)
    return {name: float(np.mean(found[name])) for name in sorted(found)}


def mean_of(episodes: Sequence[Episode], metric: str) -> float:
    """NaN if there are no episodes."""
    return float(np.mean([episode.metrics[metric] for episode in episodes] or math.nan))


def success_by_start(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray]:
    """Successes and episodes of each distinct start.

    A game that always looks the same at its start hides what differs, so its groups stand in.
    """
    judged = [episode for episode in episodes if episode.judged]
    starts = [episode.metrics["start"] for episode in judged]
    return _tally(judged, starts if len(set(starts)) > 1 else [x.group_id for x in judged])


def _tally(episodes: Sequence[Episode], labels: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    _, places, tries = np.unique(labels, return_inverse=True, return_counts=True)
    return np.bincount(places, [episode.metrics["success"] for episode in episodes]), tries


def pass_at(k: int, wins: np.ndarray, tries: np.ndarray) -> float:
    """The chance that k of a level's n episodes include a success: 1 - C(n - c, k) / C(n, k).

    It is a mean over the levels that have k episodes.
    """
    levels = [(int(c), int(n)) for c, n in zip(wins, tries, strict=True) if n >= k]
    return 1 - float(np.mean([math.comb(n - c, k) / math.comb(n, k) for c, n in levels]))


def success_interval(wins: np.ndarray, tries: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval, from each level's counts, at the effective number of episodes.

    That is how many independent ones would give the variance seen between the levels. It lies
    between the number of levels and the number of episodes.
    """
    levels, episodes = len(tries), tries.sum()
    rate, count = wins.sum() / episodes, float(levels)
    if levels > 1 and 0 < rate < 1:
        variance = np.square(wins - rate * tries).sum() / episodes**2 * levels / (levels - 1)
        count = np.clip(rate * (1 - rate) / max(variance, 1e-30), levels, episodes)
    pull = _Z_95**2 / count
    middle = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return max(0.0, float(middle - half)), min(1.0, float(middle + half))
