"""Reading a config file, and changing settings by their dotted names."""

import inspect
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ragen_jax.config.custom import set_custom
from ragen_jax.config.defaults import REMOVED, SETTINGS, default_config
from ragen_jax.config.dotted import dotted
from ragen_jax.config.origins import FLAG, PRESET, note_origin, origins_of
from ragen_jax.config.questions import as_setting, code_in, is_of_questions
from ragen_jax.envs.host.data_files import DATA_SETTINGS, split_sources
from ragen_jax.envs.registry import all_settings
from ragen_jax.errors import InputError, raised_in, unknown
from ragen_jax.extensions import REGISTRIES, names_in
from ragen_jax.user_code import anchored

_PACKAGE = Path(__file__).parents[1]
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TAG_TYPE = re.compile(r"envs\.([\w-]+)\.type")
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "names split by commas",
}


def load_python_config(name: str) -> tuple[ConfigDict, str]:
    """The config for `FILE[:VARIANT]` or `PRESET[:VARIANT]`, and a name for its run."""
    source, colon, variant = name.rpartition(":")
    if not colon or variant.endswith(".py"):  # the colon of a Windows drive
        source, variant = name, ""
    path = _find(source)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if not callable(get_config):
            raise InputError(f"{path} must define get_config(), as the files in configs/ do.")
        if variant and not inspect.signature(get_config).parameters:
            raise InputError(f"{path} has no variants, so remove ':{variant}'.")
        config = get_config(variant) if variant else get_config()
    except InputError:
        raise
    except Exception as error:  # the file is the user's program
        raise raised_in(str(path), error) from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {path} returned {config!r} instead of a ConfigDict.")
    return _checked(config, path), "-".join(filter(None, [path.stem, variant]))


def _checked(made: ConfigDict, path: Path) -> ConfigDict:
    """What the file made, with all settings, each of its right type."""
    defaults, found = flatten(config := default_config()), origins_of(made)
    bundled = path.resolve() == presets().get(path.stem, Path()).resolve()
    own = f"{PRESET} {path.stem}" if bundled else f"file {path}"
    for name, value in flatten(apply(config, flatten(made))).items():
        origin = found.get(name, own if value != defaults.get(name) else "")
        note_origin(config, {name: value}, own if origin in (PRESET, FLAG) else origin)
    return config


def presets() -> dict[str, Path]:
    """The bundled config files, by name."""
    # A wheel carries the presets inside the package; a clone has them beside it.
    in_wheel = _PACKAGE / "presets"
    folder = in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in folder.glob("*.py")}


def _find(source: str) -> Path:
    if os.path.isfile(path := os.path.expanduser(source)):
        return Path(path)
    if source not in presets():
        raise unknown("config file or preset", source, presets())
    return presets()[source]


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Every setting, by its dotted name."""
    return dotted(config.to_dict())


def apply(config: ConfigDict, changes: Mapping[str, Any], origin: str = "") -> ConfigDict:
    """Sets each dotted name, in place. Text is read as the type that the setting has.

    A recipe is set first, so that the other changes override it. `envs.<Tag>.type` makes a tag.
    """
    changes = dict(changes)
    for tag in [found[1] for found in map(_TAG_TYPE.fullmatch, changes) if found]:
        kind = changes[f"envs.{tag}.type"] = anchored(str(changes[f"envs.{tag}.type"]))
        if not same_class(kind, config.envs.get(tag, {}).get("type", "")):
            set_tag(config, tag, all_settings(kind))
    current = flatten(config)
    for name, value in sorted(changes.items(), key=lambda change: change[0] != "recipe"):
        if name in REMOVED:
            raise InputError(REMOVED[name])
        if name.startswith("custom."):
            note_origin(config, {name: set_custom(config, name, value)}, origin)
            continue
        if name not in current:
            section, _, rest = name.partition(".")
            if section == "envs" and rest.partition(".")[0] not in config.envs:
                raise unknown("environment tag", rest.partition(".")[0], config.envs)
            raise unknown("setting", name, current)
        if is_of_questions(name, current):
            value = as_setting(name, value)
        convert = _convert_functions if name in REGISTRIES else _convert
        converted = {name: convert(name, value, type(current[name]))}
        config.update_from_flattened_dict(converted)
        note_origin(config, converted, origin)
    return config


def named_files(config: ConfigDict) -> list[Path]:
    """The files and folders that a config reads: levels, data sets, and a user's code."""
    values, settings = (
        [
            config.train.levels,
            config.eval.levels,
            config.model.chat_template,
            config.warm_start.data,
        ],
        flatten(config),
    )
    for name, value in settings.items():
        if code := code_in(name, settings):
            values += [x.rpartition(":")[0] for x in code]
        elif name.startswith("envs.") and isinstance(value, str):
            values += split_sources(value.rpartition(":")[0] if name.endswith(".type") else value)
        elif name in REGISTRIES:
            values += [x.rpartition(":")[0] for x in names_in(value)]
    return [Path(x) for x in map(os.path.expanduser, values) if os.path.exists(x)]


def same_class(kind: str, other: str) -> bool:
    """A user's file may have moved."""
    return kind.rpartition(":")[1:] == other.rpartition(":")[1:]


def set_tag(config: ConfigDict, tag: str, settings: Mapping[str, Any]) -> None:
    """Makes or replaces `envs.<tag>`, with all its settings."""
    with config.unlocked(), config.ignore_type():
        config.envs[tag] = ConfigDict(settings)


def _convert(name: str, value: Any, kind: type) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, list | tuple) and name.endswith(DATA_SETTINGS):
        value = ",".join(map(str, value))
    try:
        if kind is tuple:
            return _convert_list(name, value)
        if isinstance(value, str):
            return _BOOLEANS[value.lower()] if kind is bool else kind(value)
        if type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return float(value)
    except (KeyError, OverflowError, TypeError, ValueError):
        pass
    expected = "whole numbers split by commas" if name.endswith(".shares") else _EXPECTED[kind]
    raise InputError(f"Setting {name} is {value!r}, but must be {expected}.")


def _convert_functions(name: str, value: Any, kind: type) -> Any:
    """A function itself is registered, and stands here by its name."""
    if callable(value):
        value = REGISTRIES[name].name_of(value)
    elif isinstance(value, list | tuple):
        value = [REGISTRIES[name].name_of(x) if callable(x) else x for x in value]
    value = _convert(name, value, kind)
    return anchored(value) if kind is str else tuple(map(anchored, value))


def _convert_list(name: str, value: Any) -> tuple:
    if name.startswith("output.") and value in (None, "null", "None"):
        return SETTINGS[name].default
    parts = value.strip("()[]").split(",") if isinstance(value, str) else value
    if name.endswith(".shares"):
        return tuple(int(str(one)) for one in parts if str(one).strip())
    return tuple(filter(None, (str.strip(one, " '\"") for one in parts)))
