"""The files and the code that a run is made from, told apart by content and not by path."""

import ast
import contextlib
import hashlib
import inspect
import json
import os
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ragen_jax import user_code
from ragen_jax.build import level_text
from ragen_jax.config.loading import apply, flatten
from ragen_jax.config.questions import code_in
from ragen_jax.config.stored import UNSANDBOXED, copied
from ragen_jax.envs.host.data_files import files_under, split_sources
from ragen_jax.envs.host.questions.env import listed
from ragen_jax.envs.host.secrets import is_hidden
from ragen_jax.envs.host.store import file_digest
from ragen_jax.envs.host.tasks import same_files
from ragen_jax.envs.registry import TYPES, class_of
from ragen_jax.extensions import REGISTRIES, names_in
from ragen_jax.training.code import code_of

Digests = dict[str, str]  # by setting
TRANSCRIPTS = "warm_start.data"

# These say how an environment is run on this machine, and not what it is.
INCIDENTAL = (".workers", ".time_limit", UNSANDBOXED)
_SERVER = ".retrieval_server_url"  # it may move. Only whether there is one is compared
_DATA = ("data", "corpus")  # only a setting so named may be a folder, which is read whole
_OF_VALIDATION = (
    "seed.val",
    *(f"eval.{name}" for name in ("tags", "shares", "groups", "swap_strategies")),
    *(f"eval.{name}" for name in ("temperature", "top_p", "top_k")),
)
_OF_METHOD = {
    "plain": (),
    "react": ("eval.method",),
    "reflexion": ("eval.method", "eval.trials", "eval.max_reflection"),
}


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def of_tags(settings: Mapping[str, Any], tags: Iterable[str]) -> dict[str, Any]:
    """The settings that say what these environments are."""
    return {
        name: bool(value) if name.endswith(_SERVER) else value
        for name, value in settings.items()
        if name.startswith(tuple(f"envs.{tag}." for tag in tags))
        and not name.endswith(INCIDENTAL)
        and not is_hidden(name, value)
    }


def with_tasks_held_out(config: ConfigDict) -> ConfigDict:
    """Where `val_data` is `data` again, a run holds out a part of it, or none would be left."""
    settings = flatten(config)
    same = {
        f"envs.{tag}.val_data": ""
        for tag in config.train.tags
        if config.envs[tag].type in TYPES
        and same_files(*(settings.get(f"envs.{tag}.{name}", "") for name in ("data", "val_data")))
    }
    for name in same:
        warnings.warn(f"{name} is the training data, so a fifth is held out instead.", stacklevel=1)
    return apply(copied(config), same) if same else config


def find_digests(settings: Mapping[str, Any], may_import: bool = True) -> Digests:
    """Of each setting of a played tag that names a file, or a class or function of the user's."""
    found = {name: _of_functions(name, settings[name]) for name in REGISTRIES if may_import}
    for name, value in of_tags(settings, (*settings["train.tags"], *settings["eval.tags"])).items():
        if name.endswith(".type"):
            found[name] = _of_class(value, may_import) if ":" in value else ""
        elif code := code_in(name, settings):
            found[name] = _of_code(listed(value), code) if may_import else ""
        elif isinstance(value, str) and value:
            found[name] = _of_setting(name, value)
    found[TRANSCRIPTS] = _of_path(os.path.expanduser(settings[TRANSCRIPTS]), False)
    return {name: x for name, x in found.items() if x}


def validation_set(settings: Mapping[str, Any], digests: Digests) -> int:
    """Equal for two validations whose figures can be compared. A float32 holds it exactly."""
    envs = {k: digests.get(k, x) for k, x in of_tags(settings, settings["eval.tags"]).items()}
    played = [settings[name] for name in _OF_VALIDATION]
    played += [settings[name] for name in _OF_METHOD[settings["eval.method"]]]
    return int(digest([played, level_text(settings["eval.levels"]), envs])[:6], 16)


def _of_setting(name: str, value: str) -> str:
    sources = split_sources(value) if name.endswith(_DATA) else [value]
    each = [_of_path(os.path.expanduser(source), name.endswith(_DATA)) for source in sources]
    if len(each) > 1 and any(each):
        return digest([found or source for found, source in zip(each, sources, strict=True)])
    return "".join(each)


def _of_path(path: str, may_be_folder: bool) -> str:
    if os.path.isfile(path):
        with contextlib.suppress(OSError):  # the environment says so, if it reads the file at all
            return file_digest(Path(path))
    if not (may_be_folder and os.path.isdir(path)):
        return ""
    names = files_under(Path(path))
    shown = [name for name in names if not any(x.startswith(".") for x in Path(name).parts)]
    return digest({name: _of_path(os.path.join(path, name), False) for name in shown})


def _of_functions(setting: str, value: Any) -> str:
    chosen = [
        REGISTRIES[setting].get(x) for x in names_in(value) if not REGISTRIES[setting].is_builtin(x)
    ]
    return digest([[repr(x.traits), *code_of(x.function)] for x in chosen]) if chosen else ""


def _of_code(names: list[str], own: list[str]) -> str:
    parts = [list(code_of(user_code.load(x, "function", callable))) for x in own]
    return digest([*map(user_code.plain_name, names), *parts])


def _of_class(kind: str, may_import: bool) -> str:
    """Of its module, less comments, layout and what only starts a run."""
    source, _, name = kind.rpartition(":")
    try:
        if source.endswith(".py"):
            code: str | bytes = Path(source).read_bytes()
        elif not may_import:
            return ""
        else:
            found = class_of(kind)  # a script is mostly about its run, so only the class counts
            owner = found if source == "__main__" else inspect.getmodule(found) or found
            code = textwrap.dedent(inspect.getsource(owner))
        statements = map(ast.unparse, ast.parse(code).body)
    except (OSError, SyntaxError, TypeError, ValueError):  # moved away, or from a notebook
        return ""
    starts_a_run = "def get_config(", "if __name__ =="
    return digest([name, *(x for x in statements if not x.startswith(starts_a_run))])
