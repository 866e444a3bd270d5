"""The fields of a model's JSON file, with errors that name them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragen_jax.errors import InputError
from ragen_jax.models.huggingface.files import unusable


@dataclass(frozen=True)
class Fields:
    """Checked access to one JSON object. A null counts as absent."""

    file: Path
    content: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.content.get(name)
        return default if value is None else value

    def required(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        if value is None:
            raise unusable(self.file, f"lacks the field {name!r}. Restore the model's own file.")
        return value

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.required(name, default)
        if type(value) is not int or value < least:
            raise self.invalid(name, f"an integer of at least {least}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.required(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(name, "a positive number")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self.get(name, False)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return value

    def with_defaults(self, **defaults: Any) -> "Fields":
        """They stand in for fields that are left out, and not for those that are null."""
        return Fields(self.file, defaults | self.content)

    def invalid(self, name: str, expected: str) -> InputError:
        return unusable(self.file, f"has {name}={self.get(name)!r}. It must be {expected}.")

    def unsupported(self, name: str, alternative: str) -> InputError:
        problem = f"has {name}={self.get(name)!r}, which is not supported."
        return unusable(self.file, f"{problem} Choose a model {alternative}.")
