"""A task that needs a tool: the answer is drawn anew for each episode, and only a call shows it."""

import random
import re
from typing import Any

from ragen_jax.envs.host.questions.builtin import exact_match
from ragen_jax.text.messages import Message, write_call

_ROLES = ("Sender", "Courier", "Recipient", "Clerk")
_NAMES = "Ada Ben Cora Dan Eva Finn Gus Hal Ida Jon Kim Leo Max Ned Pia Tom"
_LOCKERS = range(10, 50)


class Lockers:
    """An `environment_factory`, as TRL would take it."""

    def reset(self, **row: Any) -> str:
        names, asked = random.sample(_NAMES.split(), len(_ROLES)), random.choice(_ROLES)
        self._lockers = dict(zip(names, random.sample(_LOCKERS, len(names)), strict=True))
        self.answer = self._lockers[names[_ROLES.index(asked)]]
        people = "\n".join(f"{role}: {name}" for role, name in zip(_ROLES, names, strict=True))
        return f"{people}\nGive only the number of the locker of the {asked}."

    def find_locker(self, person: str) -> int:
        """Gives a person's locker.

        Args:
            person: A name.
        """
        if person not in self._lockers:
            raise LookupError("nobody has that name")
        return self._lockers[person]


def right_locker(completions: list[Any], environments: list[Lockers], **_: Any) -> list[Any]:
    """1 for the number that was asked for."""
    return exact_match(completions, [x.answer for x in environments])


def ask_about_anyone(messages: list[Message], rng: random.Random) -> str:
    """For the warm start: it looks up one of the four at random, and says the result."""
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    role, person = rng.choice(re.findall(r"(\w+): (\w+)", messages[-1]["content"]))
    return f"{role}: {person}\n{write_call('find_locker', {'person': person})}"
