"""Twelve small games in ALFWorld's format, on the installed package's domain and grammar."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ragen_jax.envs.host.alfworld.games import GAME_FILE, TASK_FILE, TASK_TYPES
from ragen_jax.files import write_text
from ragen_jax.reading import MB, read_text

Layout = dict[str, tuple[str, ...]]  # each receptacle, with what it holds

_KITCHEN: Layout = {
    "Cabinet": ("Plate",),
    "CounterTop": ("Apple", "Mug"),
    "Fridge": ("Egg",),
    "Microwave": (),
    "SinkBasin": (),
}
_STUDY: Layout = {"Desk": ("DeskLamp", "Pen"), "Drawer": ("Pen", "Watch"), "Shelf": ("Book",)}
_PANTRY: Layout = {
    "DiningTable": ("Bowl", "Tomato"),
    "Fridge": (),
    "Microwave": (),
    "Shelf": ("Potato",),
    "SinkBasin": (),
}
_LOUNGE: Layout = {"Safe": ("KeyChain",), "SideTable": ("DeskLamp",), "Sofa": ("Pillow",)}


class Task(NamedTuple):
    task_type: str
    room: Layout
    thing: str
    target: str  # a receptacle, or the lamp


# As in ALFWorld, `valid_seen` has new tasks in the training rooms, and `valid_unseen` new rooms.
_TASKS = {
    "train": (
        Task("pick", _STUDY, "Book", "Desk"),
        Task("look", _STUDY, "Watch", "DeskLamp"),
        Task("clean", _KITCHEN, "Plate", "CounterTop"),
        Task("heat", _KITCHEN, "Egg", "CounterTop"),
        Task("cool", _KITCHEN, "Mug", "Cabinet"),
        Task("pick2", _STUDY, "Pen", "Shelf"),
    ),
    "valid_seen": (
        Task("pick", _KITCHEN, "Apple", "Fridge"),
        Task("heat", _KITCHEN, "Mug", "Cabinet"),
        Task("pick2", _STUDY, "Pen", "Drawer"),
    ),
    "valid_unseen": (
        Task("look", _LOUNGE, "KeyChain", "DeskLamp"),
        Task("clean", _PANTRY, "Bowl", "Shelf"),
        Task("cool", _PANTRY, "Potato", "DiningTable"),
    ),
}

_OPENABLE = ("Cabinet", "Drawer", "Fridge", "Microwave", "Safe")
_WASHED_OR_COOKED = ("Apple", "Bowl", "Egg", "Mug", "Plate", "Potato", "Tomato")
# The domain's actions name these types, so every problem must declare them.
_DOMAINS_RECEPTACLES = ("Fridge", "Microwave", "SinkBasin")
_DOMAINS_THINGS = ("ButterKnife", "Knife")

_PLACED = "(objectType ?x {thing}Type) (receptacleType ?r {target}Type) (inReceptacle ?x ?r)"
_SECOND = "(objectType ?y {thing}Type) (inReceptacle ?y ?r) (not (= ?x ?y))"
_LIT = (
    "(objectType ?x {thing}Type) (holds agent1 ?x) (objectType ?y {target}Type) (isToggled ?y) "
    "(inReceptacle ?y ?r) (receptacleAtLocation ?r ?l) (atLocation agent1 ?l)"
)
# Of each type: what the agent is told, the goal's further variables, and its conditions.
_GOALS = {
    "pick": ("bring the {thing} to the {target}", "", _PLACED),
    "look": ("hold the {thing} in the light of the {target}", "?y - object ?l - location", _LIT),
    "clean": ("wash the {thing}, then bring it to the {target}", "", f"{_PLACED} (isClean ?x)"),
    "heat": ("heat the {thing}, then bring it to the {target}", "", f"{_PLACED} (isHot ?x)"),
    "cool": ("cool the {thing}, then bring it to the {target}", "", f"{_PLACED} (isCool ?x)"),
    "pick2": ("gather both {thing}s at the {target}", "?y - object", f"{_PLACED} {_SECOND}"),
}


def write_smoke_games(root: Path) -> Path:
    """Fills `root` with the three splits, and returns it."""
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

    domain, grammar = (read_text(Path(x), MB) for x in (ALFRED_PDDL_PATH, ALFRED_TWL2_PATH))
    long_names = {short: name for name, short in TASK_TYPES.items()}
    for split, tasks in _TASKS.items():
        for task in tasks:
            told = _GOALS[task.task_type][0].format(**task._asdict()).lower()
            game = {
                "pddl_domain": domain,
                "grammar": grammar.replace("UNKNOWN GOAL", told),
                "pddl_problem": _problem(task),
                "solvable": True,
            }
            role = "toggle_target" if task.task_type == "look" else "parent_target"
            about = {
                "task_type": long_names[task.task_type],
                "pddl_params": {"object_target": task.thing, role: task.target},
            }
            folder = root / split / task.task_type
            write_text(folder / GAME_FILE, json.dumps(game))
            write_text(folder / TASK_FILE, json.dumps(about))
    return root


def _problem(task: Task) -> str:
    _, variables, conditions = _GOALS[task.task_type]
    goal = conditions.format(**task._asdict())
    return "\n".join(
        [
            "(define (problem smoke) (:domain alfred)",
            f"(:objects {' '.join(_objects(task.room))})",
            f"(:init {' '.join(f'({fact})' for fact in _facts(task.room))})",
            f"(:goal (exists (?x - object ?r - receptacle {variables}) (and {goal}))))",
        ]
    )


def _objects(room: Layout) -> Iterator[str]:
    yield "agent1 - agent middle - location"
    yield from (f"{kind}Type - rtype" for kind in sorted({*room, *_DOMAINS_RECEPTACLES}))
    yield from (f"{kind}Type - otype" for kind in sorted({*_kinds(room), *_DOMAINS_THINGS}))
    for place, things in room.items():
        yield f"{_receptacle(place)} - receptacle by{place} - location"
        yield from (f"{_thing(kind, place)} - object" for kind in things)


def _facts(room: Layout) -> Iterator[str]:
    yield "atLocation agent1 middle"
    for place, things in room.items():
        receptacle = _receptacle(place)
        yield f"receptacleType {receptacle} {place}Type"
        yield f"receptacleAtLocation {receptacle} by{place}"
        yield from (f"canContain {place}Type {kind}Type" for kind in _kinds(room))
        if place in _OPENABLE:
            yield f"openable {receptacle}"
        for kind in things:
            thing = _thing(kind, place)
            yield f"objectType {thing} {kind}Type"
            yield f"inReceptacle {thing} {receptacle}"
            yield f"objectAtLocation {thing} by{place}"
            yield f"{'toggleable' if kind == 'DeskLamp' else 'pickupable'} {thing}"
            if kind in _WASHED_OR_COOKED:
                yield from (f"{trait} {thing}" for trait in ("cleanable", "heatable", "coolable"))


def _kinds(room: Layout) -> list[str]:
    return sorted({kind for things in room.values() for kind in things})


def _receptacle(kind: str) -> str:
    """ALFWorld shows what precedes `_bar_`, and adds "basin" if that word is anywhere in the id."""
    return f"{kind.removesuffix('Basin')}_bar_{kind}"


def _thing(kind: str, place: str) -> str:
    return f"{kind}_bar_{place}"
