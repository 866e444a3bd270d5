"""The next action of a solution, from the facts that the engine holds true.

The engine has a planner, but in a full-sized room it can take minutes over a two-object task.
"""

import collections
from collections.abc import Iterable
from typing import Any

from ragen_jax.envs.host.alfworld.games import Game

# By type of task, which is also the verb: the fact to bring about, and the appliance for it.
_TREATMENTS = {
    "clean": ("isclean", "sinkbasin"),
    "heat": ("ishot", "microwave"),
    "cool": ("iscool", "fridge"),
}


class Room:
    """TextWorld's propositions, to be looked up by name."""

    def __init__(self, facts: Iterable[Any]) -> None:
        self._facts = collections.defaultdict[str, set[tuple[str, ...]]](set)
        for fact in facts:
            self._facts[fact.name].add(tuple(x.name.strip() for x in fact.arguments))
        spots = [spot for _, spot in self._facts["atlocation"]]
        self.here = [x for spot in spots for x in self.subjects("receptacleatlocation", spot)]
        self.held = next((thing for _, thing in self._facts["holds"]), "")

    def has(self, *fact: str) -> bool:
        return fact[1:] in self._facts[fact[0]]

    def subjects(self, relation: str, value: str) -> list[str]:
        return sorted(first for first, second in self._facts[relation] if second == value)

    def values(self, relation: str, subject: str) -> list[str]:
        return sorted(second for first, second in self._facts[relation] if first == subject)

    def things(self, kind: str) -> list[str]:
        return self.subjects("objecttype", f"{kind}type")

    def places(self, kind: str) -> list[str]:
        return self.subjects("receptacletype", f"{kind}type")

    def at_nearest(self, options: list[tuple[str, str]], inside: bool = True) -> str:
        """Of pairs of a place and a command there: one of the commands, or the way to it."""
        if not options:
            return ""
        place, command = min(options, key=lambda option: option[0] not in self.here)
        if place not in self.here:
            return f"go to {place}"
        is_closed = self.has("openable", place) and not self.has("opened", place)
        return f"open {place}" if inside and is_closed else command


def next_action(game: Game, room: Room) -> str:
    """Empty if the room lacks what the task needs."""
    things, held = room.things(game.thing), room.held
    if held and held not in things:
        kinds = (x for y in room.values("objecttype", held) for x in room.subjects("cancontain", y))
        places = [place for kind in kinds for place in room.subjects("receptacletype", kind)]
        return room.at_nearest([(place, f"move {held} to {place}") for place in places])
    # Two things must end in the same receptacle, so it is the one that has the most of them.
    target = max(
        room.places(game.target),
        key=lambda place: sum(room.has("inreceptacle", x, place) for x in things),
        default="",
    )
    if not held:
        placed = room.subjects("inreceptacle", target) if game.task_type == "pick2" else []
        found = _whereabouts(room, [thing for thing in things if thing not in placed])
        return room.at_nearest([(place, f"take {x} from {place}") for place, x in found])
    if game.task_type == "look":
        lamps = _whereabouts(room, room.things(game.target))
        return room.at_nearest([(place, f"use {lamp}") for place, lamp in lamps], inside=False)
    fact, appliance = _TREATMENTS.get(game.task_type, ("", ""))
    if fact and not room.has(fact, held):
        options = [(x, f"{game.task_type} {held} with {x}") for x in room.places(appliance)]
        return room.at_nearest(options, inside=False)
    return room.at_nearest([(target, f"move {held} to {target}")]) if target else ""


def _whereabouts(room: Room, things: list[str]) -> list[tuple[str, str]]:
    return [(place, thing) for thing in things for place in room.values("inreceptacle", thing)]
