"""The environment that each tag and each type stands for."""

import dataclasses
import importlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ragen_jax.envs import settings as of_games
from ragen_jax.envs.host.alfworld.env import Alfworld
from ragen_jax.envs.host.deepcoder.env import DeepCoder
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.gym import Gymnasium
from ragen_jax.envs.host.lean.env import Lean
from ragen_jax.envs.host.metamathqa import MetamathQA
from ragen_jax.envs.host.questions.env import Questions
from ragen_jax.envs.host.scienceworld.env import ScienceWorld
from ragen_jax.envs.host.search.env import SearchQA
from ragen_jax.envs.host.settings import full_settings
from ragen_jax.envs.host.textworld.env import TextWorld
from ragen_jax.envs.host.webshop.env import WebShop
from ragen_jax.envs.own import check_class, load_class
from ragen_jax.envs.settings import UNSEEN_ARMS, Settings
from ragen_jax.errors import InputError, unknown

if TYPE_CHECKING:
    from ragen_jax.envs.config import AnyEnvironment

# A game in JAX stands here by its settings. It is itself imported only to be played.
TYPES: dict[str, type] = {
    "sokoban": of_games.SokobanSettings,
    "frozen_lake": of_games.FrozenLakeSettings,
    "bandit": of_games.BanditSettings,
    "countdown": of_games.CountdownSettings,
    "sudoku": of_games.SudokuSettings,
    "game_2048": of_games.Game2048Settings,
    "rubikscube": of_games.RubiksCubeSettings,
    "metamathqa": MetamathQA,
    "search": SearchQA,
    "webshop": WebShop,
    "scienceworld": ScienceWorld,
    "alfworld": Alfworld,
    "textworld": TextWorld,
    "deepcoder": DeepCoder,
    "lean": Lean,
    "gymnasium": Gymnasium,
    "questions": Questions,
}

# Each tag's type, and what differs from that type's defaults.
TAGS: dict[str, dict[str, Any]] = {
    "SimpleSokoban": {"type": "sokoban"},
    "CoordSokoban": {"type": "sokoban", "observation_format": "grid_coord"},
    "LargerSokoban": {
        "type": "sokoban",
        "rows": 8,
        "columns": 8,
        "num_boxes": 2,
        "search_depth": 10,
    },
    "SokobanDifferentGridVocab": {"type": "sokoban", "symbols": "W.GCBA@", "search_depth": 30},
    "FrozenLake": {"type": "frozen_lake"},
    "CoordFrozenLake": {"type": "frozen_lake", "observation_format": "grid_coord"},
    "Bandit": {"type": "bandit"},
    "BanditTest": {"type": "bandit", "arms": UNSEEN_ARMS},
    "BanditRev": {"type": "bandit", "reverse_hint": True},
    "Countdown": {"type": "countdown"},
    "SimpleSudoku": {"type": "sudoku"},
    "MediumSudoku": {"type": "sudoku", "difficulty": "medium"},
    "game_2048": {"type": "game_2048"},
    "rubikscube": {"type": "rubikscube", "scramble_depth": 1},
    "MetamathQA": {"type": "metamathqa"},
    "SearchQA": {"type": "search"},
    "WebShop": {"type": "webshop"},
    "ScienceWorld": {"type": "scienceworld"},
    "ScienceWorldTest": {"type": "scienceworld", "val_split": "test"},
    "Alfworld": {"type": "alfworld"},
    "AlfworldOOD": {"type": "alfworld", "val_split": "valid_unseen"},
    "TextWorld": {"type": "textworld"},
    "DeepCoder": {"type": "deepcoder"},
    "Lean": {"type": "lean"},
}
_REGISTERED: dict[str, type] = {}


def register(tag: str, kind: type) -> None:
    """Makes `tag` stand for a class, in the configs that are made from now on."""
    if not re.fullmatch(r"[\w-]+", tag) or ":" not in TAGS.get(tag, {}).get("type", ":"):
        raise InputError(f"The tag {tag!r} must be a new name of letters, digits, - and _.")
    check_class(kind)
    _REGISTERED[name := f"{kind.__module__}:{kind.__name__}"] = kind
    all_settings(name)  # a fault shows now, and not in every later config
    TAGS[tag] = {"type": name}


def class_of(name: str) -> type:
    """A type's name is one of `TYPES`, or else FILE.py:CLASS or MODULE:CLASS."""
    if ":" in name:
        return _REGISTERED.get(name) or load_class(name)
    if name not in TYPES:
        error = unknown("environment type", name, TYPES)
        raise InputError(f"{error} Or name a class of your own, as in my_game.py:MyGame.")
    return TYPES[name]


def all_settings(type: str, **changes: Any) -> dict[str, Any]:
    """Every setting of a tag, its type included."""
    kind = class_of(type)
    if issubclass(kind, Settings):
        return {"type": type, **dataclasses.asdict(_device_env(kind, changes))}
    return {"type": type, **full_settings(kind, changes)}


def from_settings(section: str, settings: Mapping[str, Any]) -> "AnyEnvironment":
    """A host environment with a data set serves that of the `section`, "train" or "val"."""
    name, settings = settings["type"], {k: x for k, x in settings.items() if k != "type"}
    if not issubclass(kind := class_of(name), Settings):
        return HostEnvironment(kind, section, settings)
    if name in TYPES:
        kind = getattr(importlib.import_module(f"ragen_jax.envs.{name}"), kind.game_name())
    return _device_env(kind, settings)


def _device_env(kind: type, settings: dict[str, Any]) -> Any:
    try:
        return kind(**settings)
    except InputError:
        raise
    except Exception as error:  # the class may be the user's
        raise InputError(
            f"{kind.__name__} cannot be made ({error}). It must be a frozen dataclass with a "
            "default for each field, and define instruction, reset, step, render and random_action."
        ) from error
