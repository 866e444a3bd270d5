"""What ALFWorld and TextWorld share: a task, a list of admissible commands, and a solver's plan."""

import random
from abc import ABC, abstractmethod
from typing import Any


class TextGame(ABC):
    """A game on TextWorld's engine. `_state` is the engine's latest."""

    example_actions = ("an admissible action",)
    gives_verdict = True
    max_actions = 50
    max_observation = 8192

    _state: Any

    @abstractmethod
    def _solution(self) -> list[str]:
        """Commands that win from the current state, or none."""

    def random_action(self, rng: random.Random) -> str:
        return rng.choice(self._state["admissible_commands"])

    def solver_action(self) -> str:
        """A plan is kept while it is followed: a new one each turn could lead in a circle."""
        while self._plan and self._plan[0] not in self._state["admissible_commands"]:
            del self._plan[0]  # a cooking walkthrough opens the fridge for each thing in it
        self._plan = self._plan or self._solution()
        return self._plan[0] if self._plan else ""

    def _begin(self, state: Any, task: str) -> None:
        self._state, self._task, self._plan = state, task, list[str]()

    def _advance(self, state: Any, command: str) -> None:
        self._state, self._plan = state, self._plan[1:] if self._plan[:1] == [command] else []

    def _observation(self, text: str) -> str:
        """Each says the task again, since a window forgets the first."""
        commands = ", ".join(self._state["admissible_commands"])
        return f"Task: {self._task}\n{text.strip()}\n\nAdmissible actions: [{commands}]"
