"""The four registries of functions that make up an algorithm. docs/extending.md describes them.

This imports no JAX, so that settings can be checked at once.
"""

import ast
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ragen_jax import user_code
from ragen_jax.errors import InputError, unknown
from ragen_jax.names import AGGREGATIONS

Function = TypeVar("Function", bound=Callable)


@dataclass(frozen=True)
class EstimatorTraits:
    """What an advantage estimator needs of the rest of the step."""

    critic: bool = False  # it reads `batch.values`, which are trained towards advantage + value
    aggregation: str = "token-mean"  # of the loss, where `algorithm.aggregation` is auto
    whiten: bool = False  # its advantages are then z-scored over all trained tokens
    compares: bool = False  # it compares the episodes of a group, so a group needs two
    by_turn: bool = False  # it needs each turn's own reward, which normalisation would merge
    outcome_reward: bool = False  # the return sits on the last token, unless `turn_scores`

    def __post_init__(self) -> None:
        if self.aggregation not in AGGREGATIONS:
            raise unknown("aggregation", str(self.aggregation), AGGREGATIONS)


@dataclass(frozen=True)
class ScoreTraits:
    """What settings a filter score does not combine with."""

    compares: bool = False  # it is a spread, so a group needs two episodes
    signed: bool = False  # it can be negative, so it cannot be a weight


@dataclass(frozen=True)
class ShaperTraits:
    """When a reward shaper runs."""

    after_reference: bool = False  # after the filter, with `batch.reference_log_probs`
    always: bool = False  # it is part of every run, and settings of its own govern it


@dataclass(frozen=True)
class TermTraits:
    """What a loss term needs."""

    reference: bool = False  # it reads `batch.reference_log_probs`
    always: bool = False  # as for a shaper


Traits = TypeVar("Traits")


@dataclass(frozen=True)
class Extension(Generic[Traits]):
    """A function, with the setting that chose it and the name that it was chosen by."""

    setting: str
    name: str
    function: Callable[[Any], Any]
    traits: Traits

    @property
    def is_builtin(self) -> bool:
        """Whether it is the library's own, whose metrics are `train/*` and not `custom/*`."""
        # Not by `__module__`, which a user's wrapper copies from the function that it wraps.
        module = getattr(self.function, "__globals__", {}).get("__name__", "")
        return module.startswith("ragen_jax.")


class Registry(Generic[Traits]):
    """The functions that one setting chooses from."""

    def __init__(self, setting: str, traits: type[Traits], module: str) -> None:
        self.setting, self._module = setting, module
        self._traits: type[Traits] = traits
        self._registered: dict[str, Extension[Traits]] = {}
        self._declared: list[Extension[Traits]] = []  # also those whose name another has taken

    def register(self, name: str, **traits: Any) -> Callable[[Function], Function]:
        """A decorator. The setting then takes `name`, and the function has these traits."""
        if not isinstance(name, str) or not name or set(name) & set(":,"):
            raise InputError('register takes a name without : or , as in register("mine").')
        for trait in traits.keys() - (known := vars(self._traits()).keys()):
            raise unknown(f"trait of {name}:", trait, known)

        def add(function: Function) -> Function:
            extension = Extension(self.setting, name, function, self._traits(**traits))
            if name in self._builtin and not extension.is_builtin:
                raise InputError(f"{self.setting} has a built-in {name}. Choose another name.")
            self._registered[name] = extension
            self._declared.append(extension)
            return function

        return add

    @property
    def choices(self) -> list[str]:
        """The names that the setting takes, besides FILE.py:FUNCTION and MODULE:FUNCTION."""
        known = self._builtin | {name: x.traits for name, x in self._registered.items()}
        return [name for name, traits in known.items() if not getattr(traits, "always", False)]

    def get(self, name: str) -> Extension[Traits]:
        """The function that a setting's value names. This runs a user's file."""
        if ":" in name:
            function = user_code.load(name, "function", _is_function)
            return Extension(self.setting, name, function, self._traits_of(function))
        if name not in self.choices:
            error = unknown(f"{self.setting}:", name, self.choices)
            raise InputError(f"{error} Or name a function of your own, as in ideas.py:mine.")
        importlib.import_module(f"ragen_jax.algos.{self._module}")
        return self._registered[name]

    def chosen(self, names: tuple[str, ...]) -> tuple[Extension[Traits], ...]:
        """Those that are part of every run, and then these."""
        importlib.import_module(f"ragen_jax.algos.{self._module}")
        always = [self._registered[x] for x in self._builtin if x not in self.choices]
        return tuple(always + [self.get(x) for x in names])

    def traits(self, name: str) -> Traits:
        """Of what `get` gives, but without importing JAX for a built-in function."""
        return self._builtin[name] if self.is_builtin(name) else self.get(name).traits

    def is_builtin(self, name: str) -> bool:
        """Whether `name` is one of the library's own choices."""
        return name in self._builtin and name in self.choices

    def name_of(self, function: Callable) -> str:
        """The name that a function is registered under, which by default is its own.

        Further functions of one name, such as lambdas, become `name#2` and so on.
        """
        for found in self._registered.values():
            if found.function is function:
                return found.name
        name = getattr(function, "__name__", type(function).__name__)
        if name in self._registered and name not in self._builtin:
            name += f"#{sum(user_code.plain_name(x) == name for x in self._registered) + 1}"
        self.register(name, **vars(self._traits_of(function)))(function)
        return name

    def _traits_of(self, function: Callable) -> Traits:
        return next((x.traits for x in self._declared if x.function is function), self._traits())

    @functools.cached_property
    def _builtin(self) -> dict[str, Traits]:
        """Read from the decorators in the source, since importing it would import JAX."""
        tree = ast.parse(
            Path(__file__).with_name("algos").joinpath(f"{self._module}.py").read_bytes()
        )
        return {
            ast.literal_eval(call.args[0]): self._traits(
                **{str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
            )
            for node in tree.body
            for call in getattr(node, "decorator_list", ())
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".register")
        }


def names_in(value: str | Sequence[str]) -> list[str]:
    """Of a setting that takes one function, or of one that takes several."""
    return [value] if isinstance(value, str) else list(value)


def _is_function(value: Any) -> bool:
    return callable(value) and not inspect.isclass(value)


estimators = Registry("algorithm.estimator", EstimatorTraits, "advantages")
filter_scores = Registry("filter.score", ScoreTraits, "filters")
shapers = Registry("algorithm.shaping", ShaperTraits, "rewards")
loss_terms = Registry("algorithm.extra_loss", TermTraits, "losses")
REGISTRIES: dict[str, Registry] = {
    x.setting: x for x in (estimators, filter_scores, shapers, loss_terms)
}
