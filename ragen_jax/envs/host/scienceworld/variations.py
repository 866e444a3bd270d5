"""Which of ScienceWorld's tasks and variations are played, and in which order."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ragen_jax.errors import InputError, unknown

SPLITS = "train", "dev", "test"
SIMPLIFICATIONS = (
    "easy",
    "teleportAction",
    "openDoors",
    "openContainers",
    "selfWateringFlowerPots",
    "noElectricalAction",
)
_ELECTRICAL = "power-component", "test-conductivity"


class Variation(NamedTuple):
    task: str
    number: int

    def __str__(self) -> str:
        return f"{self.task} {self.number}"


def listed(setting: str) -> list[str]:
    """The distinct entries between its commas."""
    return list(dict.fromkeys(filter(None, map(str.strip, setting.split(",")))))


def task_named(name: str, by_id: Mapping[str, str]) -> str:
    """From its name, or from its number in the paper, such as 1-1."""
    if (task := by_id.get(name, name)) not in (known := by_id.values()):
        raise InputError(f"{unknown('task', name, known)} The tasks: {', '.join(known)}.")
    return task


def check_simplifications(names: Sequence[str], tasks: Sequence[str] = ()) -> None:
    """Raises unless the simulator knows them all, and they leave these tasks solvable."""
    for name in names:
        if name not in SIMPLIFICATIONS:
            raise unknown("simplification", name, SIMPLIFICATIONS)
    if "easy" in names and len(names) > 1:
        raise InputError(
            "the simplification easy must stand alone, since it is a set of the others."
        )
    for task in tasks if "noElectricalAction" in names else ():
        if task.startswith(_ELECTRICAL):
            raise InputError(
                f"{task} cannot be solved with noElectricalAction. Use the simplification easy, "
                "which spares such tasks, or name others in the setting tasks."
            )


def mixed(numbers: Mapping[str, Sequence[int]], most: int) -> list[Variation]:
    """The first `most` of each task, or with 0 all, in an order that is always the same.

    An evaluation plays a stretch of the list, which must not be of one task alone.
    """
    chosen = [Variation(task, n) for task in sorted(numbers) for n in numbers[task][: most or None]]
    random.Random(0).shuffle(chosen)
    return chosen
