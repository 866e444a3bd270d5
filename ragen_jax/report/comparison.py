"""Whether two agents differ, on the levels that both played."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ragen_jax.errors import InputError
from ragen_jax.evaluation.intervals import paired_interval
from ragen_jax.report.sides import Level, Played, Seed

_LISTED = 8  # levels, of those that one side solves

Levels = dict[Level, list[Played]]  # of one seed and one tag


class Comparison(NamedTuple):
    """Of one tag. docs/comparing.md describes the fields."""

    tag: str
    metric: str  # "success" as a share, or "reward" if the environment gives no verdict
    a: float
    b: float
    difference: float  # b - a
    low: float
    high: float
    levels: int
    unshared: int  # levels that one side lacks
    seeds: tuple[int, int]
    only_a: list[dict[str, Any]]  # the levels that a solves and b never does
    only_b: list[dict[str, Any]]


def compare_sides(a: Sequence[Seed], b: Sequence[Seed]) -> list[Comparison]:
    """For each tag that both have. Two sides with one tag each are compared whatever its name."""
    numbers = [sorted(x.number for x in side if x.number is not None) for side in (a, b)]
    matched = numbers[0] == numbers[1] and len(set(numbers[0])) == len(a) == len(b)
    if matched:
        a, b = (sorted(side, key=lambda x: x.number or 0) for side in (a, b))
    ours, theirs = ([k for k in x[0].tags if all(k in y.tags for y in x)] for x in (a, b))
    pairs = [(tag, tag) for tag in ours if tag in theirs]
    if len(ours) == len(theirs) == 1:
        pairs = [(ours[0], theirs[0])]
    found = [
        _compare(
            " / ".join(dict.fromkeys(x)),
            [y.tags[x[0]] for y in a],
            [y.tags[x[1]] for y in b],
            matched,
        )
        for x in pairs
    ]
    if not any(found):
        raise InputError(
            f"{a[0].source} and {b[0].source} have no level in common over all their seeds. "
            "Evaluate both with the same eval.tags and seed.val."
        )
    return list(filter(None, found))


def _compare(tag: str, a: list[Levels], b: list[Levels], matched: bool) -> Comparison | None:
    """Seeds that are `matched` need share their levels only with their match."""
    seen = {level for seed in (*a, *b) for level in seed}
    if matched:
        shared = [x.keys() & y.keys() for x, y in zip(a, b, strict=True)] * 2
    else:
        shared = [set.intersection(*map(set, a + b))] * len(a + b)
    if not all(shared):
        return None
    kept = [
        {k: x for k, x in seed.items() if k in own} for seed, own in zip(a + b, shared, strict=True)
    ]
    a, b, levels = kept[: len(a)], kept[len(a) :], list({k: None for seed in kept for k in seed})
    judged = all(x.success is not None for seed in kept for one in seed.values() for x in one)
    metric = "success" if judged else "reward"
    first, second = (_means(side, levels, metric) for side in (a, b))
    # Half an episode that each side alone wins (Agresti and Min 2005), or a tie would be certain.
    episodes = min(sum(len(x) for seed in side for x in seed.values()) for side in (a, b))
    terms = [second - first] if matched else [second, -first]
    difference, low, high = paired_interval(terms, judged / (episodes + 2) ** 2)
    return Comparison(
        tag=tag,
        metric=metric,
        a=float(np.nanmean(first, 1).mean()),
        b=float(np.nanmean(second, 1).mean()),
        difference=difference,
        low=max(low, -1.0) if judged else low,
        high=min(high, 1.0) if judged else high,
        levels=len(levels),
        unshared=len(seen) - len(levels),
        seeds=(len(a), len(b)),
        only_a=_solved_alone(a, b) if judged else [],
        only_b=_solved_alone(b, a) if judged else [],
    )


def _means(side: Sequence[Levels], levels: Sequence[Level], metric: str) -> np.ndarray:
    def mean(episodes: Sequence[Played]) -> float:
        return sum(getattr(x, metric) for x in episodes) / len(episodes) if episodes else np.nan

    return np.array([[mean(seed.get(level, ())) for level in levels] for seed in side])


def _solved_alone(side: Sequence[Levels], other: Sequence[Levels]) -> list[dict[str, Any]]:
    """Each start that some episode of `side` wins and none of `other`, with the first that does."""

    def wins(seeds: Sequence[Levels]) -> Iterator[tuple[str, int, str]]:
        for at, seed in enumerate(seeds):
            yield from ((k[0], at, x.name) for k, one in seed.items() for x in one if x.success)

    theirs, found = {start for start, *_ in wins(other)}, dict[str, dict[str, Any]]()
    for start, seed, name in wins(side):
        if start not in theirs:
            found.setdefault(start, {"start": start, "seed": seed, "episode": name})
    return list(found.values())


def difference_in_words(found: Comparison) -> str:
    """With its interval; in points for success."""
    scale, places = (100, 1) if found.metric == "success" else (1, 3)
    middle, low, high = (
        f"{scale * x:+.{places}f}" for x in (found.difference, found.low, found.high)
    )
    return f"{middle}{' points' * (scale > 1)}, 95% interval {low} to {high}"


def comparison_lines(
    a: Sequence[Seed], b: Sequence[Seed], comparisons: Sequence[Comparison]
) -> Iterator[str]:
    """What `compare` prints."""
    for name, side in (("A", a), ("B", b)):
        for seed in side:
            yield f"{name}: {seed.source}" + f" ({seed.left_out} left out)" * bool(seed.left_out)
    for found in comparisons:
        lacking = f", and {found.unshared:,} that a side lacks" * bool(found.unshared)
        yield f"\n{found.tag} {found.metric}, on {found.levels:,} levels in common{lacking}:"
        layout = "6.1%" if found.metric == "success" else "6.3f"
        yield f"  A      {found.a:{layout}}\n  B      {found.b:{layout}}"
        yield f"  B - A  {difference_in_words(found)}"
        better = "B" if found.low > 0 else "A" if found.high < 0 else ""
        yield f"  {better} is better." if better else "  The difference could be chance."
        for name, alone in (("A", found.only_a), ("B", found.only_b)):
            names = [x["episode"] for x in alone[:_LISTED]] + ["..."] * (len(alone) > _LISTED)
            if alone:
                yield f"  Only {name} solves {len(alone):,} level(s): {', '.join(names)}"
    if len(a) == len(b) == 1:
        yield "\nWith one seed a side, the interval has the luck of play but not that of training."
