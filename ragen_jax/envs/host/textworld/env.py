"""Generated games as an environment: their splits, their score and their text."""

import re
from typing import Any

from ragen_jax.envs.host.tasks import Result, require
from ragen_jax.envs.host.text_game import TextGame
from ragen_jax.envs.host.textworld.generation import FAMILIES, Generator
from ragen_jax.errors import InputError, needs_extra

NOT_LISTED = "That is not an admissible action."
_MOST_GAMES = 10**6
_LEVEL = re.compile(r"(train|val)/([0-9]{1,6})")
_PROMPT = re.compile(r"^>.*|^Would you like to RESTART.*", re.MULTILINE | re.DOTALL)


class TextWorld(TextGame):
    instruction = (
        "You play a text adventure. Explore, read what you find, and do the task. Some mistakes "
        "lose the game. Answer with one of the admissible actions, exactly as it is listed."
    )
    reward_places = 2
    time_limit = 300.0  # a reset may have to compile its game

    _plan: list[str]
    _score: int

    def __init__(
        self,
        family: str = "cooking",
        options: str = "",
        games: int = 256,
        val_games: int = 64,
        split: str = "train",
    ) -> None:
        self.check_settings(family, games, val_games)
        with needs_extra("textworld"):
            self._generator = Generator(family, options)
        self._split, self.task_count = split, val_games if split == "val" else games
        self.reset(0)  # options that give no game show now, and not in every episode

    @staticmethod
    def check_settings(family: str, games: int, val_games: int, **_: object) -> None:
        require(family in FAMILIES, "family", family, f"one of {', '.join(FAMILIES)}")
        for name, count in (("games", games), ("val_games", val_games)):
            require(1 <= count <= _MOST_GAMES, name, count, f"from 1 to {_MOST_GAMES:,}")

    def reset(self, seed: int) -> str:
        return self._start(self._split, seed % self.task_count)

    def load(self, level: str) -> str:
        """A game by its split and its number."""
        if not (parts := _LEVEL.fullmatch(level.strip())):
            raise InputError(f"{level!r:.80} is not a split and a number, as in train/0 or val/12")
        return self._start(parts[1], int(parts[2]))

    def step(self, action: str) -> Result:
        """Only a listed command is run: the interpreter would also chain them, and write files."""
        listed = {command.lower(): command for command in self._state["admissible_commands"]}
        if (command := listed.get(action.lower())) is None:
            return self._observation(NOT_LISTED), 0.0, False, {"action_is_effective": False}
        state, score, done = self._engine.step(command)
        self._state, self._plan = state, self._plan[1:] if self._plan[:1] == [command] else []
        self._commands.append(command)
        gain, self._score = (score - self._score) / state["max_score"], score
        info = {"success": state["won"], "action_is_effective": True}
        return self._observation(_tidied(state["feedback"])), gain, done, info

    def solver_action(self) -> str:
        """The game's walkthrough for as long as it is followed, and then TextWorld's own plan."""
        while self._plan and self._plan[0] not in self._state["admissible_commands"]:
            del self._plan[0]  # a cooking walkthrough opens the fridge for each thing in it
        self._plan = self._plan or self._planned()
        return self._plan[0] if self._plan else ""

    def _start(self, split: str, number: int) -> str:
        import textworld

        held_out = split == "val"
        self._story = self._generator.story(2 * number + held_out, held_out)
        wanted = textworld.EnvInfos(admissible_commands=True, description=True)
        self._engine = textworld.start(str(self._story), wanted)
        self._engine.seed(1)  # or the interpreter takes the time
        state = self._engine.reset()
        self._commands, self._score = list[str](), 0
        self._state, self._task = state, state["objective"] or "Find out what there is to do."
        self._plan = list(state["game"].walkthrough or ())
        return self._observation(_tidied(state["description"]))

    def _planned(self) -> list[str]:
        """Tracking a plan slows each step, so a second engine does it."""
        import textworld

        wanted = textworld.EnvInfos(policy_commands=True)
        logic = textworld.start(str(self._story.with_suffix(".json")), wanted)
        state: Any = logic.reset()
        for command in self._commands:
            state = logic.step(command)[0]
        return list(state["policy_commands"])


def _tidied(text: str) -> str:
    """Without blank lines, and without the interpreter's prompt and status line."""
    return "\n".join(filter(None, map(str.strip, _PROMPT.sub("", text).splitlines())))
