"""The settings of the type `questions`, which name code and may be given as Python objects."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ragen_jax import user_code
from ragen_jax.envs.host.data_files import DATA_SETTINGS
from ragen_jax.envs.host.questions.env import CODE_SETTINGS, listed
from ragen_jax.envs.host.questions.prompts import saved_rows
from ragen_jax.errors import InputError

TYPE = "questions"


def is_of_questions(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether this is a setting of a tag of that type."""
    return name.startswith("envs.") and settings.get(f"{name.rpartition('.')[0]}.type") == TYPE


def may_name_code(name: str) -> bool:
    """Whether this setting would name code under that type."""
    return name.startswith("envs.") and name.rpartition(".")[2] in CODE_SETTINGS


def code_in(name: str, settings: Mapping[str, Any]) -> list[str]:
    """The user's functions and classes that this setting names, if it is such a one."""
    names_code = is_of_questions(name, settings) and may_name_code(name)
    return [x for x in listed(settings[name]) if ":" in x] if names_code else []


def as_setting(name: str, value: Any) -> Any:
    """A function stands in a config by a name, and rows by the path of a file that holds them."""
    field = name.rpartition(".")[2]
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    if field in CODE_SETTINGS:
        if isinstance(value, Mapping):
            raise InputError(f"Setting {name} is a dict. Give each environment a tag of its own.")
        parts = value if is_several else listed(value) if isinstance(value, str) else [value]
        return ",".join(
            user_code.reference_to(x) if callable(x) else user_code.anchored(str(x)) for x in parts
        )
    if field == "success" and callable(value):
        return user_code.plain_name(user_code.reference_to(value))
    if field == "reward_weights" and not isinstance(value, str):
        return ",".join(map(str, value if is_several else [value]))
    if name.endswith(DATA_SETTINGS) and is_several:
        if isinstance(value, Mapping) or hasattr(value, "columns"):  # which would give their names
            kind = type(value).__name__
            raise InputError(f"Setting {name} is a {kind}, but must be a list with a dict a row.")
        rows = list(value)
        return rows if all(isinstance(x, str | os.PathLike) for x in rows) else saved_rows(rows)
    return value
