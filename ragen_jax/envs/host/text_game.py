"""What ALFWorld and TextWorld share: a task, and a list of admissible commands."""

import random
from typing import Any


class TextGame:
    """A game on TextWorld's engine. `_state` is the engine's latest."""

    example_actions = ("look",)
    gives_verdict = True
    max_actions = 50
    max_observation = 8192

    _state: Any
    _task: str

    def random_action(self, rng: random.Random) -> str:
        return rng.choice(self._state["admissible_commands"])

    def _observation(self, text: str) -> str:
        """Each says the task again, since a window forgets the first."""
        commands = ", ".join(self._state["admissible_commands"])
        return f"Task: {self._task}\n{text.strip()}\n\nAdmissible actions: [{commands}]"
