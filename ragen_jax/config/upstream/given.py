"""The keys that a user has set, merged as Hydra merges them, with their `${...}` references."""

import copy
import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ragen_jax.config.dotted import nested
from ragen_jax.config.upstream.reading import COMMAND_LINE, Layer
from ragen_jax.errors import InputError, first_line

Change = tuple[str, str, Any]  # upstream's key, our setting, and its value

_MOST_REFERENCES = 100  # that one value draws on, directly or not
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.\w+:\s*)?(\.*)([\w.-]*)")
_RESOLVERS = {
    "mul": lambda a, b: (a + 0) * (b + 0),  # of numbers only, and not of text
    "int_div": lambda a, b: int(a // b),
    "not": lambda x: not x,
    "now": lambda pattern: time.strftime(pattern),
}


class Given:
    """`defaults` only serve references. A key of a later layer has a higher rank, and wins."""

    def __init__(self, layers: Sequence[Layer], defaults: Mapping[str, Any]) -> None:
        self.places = {key: place for layer in layers for key, place in layer.places.items()}
        self.ranks = {key: rank for rank, layer in enumerate(layers) for key in layer.places}
        self.verls = {key for layer in layers if layer.is_verls for key in layer.places}
        self.idle: dict[str, str] = {}  # keys without effect, each with a reason if it needs one
        self._tree = nested(defaults)
        for layer in layers:
            _merge(self._tree, layer.tree)

    def get(self, key: str, default: Any = None) -> Any:
        """`default` if the key is not set, or is null."""
        value = self.effective(key) if key in self.places else None
        return default if value is None else value

    def converted(self, key: str, convert: Callable[[Any], Any], default: Any = None) -> Any:
        """`convert` raises a `ValueError` that says what is expected."""
        value = self.get(key, default)
        try:
            return convert(value)
        except ValueError as error:
            raise self.fault(key, f"is {value!r}, but must be {error}.") from error

    def flag(self, key: str) -> bool | None:
        if (value := self.get(key)) not in (None, True, False):
            raise self.fault(key, f"is {value!r}, but must be true or false.")
        return value

    def rank(self, key: str) -> int:
        """-1 if the key is not set."""
        return -1 if self.get(key) is None else self.ranks[key]

    def is_typed(self, key: str) -> bool:
        return self.places.get(key) == COMMAND_LINE

    def effective(self, key: str) -> Any:
        value = self._unresolved(key.split("."))
        if "${" not in str(value) and value != "???":
            return value
        self._count_references(key)
        try:
            value = OmegaConf.select(self._omegaconf, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise self.fault(key, f"cannot be resolved: {first_line(error)}") from error
        return value

    def entry(self, section: str, name: str) -> Any:
        """Of a table whose names may have dots, which the command line takes for nesting."""
        table = self._unresolved([section])
        if not isinstance(table, dict):
            return None
        found, typed = copy.deepcopy(table.get(name)), self.effective(f"{section}.{name}")
        if "." in name and isinstance(found, dict):
            _merge(found, typed or {})
            return found
        return typed

    def fault(self, key: str, problem: str) -> InputError:
        return InputError(f"{key} ({self.places.get(key, 'by default')}) {problem}")

    @functools.cached_property
    def _omegaconf(self) -> Any:
        for name, resolver in _RESOLVERS.items():
            if not OmegaConf.has_resolver(name):
                OmegaConf.register_resolver(name, resolver)  # type: ignore[arg-type]
        return OmegaConf.create(self._tree)

    def _unresolved(self, path: Sequence[str]) -> Any:
        value: Any = self._tree
        for part in path:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def _count_references(self, key: str) -> None:
        """OmegaConf resolves each anew, so a few lines could otherwise take for ever."""
        pending = [key.split(".")]
        for path in pending:
            if isinstance(value := self._unresolved(path), dict):
                pending += [[*path, name] for name, x in value.items() if "${" in str(x)]
                continue
            for dots, name in _REFERENCE.findall(str(value)):
                start = path[: -len(dots)] if dots else []
                pending.append([*start, *filter(None, name.split("."))])
            if len(pending) > _MOST_REFERENCES:
                many = f"draws on itself, or on over {_MOST_REFERENCES} references, the limit."
                raise self.fault(key, many)


def _merge(tree: dict[str, Any], stronger: Mapping[str, Any]) -> None:
    for name, value in stronger.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            _merge(tree[name], value)
        elif value is not None or not isinstance(tree.get(name), dict):  # an empty section
            tree[name] = copy.deepcopy(value)
