"""Finds the playable games in a folder laid out as `alfworld-download` leaves it."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ragen_jax.envs.host.data_files import files_under
from ragen_jax.errors import InputError
from ragen_jax.files import user_path
from ragen_jax.reading import read_json

GAME_FILE, TASK_FILE = "game.tw-pddl", "traj_data.json"
TRAIN, VAL_SPLITS = "train", ("valid_seen", "valid_unseen")
# ALFWorld's name for each type of task, and the short one of the papers' tables.
TASK_TYPES = {
    "pick_and_place_simple": "pick",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick2",
}
_VERSION = "json_2.1.1"
_UNSUPPORTED = ("movable", "Sliced")  # ALFWorld leaves out a game with one of these in its path
_TEXTS = ("pddl_domain", "pddl_problem", "grammar")


class Game(NamedTuple):
    file: Path
    task_type: str  # the short name
    thing: str  # the kind that the task is about, in lower case
    target: str  # the kind of receptacle, or of lamp


def splits_folder(data: str) -> Path:
    """`data` is the folder of the download, or the one within it that holds the splits."""
    if not (folder := user_path(data)).is_dir():
        raise InputError(
            f"the setting data is {data!r}, which is no folder. Get the games with: "
            "alfworld-download --data-dir FOLDER"
        )
    return folder / _VERSION if (folder / _VERSION).is_dir() else folder


def find_games(root: Path, split: str, task_types: Collection[str]) -> list[Game]:
    """Sorted, so that a seed means the same game on every machine."""
    files = (root / split / name for name in files_under(root / split))
    folders = sorted(file.parent for file in files if file.name == GAME_FILE)
    found = (read_game(root, folder) for folder in folders)
    if not (games := [game for game in found if game and game.task_type in task_types]):
        raise InputError(
            f"{root / split} has no solvable game of the types {', '.join(task_types)}. A game is "
            f"a folder with {GAME_FILE} and {TASK_FILE}, as alfworld-download writes them."
        )
    return games


def read_game(root: Path, folder: Path) -> Game | None:
    """None for a folder that ALFWorld itself would not play."""
    file, about = folder / GAME_FILE, folder / TASK_FILE
    is_supported = not any(word in str(folder.relative_to(root)) for word in _UNSUPPORTED)
    if not (is_supported and file.is_file() and about.is_file()):
        return None
    if not (content := read_json(file)).get("solvable"):
        return None
    for key in _TEXTS:
        _text(file, content, key)
    if not (task_type := TASK_TYPES.get(_text(about, task := read_json(about), "task_type"))):
        return None
    keys = "object_target", "toggle_target" if task_type == "look" else "parent_target"
    thing, target = (_text(about, task.get("pddl_params"), key).lower() for key in keys)
    return Game(file, task_type, thing, target)


def _text(file: Path, content: object, key: str) -> str:
    if not isinstance(content, dict) or not isinstance(text := content.get(key), str):
        raise InputError(f"{file} has no text under {key!r}, which every game of ALFWorld has.")
    return text
