"""Makes a game with one of TextWorld's generators, and keeps it on disk."""

import argparse
import shlex
from pathlib import Path
from typing import Any, NoReturn

from ragen_jax.envs.host.data_files import Say
from ragen_jax.envs.host.store import kept
from ragen_jax.errors import InputError, first_line

# Each generator, with the flags of `tw-make` that it gets if the setting `options` is empty.
FAMILIES = {
    "cooking": "--recipe 2 --take 2 --go 6 --open --cook --cut",
    "treasure_hunter": "--level 10",
    "coin_collector": "--level 10",
    "simple": "--rewards balanced --goal brief",
}
_STORY = "game.z8"  # beside it lies game.json, with the game's logic
_TRIES = 8


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. {' '.join(self.format_usage().split())}")


class Generator:
    """Of one family at one difficulty. A seed always gives the same game."""

    def __init__(self, family: str, options: str) -> None:
        from textworld.challenges import CHALLENGES

        self._family, self._options = family, options or FAMILIES[family]
        _, self._make_game, add_arguments = CHALLENGES[f"tw-{family}"]
        add_arguments(parser := _Parser(prog=family, add_help=False))
        try:
            self._settings = vars(parser.parse_args(shlex.split(self._options)))
        except ValueError as error:
            raise InputError(f"the setting options is {options!r}: {error}") from error

    def story(self, seed: int, held_out: bool = False) -> Path:
        """The compiled game. Of the episodes that ask for a new one at once, one makes it."""
        from textworld import __version__

        settings = self._settings
        if held_out and self._family == "simple":  # its seeds give only 72 tasks between them
            settings = settings | {"test": True}

        def make(folder: Path, _: Say) -> None:
            self._compile(seed, settings, folder / _STORY)

        name = "TextWorld", __version__, self._family, *sorted(settings.items()), seed
        with kept(name, (), (Generator,), make, str) as folder:
            return folder / _STORY

    def _compile(self, seed: int, settings: dict[str, Any], story: Path) -> None:
        from textworld.generator import compile_game

        try:
            game, options = self._generate(seed, settings)
            options.path = str(story)
            compile_game(game, options)
        except Exception as error:  # the generators check their flags with whatever comes to hand
            raise InputError(
                f"no game of the family {self._family} can be made with the options "
                f"{self._options!r} ({type(error).__name__}: {first_line(error)})."
            ) from error

    def _generate(self, seed: int, settings: dict[str, Any]) -> tuple[Any, Any]:
        """Some maps have no room for a quest, so a seed stands for a run of several."""
        from textworld import GameOptions
        from textworld.generator import QuestGenerationError

        for attempt in range(_TRIES):
            options = GameOptions()
            options.seeds = seed * _TRIES + attempt
            try:
                return self._make_game(dict(settings), options), options
            except QuestGenerationError:
                continue
        raise QuestGenerationError(f"none of {_TRIES} maps has a quest")
