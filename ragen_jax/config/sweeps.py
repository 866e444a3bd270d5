"""A sweep file: studies, each of some cases, each run with every seed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ragen_jax.config.choosing import with_settings
from ragen_jax.config.defaults import BUILTIN
from ragen_jax.config.loading import flatten
from ragen_jax.config.validation import (
    refuse_idle_settings,
    validate,
    validate_each,
    validate_environments,
)
from ragen_jax.config.yaml_files import not_yaml, read_yaml
from ragen_jax.errors import InputError, unknown

MOST_CASES = 1000  # each is checked before any runs


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 010 as 8 and 1:30 as 90. Here a whole number is what a flag would give."""

    def construct_whole(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d[\d_]*", node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """A key stays as it is written: a case named `off` is not False."""
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), ["0"])  # such as 08
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-\d+$"), [*"123456789"])
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)


class Case(NamedTuple):
    study: str
    name: str
    config: str  # as --config takes it
    changes: dict[str, Any]  # by our names
    settings: dict[str, Any]  # all of them
    evaluations: dict[str, dict[str, Any]]  # of the trained model: a name, and what changes


def read_sweep(path: Path) -> tuple[list[int], list[Case]]:
    """The seeds and the cases. Every case is checked before any runs."""
    text, _ = read_yaml(path)
    try:
        content = yaml.load(text, _Loader)
    except Exception as error:  # a date or a tag lets its constructor raise anything
        raise not_yaml(path, error) from error
    try:
        top = _table(content, "seeds", "config", "settings", "studies")
        seeds = top.get("seeds")
        if (
            not isinstance(seeds, list)
            or not seeds
            or not all(type(x) is int and 0 <= x < 2**31 for x in seeds)
        ):
            raise InputError(f"seeds is {seeds!r:.60}, but must be a list of whole numbers from 0.")
        studies = {
            name: _table(study, "config", "settings", "cases", "evaluations")
            for name, study in _named(top.get("studies"), "studies").items()
        }
        count = sum(
            len(_table(x.get("cases"))) * (1 + len(_table(x.get("evaluations"))))
            for x in studies.values()
        )
        if count > MOST_CASES:
            raise InputError(
                f"{count:,} cases and evaluations are over the {MOST_CASES:,} allowed."
            )
        cases = [x for pair in studies.items() for x in _read_study(top, *pair, path.parent)]
        return list(dict.fromkeys(seeds)), cases
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read_study(
    top: Mapping[str, Any], name: str, study: Mapping[str, Any], folder: Path
) -> list[Case]:
    if (source := study.get("config") or top.get("config")) is None:
        raise InputError(f"{name} has no config. Add one, as in `config: sokoban`.")
    source, cases = _located(str(source), folder), []
    evaluations = {key: _table(x) for key, x in _table(study.get("evaluations")).items()}
    for case, own in _named(study.get("cases"), f"the cases of {name}").items():
        try:
            given = _table(top.get("settings")) | _table(study.get("settings")) | _table(own)
            cases.append(_read_case(Case(name, case, source, given, {}, evaluations)))
        except InputError as error:
            raise InputError(f"{name}, {case}: {error}") from error
    return cases


def _located(source: str, folder: Path) -> str:
    """A config file is looked for in the current folder, and then beside the sweep file."""
    file = re.sub(r"(?<=\.py):.*", "", source)
    is_beside = not os.path.isfile(file) and os.path.isfile(folder / file)
    return os.path.join(folder, source) if is_beside else source


def _read_case(case: Case) -> Case:
    """`case` comes with its changes as the file has them, which may be by upstream's keys."""
    chosen = with_settings(case.config, case.changes)
    if "seed.train" in chosen.typed:
        raise InputError("seed.train is set by the sweep's seeds. List it there.")
    if chosen.config.train.max_minutes:
        raise InputError("train.max_minutes would leave a run unfinished. Use train.save_minutes.")
    with chosen.naming_origins():
        validate(chosen.config)
        validate_environments(chosen.config)
    settings, evaluations = flatten(chosen.config), {}
    changes = {name: settings[name] for name in settings if name in chosen.typed}
    # A key may act through others. And the built-in model's runs start from a shared folder, which
    # under upstream's names would bring 3B's rates.
    start = {"model.path": "start"} if settings["model.path"] == BUILTIN else {}
    other = flatten(with_settings(case.config, changes | start).config)
    changes |= {k: x for k, x in settings.items() if x != other.get(k) and k not in start}
    for name, more in case.evaluations.items():
        evaluated = with_settings(with_settings(case.config, changes).config, more, "eval")
        refuse_idle_settings(evaluated.typed)
        validate_each(evaluated.config)
        validate_environments(evaluated.config)
        evaluations[name] = {
            k: x for k, x in flatten(evaluated.config).items() if k in evaluated.typed
        }
    return case._replace(changes=changes, settings=settings, evaluations=evaluations)


def _table(value: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(value := {} if value is None else value, dict):
        raise InputError(f"{value!r:.60} must be a table of names and values.")
    for key in value:
        if keys and key not in keys:
            raise unknown("key", key, keys)
    return value


def _named(value: Any, what: str) -> dict[str, Any]:
    """The names become folders."""
    if not (table := _table(value)) or not all(re.fullmatch(r"\w[\w.-]{,99}", x) for x in table):
        raise InputError(f"{what} must have entries, named with letters, digits, - and _.")
    return table
