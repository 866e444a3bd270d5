"""A task that needs a tool: the answer is drawn anew for each episode, and only a call shows it."""

import random
from typing import Any

from ragen_jax.envs.host.questions.builtin import exact_match
from ragen_jax.text.messages import Message

_NAMES = "Ada Ben Cora Dan Eva Finn Gus Hal Ida Jon Kim Leo Max Ned Oli Pia Roy Sam Tom Uma"
_COLOURS = ("red", "blue", "green", "black", "white")
_DETAILS = ("code", "row", "size", "age")
_VALUES = range(10, 50)


class Lockers:
    """An `environment_factory`, as TRL would take it."""

    def reset(self, **row: Any) -> str:
        self._locker = colour, owner = random.choice(_COLOURS), random.choice(_NAMES.split())
        self._details = dict(zip(_DETAILS, random.sample(_VALUES, len(_DETAILS)), strict=True))
        self.answer = self._details["code"]
        return f"Give only the number that opens the {colour} locker of {owner}."

    def find_locker(self, owner: str, colour: str, detail: str) -> int:
        """Gives a detail of a locker.

        Args:
            owner: A name.
            colour: Its colour.
            detail: code, row, size or age.
        """
        if (colour, owner) != self._locker or detail not in self._details:
            raise LookupError("there is no such locker or detail")
        return self._details[detail]


def right_locker(completions: list[Any], environments: list[Lockers], **_: Any) -> list[Any]:
    """1 for the locker's code."""
    return exact_match(completions, [x.answer for x in environments])


def ask_anything(messages: list[Message], rng: random.Random) -> Any:
    """For the warm start: it looks up a random detail of the locker, and repeats the result."""
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    *_, colour, _, _, owner = messages[-1]["content"].removesuffix(".").split()
    arguments = {"owner": owner, "colour": colour, "detail": rng.choice(_DETAILS)}
    return {"name": "find_locker", "arguments": arguments}
