"""Hydra's YAML files and `key=value` overrides, read into upstream's own keys."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ragen_jax.config.upstream.names import NAMES
from ragen_jax.config.yaml_files import not_yaml, read_yaml
from ragen_jax.errors import InputError, first_line, unknown

SUFFIXES = (".yaml", ".yml")
COMMAND_LINE = "the command line"
TRAINER = "ppo_trainer"  # verl's own file, which has hundreds of keys that RAGEN never uses

_HYDRAS = Path("config")  # where upstream's programs look
_MOST_FILES = 64  # that one config draws on
_TABLES = ("grid_lookup", "grid_vocab")  # each is one value, not a section
_TEXTS = ("name", "dir", "path", "url")  # how the keys end whose values stay as typed


class Layer(NamedTuple):
    """One file, or the command line."""

    tree: dict[str, Any]
    places: dict[str, str]  # of each dotted key
    is_verls: bool = False


def is_upstream_name(name: str) -> bool:
    """Whether `--config` names one of upstream's configs, built in or in a YAML file."""
    return name in NAMES or any(_files(name, [Path(), _HYDRAS]))


def read_config(source: str, folder: Path | None) -> list[Layer | str]:
    """The layers that a name or a file stands for, weakest first. A string is a built-in name.

    Files are looked for in `folder`, by default the current one, and then in its config/.
    """
    folders = [folder or Path(), (folder or Path()) / _HYDRAS]
    read: list[Path] = []
    parts = _read(source, folders, (), read)
    if folder and not read:
        warnings.warn(f"{folder} has no file {source}, so the built-in one is used.", stacklevel=2)
    if names := ", ".join(part for part in parts if isinstance(part, str)):
        for file in (x for name in ("base", "envs") for x in _files(name, folders)):
            if file not in read:
                message = f"{file} is not read: {names} has no file there, and is built in."
                warnings.warn(message, stacklevel=2)
    return parts


def _files(source: str, folders: Sequence[Path]) -> list[Path]:
    ends = ("",) if source.lower().endswith(SUFFIXES) else SUFFIXES
    return [x for folder in folders for end in ends if os.path.isfile(x := folder / (source + end))]


def _read(
    source: str, folders: Sequence[Path], within: tuple[Path, ...], seen: list[Path]
) -> list[Layer | str]:
    stem = re.sub(r"(?i)\.ya?ml$", "", source)
    if not (files := [x for x in _files(source, folders) if x.resolve() not in within]):
        if stem in (*NAMES, "envs", TRAINER):  # the defaults here cover the last two
            return [stem] * (stem in NAMES)
        if looped := _files(source, folders):
            raise InputError(f"{looped[0]} is among its own defaults.")
        raise unknown("config name or YAML file", source, NAMES)
    file, *others = files
    if others and not within:
        warnings.warn(f"{file} is read, and {others[0]} is not.", stacklevel=2)
    seen.append(file)
    if len(seen) > _MOST_FILES:
        raise InputError(f"{seen[0]} draws on over {_MOST_FILES} files, the limit.")
    own = _read_file(file)._replace(is_verls=stem == TRAINER)
    place, entries = own.places.pop("defaults", str(file)), own.tree.pop("defaults", None) or []
    entries = entries if isinstance(entries, list) else [entries]
    layers: list[Layer | str] = []
    for entry in entries:
        if entry == "_self_":
            layers.append(own)
        elif own.is_verls and isinstance(entry, dict):
            own.places[f"defaults.{next(iter(entry), '')}"] = place  # which the notice then names
        elif "hydra/" not in str(entry):
            try:
                beside = list(dict.fromkeys([file.parent, *folders]))
                if (name := str(entry)).startswith("/"):  # Hydra's root, from a folder within it
                    name, beside = name[1:], [file.parent.parent, *folders]
                layers += _read(name, beside, (*within, file.resolve()), seen)
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
    return layers if "_self_" in entries else [*layers, own]


def _read_file(file: Path) -> Layer:
    text, root = read_yaml(file)
    if root is None:
        raise InputError(f"{file} is empty. For the defaults alone, write `defaults: [base]`.")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file}, line {root.start_mark.line + 1}: `key: value` is expected.")
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except Exception as error:  # a tag such as !!int lets its constructor raise anything
        raise not_yaml(file, error) from error
    lines = dict(_key_lines(root))
    places = {x: f"{file}, line {lines[x]}" if x in lines else str(file) for x in _keys(tree)}
    return Layer(tree, places)


def _key_lines(node: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line + 1
        yield from _key_lines(value, f"{prefix}{key.value}.")


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        if "." in str(name) and prefix != "model_info.":  # as in claude-3.7
            raise InputError(f"The YAML key {prefix}{name} has a dot. Nest its parts instead.")
        if isinstance(value, dict) and name not in _TABLES:
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def read_overrides(overrides: Sequence[str], values: Mapping[str, Any]) -> Layer:
    """`overrides` are as typed, and `values` are a program's."""
    tree = OmegaConf.create()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
            raise InputError(f"{override!r} is neither a flag nor an override. Write KEY=VALUE.")
        if value.startswith("{"):  # Hydra needs no space after a colon, and YAML does
            value = re.sub(r"""([{,]\s*(?:\w+|"[^"]*"|'[^']*'):)""", r"\1 ", value)
        try:
            plain = re.fullmatch(r"[\w.+-]+", value) and (
                value == "null" or not key.endswith(_TEXTS)
            )
            if plain or value.startswith(("[", "{", "'", '"')):
                tree.merge_with_dotlist([f"{key}={value}"])
            else:  # text such as ||, # or 007, which would mean something else to YAML
                OmegaConf.update(tree, key, value)
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
            raise InputError(f"{override!r:.200} cannot be read: {first_line(error)}") from error
    for key, given in values.items():
        try:
            OmegaConf.update(tree, key.lstrip("+"), _plain(given))
        except (OmegaConfBaseException, ValueError) as error:
            raise InputError(f"{key} cannot be {given!r:.60}: {first_line(error)}") from error
    whole: Any = OmegaConf.to_container(tree)
    return Layer(whole, dict.fromkeys(_keys(whole), COMMAND_LINE))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
