"""Settings as a run keeps them: from every earlier format, and with what must be given anew."""

import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ragen_jax import user_code
from ragen_jax.config.defaults import REMOVED, default_config
from ragen_jax.config.dotted import nested
from ragen_jax.config.loading import apply, flatten, set_tag
from ragen_jax.config.origins import note_origin, origins_of
from ragen_jax.config.questions import code_in
from ragen_jax.envs.host.secrets import HIDDEN, in_variables, is_hidden
from ragen_jax.envs.registry import TYPES, all_settings
from ragen_jax.errors import InputError

UNSANDBOXED = ".run_without_sandbox"
# What a run that lacks the setting was trained with, where that is not today's default.
_FORMAT_1 = {"rollout.actions_left": "budget", "strata.min_std": 0.0}
_OUR_TASK = "ragen_jax.envs.host.questions.lockers"
_RUN_AS_CODE = (".type", ".id", ".program", ".project")


def is_given_anew(name: str, value: Any) -> bool:
    """By a command. What the class can read from a variable need not be on a command line."""
    is_private = is_hidden(name, value) and value not in in_variables()
    return is_private or (name.endswith(UNSANDBOXED) and bool(value))


def upgraded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings by today's names."""
    return _FORMAT_1 | {name: x for name, x in settings.items() if name not in REMOVED}


def from_stored(settings: Mapping[str, Any]) -> ConfigDict:
    """A run's config. A user's environment file is neither needed nor run until it is played."""
    config, settings = default_config(), upgraded(settings)
    for tag, own in nested(settings).get("envs", {}).items():
        if ":" in str(own.get("type")):
            own = {name: tuple(x) if isinstance(x, list) else x for name, x in own.items()}
            set_tag(config, tag, own)
    return apply(config, {name: x for name, x in settings.items() if not _is_own_type(name, x)})


def copied(config: ConfigDict) -> ConfigDict:
    """With the origins of its settings."""
    copy = from_stored(settings := flatten(config))
    for name, origin in origins_of(config).items():
        note_origin(copy, {name: settings[name]}, origin)
    return copy


def _is_own_type(name: str, value: Any) -> bool:
    return name.endswith(".type") and ":" in str(value)


def make_playable(
    config: ConfigDict, folder: Path, given: Collection[str], split: str = "val"
) -> None:
    """Completes a stored `config`, to which the settings `given` have been applied.

    A folder may come from anyone, so only the user can let code run unconfined.
    """
    tags = config.train.tags if split == "train" else config.eval.tags
    for name, value in (settings := flatten(config)).items():
        tag = name.split(".")[1] if name.startswith("envs.") else None
        if name in given or tag not in tags:
            continue
        if name.endswith(UNSANDBOXED):
            apply(config, {name: False})
        elif (name.endswith(_RUN_AS_CODE) and _is_within(name, str(value), folder)) or any(
            _is_within(".type", x, folder) for x in code_in(name, settings)
        ):
            raise InputError(
                f"{name} is {value!r}, which is code that came with the run's folder. If you "
                f"trust it, name it yourself: --config.{name}=..."
            )
        elif library := next(filter(_is_of_a_library, code_in(name, settings)), None):
            raise InputError(
                f"{name} names {library}, which the run's rows or its model could make do "
                f"anything. If you trust the run, name it yourself: --config.{name}=..."
            )
    for tag in tags:
        own = config.envs.get(tag, {})
        for name in [name for name in own if own[name] == HIDDEN]:
            own[name] = all_settings(own.type).get(name, "")
            warnings.warn(
                f"envs.{tag}.{name} looks like a credential, so the run has not kept it. It takes "
                "its class's default unless you give it.",
                stacklevel=2,
            )


def _is_of_a_library(reference: str) -> bool:
    """And not of the user's own file. Such code, as `subprocess`'s does, obeys its arguments."""
    source = reference.rpartition(":")[0]
    if reference in user_code.GIVEN or source == _OUR_TASK:
        return False
    package = "" if source.endswith(".py") else source.partition(".")[0]
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return package in (*sys.stdlib_module_names, "ragen_jax") or any(
        _is_within(".type", reference, Path(x).resolve())
        for x in (*folders, os.path.dirname(user_code.__file__))
    )


def _is_within(name: str, value: str, folder: Path) -> bool:
    """Whether a file, a folder or a module is found under `folder`."""
    if not value or value in TYPES:
        return False
    paths = [Path(value).expanduser()]
    if name.endswith((".type", ".id")):
        source = value.rpartition(":")[0]
        paths = [Path(source).expanduser()] if source.endswith(".py") else _module_files(source)
    return any(
        place.is_relative_to(folder)
        for path in paths
        if os.path.exists(path)
        for place in (Path(os.path.abspath(path)), path.resolve(), path.parent.resolve())
    )


def _module_files(module: str) -> list[Path]:
    """Where an import would look, without importing the packages on the way."""
    parts = module.split(".") if module else []
    stems = [Path(entry, *parts[: n + 1]) for entry in sys.path for n in range(len(parts))]
    return [Path(f"{stem}{end}") for stem in stems for end in (".py", ".pyc", "/__init__.py")]
