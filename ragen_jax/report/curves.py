"""The metrics of runs, gathered for the page. Runs that differ only in their seeds go together."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ragen_jax.config.stored import upgraded
from ragen_jax.diagnostics.cross_scoring import SAMPLES
from ragen_jax.diagnostics.information import REGIMES
from ragen_jax.envs.host.secrets import shareable
from ragen_jax.names import SCORE
from ragen_jax.report.sources import distinct_names
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import Record, by_tag, comparable, read_metrics

_PLOTTED = re.compile(
    "train/(success|reward|reward_std|entropy|grad_norm|invalid"
    "|cut_replies|kept_groups|think_tokens)|custom/.+"
)
_COLLAPSE = {
    "information": "mi_seq_estimate",
    "bound": "mi_upper_bound",
    "entropy": "conditional_entropy_est",
    "retrieval": "retrieval_accuracy",
    "chance": "retrieval_chance_level",
}
_WARNINGS = {"alarm/echo_trap": "Echo Trap", "alarm/template_collapse": "Template collapse"}
_INCIDENTAL = (
    "seed.",
    "mesh.",
    "output.",
    "wandb.",
    "api.",
    "train.steps",
    "train.save_",
    "train.keep",
    "train.max_minutes",
    "train.micro_batch",
    "model.tuning",
)
_NAMED_DIFFERENCES = 3


def gather_curves(runs: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """The runs' metrics by step. Runs that differ only in their seeds go together."""
    alike: dict[str, list[tuple[str, RunFolder]]] = {}
    for name, run in zip(distinct_names([run.path for run in runs]), runs, strict=True):
        essential = essential_settings(run) if run.config.exists() else {"folder": name}
        alike.setdefault(json.dumps(essential, sort_keys=True), []).append((name, run))
    settings_of = list(map(json.loads, alike))
    return [
        {
            "label": _label([name for name, _ in seeds]),
            "settings": _differences(own, settings_of),
            **_measures([read_metrics(run) for _, run in seeds]),
        }
        for own, seeds in zip(settings_of, alike.values(), strict=True)
    ]


def _measures(seeds: Sequence[Sequence[Record]]) -> dict[str, Any]:
    return {
        "seeds": list(map(_series, seeds)),
        "regimes": list(filter(None, map(_last_regime, seeds))),
        "warnings": sorted({warning for records in seeds for warning in _warnings(records)}),
    }


def essential_settings(run: RunFolder, follow: bool = True) -> dict[str, Any]:
    """Those that a run's seeds share. Each may start from its own run, which counts by these."""
    stored = shareable(upgraded(run.read_settings()))  # a run of format 1 may hold a credential
    settings = {key: x for key, x in stored.items() if not key.startswith(_INCIDENTAL)}
    start = Path(str(settings.get("model.path")))
    if follow and os.path.isdir(start) and RunFolder(start).holds_run():
        del settings["model.path"]
        settings |= {
            f"start.{key}": x for key, x in essential_settings(RunFolder(start), False).items()
        }
    return settings


def _label(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    stem, *others = {re.sub(r"[\W_]*(seed)?[\W_]*\d+$", "", x) for x in names}  # without the seeds
    return f"{stem if stem and not others else names[0]} ({len(names)} seeds)"


def _differences(own: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> str:
    keys = [key for key in own if any(other.get(key, own[key]) != own[key] for other in everyone)]
    keys.sort(key=lambda key: key != "recipe")
    shown = [f"{key}={own[key]}" for key in keys[:_NAMED_DIFFERENCES]]
    return ", ".join(shown + ["…"] * (len(keys) > len(shown)))


def _series(records: Sequence[Record]) -> dict[str, list[tuple[int, float]]]:
    """By metric, its steps and values. A value that is not a finite number leaves a gap."""
    series: dict[str, list[tuple[int, float]]] = {}
    validations = {record["step"]: record for record in comparable(records)}
    sample = _sample(records)
    judged = by_tag(validations[max(validations)], "success") if validations else {}
    for record in records:
        plotted = {name: x for name, x in record.items() if _PLOTTED.fullmatch(name)}
        if record["step"] in validations:
            rates, rewards = by_tag(record, "success"), by_tag(record, "reward")
            plotted |= {f"val/{tag}/success": x for tag, x in rates.items()}
            plotted |= {f"val/{tag}/reward": x for tag, x in rewards.items() if tag not in judged}
            plotted |= {f"val/{tag}/score": x for tag, x in by_tag(record, SCORE).items()}
        for name, value in (plotted | _collapse(record, sample)).items():
            if _is_finite(value):
                series.setdefault(name, []).append((record["step"], float(f"{value:.5g}")))
    return series


def _sample(records: Sequence[Record]) -> str:
    """The one kind of collapse sample that a run is drawn by: first turns, if they ever tell."""
    telling = (sample for sample in SAMPLES if any(_collapse(record, sample) for record in records))
    return next(telling, SAMPLES[0])


def _collapse(record: Record, sample: str) -> dict[str, Any]:
    """Nothing for a step without a check, or with fewer than two prompts to tell apart."""
    found = {name: record.get(f"{sample}/{metric}", math.nan) for name, metric in _COLLAPSE.items()}
    entropy, information, bound = found["entropy"], found["information"], found["bound"]
    if not (all(map(_is_finite, (entropy, information, bound))) and bound > 0):
        return {}
    found = {f"collapse/{name}": value for name, value in found.items()}
    return found | {"plane/information": information / bound}


def _last_regime(records: Sequence[Record]) -> str | None:
    name = f"{_sample(records)}/regime"
    return next((x[name] for x in reversed(records) if x.get(name) in REGIMES), None)


def _warnings(records: Sequence[Record]) -> Iterator[tuple[int, str]]:
    """The steps at which each warning's condition began."""
    for metric, name in _WARNINGS.items():
        for earlier, record in itertools.pairwise([{}, *records]):
            if record.get(metric) and not earlier.get(metric):
                yield record["step"], name


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
