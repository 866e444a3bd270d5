"""From what a user gave in upstream's terms to a config."""

import contextlib
import importlib.util
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax.config.defaults import BUILTIN, SETTINGS
from ragen_jax.config.loading import apply, flatten
from ragen_jax.config.origins import FLAG, note_origin
from ragen_jax.config.recipes import RECIPES
from ragen_jax.config.upstream import custom_envs, idle, joint, keys, providers
from ragen_jax.config.upstream.given import Change, Given
from ragen_jax.config.upstream.keys import DIRECT, JOINT, MODEL, ROLLOUT, To
from ragen_jax.config.upstream.names import OF_API, named_config
from ragen_jax.config.upstream.reading import Layer, read_config, read_overrides
from ragen_jax.errors import InputError

_VISIBLE, _MEMORY = "system.CUDA_VISIBLE_DEVICES", f"{ROLLOUT}.gpu_memory_utilization"


@dataclass
class Translation:
    config: ConfigDict
    workdir: Path
    environment: dict[str, str] = field(default_factory=dict)  # to be set before JAX starts
    origins: dict[str, str] = field(default_factory=dict)  # the key and place behind a setting
    typed: set[str] = field(default_factory=set)  # the settings that the request itself gave

    @contextlib.contextmanager
    def naming_origins(self) -> Iterator[None]:
        """An error about a setting also names the key that the user knows it by."""
        try:
            yield
        except InputError as error:
            words = set(re.findall(r"\w+(?:\.\w+)*", str(error)))
            played = (*self.config.train.tags, *self.config.eval.tags)
            short = rf"^envs\.({'|'.join(map(re.escape, played))})\.|^rollout\."
            notes = [
                f" {setting} comes from {origin}."
                for setting, origin in self.origins.items()
                if words & {setting, re.sub(short, "", setting)}
            ]
            raise InputError(f"{error}{''.join(notes)}") from error


class Request(NamedTuple):
    """What a command or a program says, besides its config."""

    command: str  # "train" or "eval"
    overrides: Sequence[str] = ()  # as typed, in upstream's terms
    settings: Mapping[str, Any] = {}  # by our names, which are stronger, or by upstream's keys
    workdir: str | None = None
    sets_variables: bool = True  # whether the caller will, from `Translation.environment`

    @property
    def ours(self) -> dict[str, Any]:
        settings = self.settings.items()
        return {k: x for k, x in settings if k in SETTINGS or not idle.is_upstreams(k)}

    @property
    def layer(self) -> Layer:
        ours = self.ours
        theirs = {name: x for name, x in self.settings.items() if name not in ours}
        return read_overrides(self.overrides, theirs)


def from_upstream(source: str, folder: Path | None, request: Request) -> Translation:
    """`source` is one of upstream's names, or a YAML file in `folder`."""
    parts = read_config(source, folder)
    names = [part for part in parts if isinstance(part, str)]
    name = names[-1] if names else "eval" if request.command == "eval" else "base"
    if set(names) - {"base", name}:
        warnings.warn(f"Of the defaults {', '.join(names)}, only {name} counts.", stacklevel=2)
    layers = [*(part for part in parts if isinstance(part, Layer)), request.layer]
    config = named_config(name, builtin=False)
    given = Given(layers, _defaults(config))
    if request.settings.get("model.path", given.effective(f"{MODEL}.path")) == BUILTIN:
        config = named_config(name, builtin=True)
        given = Given(layers, _defaults(config))
    if name == OF_API:
        given.places.setdefault(providers.CHOICE, "its default")
        given.ranks.setdefault(providers.CHOICE, 0)
    return _translate(config, Path(source).stem, given, request)


def with_overrides(config: ConfigDict, name: str, request: Request) -> Translation:
    """The same, from one of our own configs."""
    return _translate(config, name, Given([request.layer], _defaults(config)), request)


def _defaults(config: ConfigDict) -> dict[str, Any]:
    settings = flatten(config)
    values = {
        key: settings[to if isinstance(to, str) else to.setting] for key, to in DIRECT.items()
    }
    values = {key: list(x) if isinstance(x, tuple) else x for key, x in values.items()}
    values |= {key: f"${{{source}}}" for key, source in keys.FOLLOWS.items()}
    values |= {
        "lora.target_modules": "all-linear",
        f"{ROLLOUT}.temperature": config.train.temperature,
    }
    return {key: only for key, (only, _) in idle.FIXED.items()} | JOINT | values


