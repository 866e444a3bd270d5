"""Markdown tables of runs, with a row a case and the spread over its seeds."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ragen_jax.diagnostics.cross_scoring import SAMPLES
from ragen_jax.errors import InputError
from ragen_jax.report.comparison import compare_sides, difference_in_words
from ragen_jax.report.sides import read_run
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import Record, by_tag, comparable, headline

_AVERAGED = {
    "reward std": "train/reward_std",
    "entropy": "train/entropy",
    "MI": f"{SAMPLES[0]}/mi_seq_estimate",
}
_SPENT = ("turns", "tokens")  # by an episode of the last validation
_LAST_SHARE = 0.1  # of a run's steps, that those are averaged over


def run_figures(records: Sequence[Record]) -> dict[str, float]:
    """One run's row of a sweep's table."""
    alike = [(record["step"], _headline(record)) for record in comparable(records)]
    last = alike[-1][1] if alike else {}
    found = {f"{k} before": x for step, own in alike if step == 0 for k, x in own.items()}
    found |= {f"{name} after": x for name, x in last.items()}
    # Beside the last figure, this shows a run that gained and then collapsed.
    found |= {f"{name} best": max(own.get(name, x) for _, own in alike) for name, x in last.items()}
    for record in comparable(records)[-1:]:
        for name in _SPENT:
            found |= {f"{tag} {name}": x for tag, x in by_tag(record, name).items()}
    for name, metric in _AVERAGED.items():
        if values := [x[metric] for x in records if x.get(metric) is not None]:
            found[name] = statistics.mean(values[-max(1, int(_LAST_SHARE * len(values))) :])
    return found


def _headline(record: Record) -> dict[str, float]:
    """Success in percent, or the reward where the environment gives no verdict."""
    rates, rewards = headline(record)
    found = {f"{tag} %": 100 * rate for tag, rate in rates.items()}
    return found | {f"{tag} reward": x for tag, x in rewards.items()}


def seed_table(rows: Mapping[str, Sequence[Mapping[str, float]]]) -> Iterator[str]:
    """A Markdown table with each case's mean and std over its seeds."""
    columns = list(dict.fromkeys(name for seeds in rows.values() for name in seeds[0]))
    yield f"| case | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|"
    for case, seeds in rows.items():
        cells = [
            _spread(
                [x[name] for x in seeds if name in x],
                1 if "%" in name or name.endswith(_SPENT) else 3,
            )
            for name in columns
        ]
        yield f"| {case} | {' | '.join(cells)} |"


def difference_table(runs: Mapping[str, Sequence[Path]]) -> Iterator[str]:
    """A Markdown table of each case against the first, as `compare` has them."""
    (first, baseline), *others = runs.items()
    if others:
        yield f"\n| case | tag | against {first} | levels only it solves | only {first} solves |"
        yield f"{'| --- ' * 5}|"
    for case, folders in others:
        try:
            found = compare_sides(
                *([read_run(RunFolder(x)) for x in y] for y in (baseline, folders))
            )
        except InputError:
            found = []
            yield f"| {case} | | no level in common | | |"
        for x in found:
            cells = case, x.tag, difference_in_words(x), len(x.only_b), len(x.only_a)
            yield f"| {' | '.join(map(str, cells))} |"


def _spread(values: Sequence[float], places: int) -> str:
    parts = [statistics.mean(values)] if values else []
    parts += [statistics.stdev(values)] if len(values) > 1 else []
    return " ± ".join(f"{part:.{places}f}" for part in parts)
