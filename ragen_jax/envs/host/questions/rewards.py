"""Calls reward functions that have TRL's signature, and checks what they return."""

import collections
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from ragen_jax.envs.host.protocol import Ending
from ragen_jax.errors import InputError

_LARGEST = 1e30  # well within float32
SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Reward(NamedTuple):
    name: str
    function: Callable
    weight: float = 1.0


class Sample(NamedTuple):
    """A finished episode, as reward functions see it."""

    prompt: Any
    completion: Any
    completion_ids: list[int]
    columns: dict[str, Any]


def check_arguments(reward: Reward, available: Collection[str]) -> None:
    """Raises if the function needs a column that no row has."""
    for name, parameter in inspect.signature(reward.function).parameters.items():
        is_needed = parameter.default is parameter.empty and "VAR_" not in parameter.kind.name
        if is_needed and name not in (*SUPPLIED, *available):
            raise InputError(
                f"the reward function {reward.name} takes `{name}`, and no row has that column. "
                f"Beside prompt, there are: {', '.join(available) or 'none':.200}."
            )


def score(
    rewards: Sequence[Reward],
    samples: Sequence[Sample],
    step: int,
    verdict: str,
    more: Mapping[str, Any],
    wait_for: Callable[[Any], Any],
) -> list[Ending]:
    """An episode is a success if the reward named `verdict` is at least 1, where it applies."""
    metrics: list[dict[str, Any]] = [{} for _ in samples]
    logged = collections.defaultdict(list)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for own, value in zip(metrics, values, strict=True):
            is_number = isinstance(value, int | float) and abs(value) < _LARGEST
            own[f"extra/{column}"] = value if is_number else str(value)

    def log_metric(name: str, value: float) -> None:
        if abs(value) < _LARGEST:
            logged[f"info/{name}"].append(float(value))

    offered = {name: [x.columns[name] for x in samples] for name in samples[0].columns} | {
        "prompts": [x.prompt for x in samples],
        "completions": [x.completion for x in samples],
        "completion_ids": [x.completion_ids for x in samples],
        "trainer_state": SimpleNamespace(global_step=step),
        "log_extra": log_extra,
        "log_metric": log_metric,
        **more,
    }
    table = [_checked(x, wait_for(_call(x.function, offered)), len(samples)) for x in rewards]
    endings = []
    for own, values in zip(metrics, zip(*table, strict=True), strict=True):
        given = {x: value for x, value in zip(rewards, values, strict=True) if value is not None}
        named = {f"rewards/{x.name}": value for x, value in given.items()}
        own |= named | {name: sum(x) / len(x) for name, x in logged.items()}
        total = sum(x.weight * value for x, value in given.items()) if given else None
        judged = named.get(f"rewards/{verdict}")
        success = None if judged is None else judged >= 1
        endings.append(Ending(total, success, own, unjudged=bool(verdict) and judged is None))
    return endings


def _call(function: Callable, offered: Mapping[str, Any]) -> Any:
    named = inspect.signature(function).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in named.values())
    return function(**{name: x for name, x in offered.items() if takes_all or name in named})


def _checked(reward: Reward, result: Any, count: int) -> list[float | None]:
    """As in TRL, NaN says what None does."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise InputError(
            f"the reward function {reward.name} returned {result!r:.60}, and not a list with a "
            "number or None for each completion."
        )
    if len(values) != count:
        raise InputError(
            f"the reward function {reward.name} returned {len(values)} reward(s) for {count} "
            "completion(s)."
        )
    for value in values:
        if value is not None and (not hasattr(value, "__float__") or abs(float(value)) > _LARGEST):
            raise InputError(
                f"the reward function {reward.name} gave {value!r:.60}, which is neither a finite "
                "number nor None."
            )
    return [None if x is None or math.isnan(x) else float(x) for x in values]