def _translate(config: ConfigDict, name: str, given: Given, request: Request) -> Translation:
    settings, trains = request.ours, request.command == "train"
    idle.check_known(given)
    workdir = Path(request.workdir or joint.run_folder(given, name))
    translation, sources = Translation(config, workdir), dict[str, str]()

    def take(changes: Iterable[Change], refines: bool = False) -> None:
        """A change that `refines` an earlier one, as GRPO without its std does, is no rival."""
        values: dict[str, Any] = {}
        for key, setting, value in changes:
            origin, loser = f"{key} ({given.places[key]})", sources.get(setting, key)
            if refines and given.ranks[loser] > given.ranks[key]:
                origin, key = translation.origins[setting], loser
            elif given.ranks[loser] > given.ranks[key]:
                if value == values.get(setting, flatten(config)[setting]):
                    continue
                gives_way = f"{translation.origins[setting]} gives way to {origin}."
                warnings.warn(gives_way, stacklevel=2)
            translation.origins[setting], sources[setting], values[setting] = origin, key, value
        with translation.naming_origins():
            apply(config, values)

    take(_direct(given, is_builtin=config.model.path == BUILTIN))
    for rule in (joint.groups, joint.filters, joint.objective, joint.kl, joint.lora, joint.purpose):
        take(rule(given, config), refines=rule is joint.objective)
    take(joint.sampling(given, config, request.command))
    take(providers.endpoint(given, settings))
    take(joint.resuming(given, workdir if trains else None))
    for section in (x for x in ("train", "eval") if f"{x}.tags" in settings):
        batch = apply(config, {f"{section}.tags": settings[f"{section}.tags"]})[section]
        if f"{section}.shares" in sources and len(batch.shares) != len(batch.tags):
            batch.shares = ()
    take(custom_envs.translate_envs(given, config))
    now = flatten(config)
    for setting, key in sources.items():
        place = f"{FLAG} {key}" if given.is_typed(key) else f"file {given.places[key]}: {key}"
        note_origin(config, {setting: now[setting]}, place)

    typed = {setting for setting, key in sources.items() if given.is_typed(key)}
    if "recipe" in settings:  # it overrides the files, and single settings override it
        apply(config, {"recipe": settings.pop("recipe")}, FLAG)
        for setting in typed & set(RECIPES[config.recipe]):
            apply(config, {setting: now[setting]}, f"{FLAG} {sources[setting]}")
        for setting in set(RECIPES[config.recipe]) - typed:
            translation.origins.pop(setting, None)
    apply(config, settings, FLAG)
    translation.origins = {k: x for k, x in translation.origins.items() if k not in settings}
    translation.typed = typed | set(request.ours)

    if "rollout.window" in translation.origins:
        _settle_window(given, translation, sources["rollout.window"])
    if trains := trains and config.train.steps > 0:
        joint.check_estimator(given, config)
    idle.check_fixed(given, config, trains)
    translation.environment = _variables(given, request)
    _choose_loggers(given, config, "wandb.project" in settings)
    if given.idle:
        warnings.warn(idle.notice(given), stacklevel=2)
    return translation


def _settle_window(given: Given, translation: Translation, key: str) -> None:
    """Upstream's full mode ignores a window, but drops old turns where ours ends the episode."""
    rollout = translation.config.rollout
    if rollout.window == -1 or rollout.context_mode != "full":
        return
    overflows = rollout.max_turns * rollout.max_reply > rollout.max_context
    if overflows and "rollout.context_mode" not in translation.typed:
        place = f"{key} ({given.places[key]})"
        apply(translation.config, {"rollout.context_mode": "limited_multi_turn"}, place)
        warnings.warn(
            f"{rollout.max_turns} turns may not fit in {rollout.max_context} tokens, so {place} "
            "takes effect, as rollout.context_mode=limited_multi_turn.",
            stacklevel=2,
        )
    else:
        given.idle[key] = "the full mode forgets nothing, as upstream's"
        rollout.window = -1


def _direct(given: Given, is_builtin: bool) -> Iterator[Change]:
    for key, to in DIRECT.items():
        if (value := given.get(key)) is None:
            continue
        if is_builtin and to == "train.micro_batch" and not given.is_typed(key):
            given.idle[key] = "the built-in model takes larger passes, for the same gradient"
        elif isinstance(to, To):
            yield key, to.setting, given.converted(key, to.convert)
        else:
            yield key, to, value


def _variables(given: Given, request: Request) -> dict[str, str]:
    variables = {}
    if not request.sets_variables:
        set_ = [key for key in (_VISIBLE, _MEMORY) if given.get(key) is not None]
        given.idle |= dict.fromkeys(set_, "only train and eval set variables from a config")
        return {}
    if (visible := given.get(_VISIBLE)) is not None:
        listed = visible if isinstance(visible, list) else [visible]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, listed))
    if (share := given.get(_MEMORY)) is not None and request.command == "eval":
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise given.fault(_MEMORY, f"is {share!r}, but must be above 0 and at most 1.")
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)
    elif share is not None:
        given.idle[_MEMORY] = ""
    return variables


def _choose_loggers(given: Given, config: ConfigDict, has_project: bool) -> None:
    loggers = set(re.findall(r"\w+", str(given.get(key := "trainer.logger", ""))))
    if "wandb" in loggers and importlib.util.find_spec("wandb"):
        loggers.remove("wandb")
        if not has_project:
            project = str(given.get("trainer.project_name") or "ragen-jax")
            apply(config, {"wandb.project": project}, f"{key} ({given.places[key]})")
    if others := loggers - set(JOINT[key]):
        given.idle[key] = f"{', '.join(sorted(others))}: not installed or not known"
