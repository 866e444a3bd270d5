"""An environment class in a user's file or module."""

import inspect

from ragen_jax import user_code
from ragen_jax.errors import InputError


def load_class(name: str) -> type:
    """The environment that FILE.py:CLASS or MODULE:CLASS names."""
    check_class(kind := user_code.load(name, "class", inspect.isclass))
    return kind


def check_class(kind: type) -> None:
    """Refuses what cannot be an environment."""
    if not isinstance(kind, type) or not all(hasattr(kind, name) for name in ("reset", "step")):
        raise InputError(f"{kind!r} is no environment, which is a class with reset and step.")
