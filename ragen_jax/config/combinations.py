"""The one table of options that do not combine. Any other pair does."""

from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax.config.loading import flatten
from ragen_jax.errors import InputError
from ragen_jax.extensions import Registry, estimators, filter_scores
from ragen_jax.names import GRADIENT_BUCKETS


class Not(NamedTuple):
    """Any value but these."""

    values: tuple

    def __contains__(self, value: Any) -> bool:
        return value not in self.values


class Having:
    """The functions of a registry that have these traits."""

    def __init__(self, registry: Registry, **traits: bool) -> None:
        self._registry, self._traits = registry, traits

    def __contains__(self, name: str) -> bool:
        return self._traits.items() <= vars(self._registry.traits(name)).items()


class Conflict(NamedTuple):
    """Settings that are refused together."""

    when: dict[str, Any]  # settings, each with the values that the conflict is about
    reason: str


_ALONE = {"train.group_size": (1,)}
_NORMALIZED = {"algorithm.normalize": Not(("identity",))}
_SOFT = {"filter.strategy": ("soft",)}
_STRATA = {"strata.enabled": (True,)}
_PROMPTED = {"eval.method": Not(("plain",))}
_SPREADS = Having(filter_scores, compares=True)
_OWN_REWARDS = "StraTA has rewards of its own"
_BY_SPREAD = "a group of one has no spread to be chosen by"
_NO_TOTAL = "normalisation is of an episode's total, and this keeps each turn's reward apart"

CONFLICTS_IN_PLAY = (  # these hold for evaluation too
    Conflict(
        {"eval.swap_strategies": (True,), "strata.enabled": (False,)}, "there are no strategies"
    ),
    Conflict(_PROMPTED | _STRATA, "StraTA has prompts of its own"),
    Conflict(
        _PROMPTED | {"rollout.enable_think": (False,)},
        "ReAct reasons before each action, so turn that on and give rollout.max_reply room for it",
    ),
    Conflict(
        {"model.step": Not(("latest",)), "model.path": ("builtin",)}, "only a run folder has steps"
    ),
)
CONFLICTS = (
    Conflict(
        _STRATA | {"algorithm.estimator": Not(("grpo",))},
        "StraTA's advantages are z-scores with no critic, so choose grpo",
    ),
    Conflict(_STRATA | _NORMALIZED, _OWN_REWARDS),
    Conflict(_STRATA | {"algorithm.shaping": Not(((),))}, _OWN_REWARDS),
    Conflict(_STRATA | {"algorithm.grounding_coef": Not((0,))}, _OWN_REWARDS),
    Conflict(
        _STRATA | {"diagnostics.gradients_every": Not((0,))},
        "the analysis is of a loss over one sub-batch",
    ),
    Conflict(
        _STRATA | {"warm_start.actions": ("solver",)},
        "StraTA's demonstrations follow a naive plan",
    ),
    Conflict(
        _STRATA | {"warm_start.data": Not(("",))},
        "transcripts do not teach strategies or judgments",
    ),
    Conflict(
        {"warm_start.data": Not(("",)), "warm_start.steps": (0,)}, "the file would not be used"
    ),
    Conflict(
        {"warm_start.min_reward": Not((0,)), "warm_start.filter": Not(("reward",))},
        "only the filter `reward` has a threshold",
    ),
    Conflict(
        _ALONE | {"algorithm.estimator": Having(estimators, compares=True)},
        "this estimator compares the episodes of a group",
    ),
    Conflict(
        _ALONE | _NORMALIZED | {"algorithm.normalize_over": ("group",)},
        "a group of one always normalises to 0",
    ),
    Conflict(_ALONE | {"filter.score": _SPREADS, "filter.value": Not((1,))}, _BY_SPREAD),
    Conflict(_ALONE | {"filter.score": _SPREADS, "filter.include_zero": (False,)}, _BY_SPREAD),
    Conflict(_ALONE | _SOFT, _BY_SPREAD),
    Conflict(
        {
            "algorithm.turn_scores": (True,),
            "algorithm.estimator": Having(estimators, compares=True, by_turn=False),
        },
        "this estimator sums an episode's rewards; gae, bi_level_gae and gigpo use each turn's",
    ),
    Conflict(_NORMALIZED | {"algorithm.turn_scores": (True,)}, _NO_TOTAL),
    Conflict(_NORMALIZED | {"algorithm.estimator": Having(estimators, by_turn=True)}, _NO_TOTAL),
    Conflict(
        _SOFT | {"filter.score": Having(filter_scores, signed=True)},
        "a weight must not be negative, and this score can be",
    ),
    Conflict(_SOFT | {"filter.type": ("smallest",)}, "a weight grows with the score"),
    Conflict(
        _SOFT | {"filter.loss_scaling": Not(("none",))},
        "loss scaling is by the share of groups dropped, and weighting drops none",
    ),
    Conflict(
        {"rollout.window": Not((-1,)), "rollout.context_mode": ("full",)},
        "the full mode forgets nothing; limited_multi_turn and single_turn take a window",
    ),
    Conflict(
        {"algorithm.grounding_coef": Not((0,)), "rollout.enable_think": (False,)},
        "there is no reasoning to check",
    ),
    Conflict(
        {"diagnostics.gradients_every": Not((0,)), "train.groups": range(GRADIENT_BUCKETS)},
        f"each of the {GRADIENT_BUCKETS} variance buckets needs a group",
    ),
)


def check_combinations(config: ConfigDict, conflicts: tuple[Conflict, ...] = CONFLICTS) -> None:
    """Raises for the first of `conflicts` that the config has."""
    settings = flatten(config)
    for when, reason in conflicts:
        if all(settings[name] in values for name, values in when.items()):
            *others, last = (f"{name}={settings[name]}" for name in when)
            raise InputError(f"{', '.join(others)} and {last} do not combine: {reason}.")
