"""ALFWorld as an environment: its splits, its reward, and success by type of task."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

from ragen_jax.envs.host.alfworld import games
from ragen_jax.envs.host.alfworld.games import TASK_TYPES, VAL_SPLITS, Game
from ragen_jax.envs.host.alfworld.smoke import write_smoke_games
from ragen_jax.envs.host.alfworld.solver import Room, next_action
from ragen_jax.envs.host.tasks import Result, require
from ragen_jax.envs.host.text_game import TextGame
from ragen_jax.errors import InputError, first_line, needs_extra
from ragen_jax.reading import read_json
from ragen_jax.text.messages import Message

_ALL_TYPES = ",".join(TASK_TYPES.values())
_INTRO = re.compile(r"(?:-=.*?=-)?(?P<room>.*)Your task is to: (?P<task>.*)", re.DOTALL)


class Alfworld(TextGame):
    instruction = (
        "You are in a room of a house, with a task to do. Go to a place to see what is there, and "
        "open it if it is closed. You can carry one thing at a time. Answer with one of the "
        "admissible actions, exactly as it is listed."
    )
    notice = ""
    time_limit = 120.0

    def __init__(
        self,
        data: str = "",
        val_split: str = VAL_SPLITS[0],
        task_types: str = _ALL_TYPES,
        score: float = 10.0,
        split: str = games.TRAIN,
    ) -> None:
        self.check_settings(val_split, task_types, score)
        with needs_extra("alfworld"):
            import fast_downward  # noqa: F401 (without it, TextWorld fails only at the first game)
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
            from textworld import EnvInfos
            from textworld.envs import PddlEnv
        if data:
            self._root = games.splits_folder(data)
        else:
            self._scratch = tempfile.TemporaryDirectory()
            self._root = write_smoke_games(Path(self._scratch.name))
            self.notice = (
                "Alfworld: this is its smoke set, which only shows that a run works. Its setting "
                "`data` takes the folder that alfworld-download fills."
            )
        folder = val_split if split == "val" else games.TRAIN
        self.games = games.find_games(self._root, folder, _listed(task_types))
        self.task_count, self.return_range, self._score = len(self.games), (0.0, score), score
        self._engine = AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))
        self.reset(0)  # a fault shows now, and no episode has modules left to import

    @staticmethod
    def check_settings(val_split: str, task_types: str, score: float, **_: object) -> None:
        require(val_split in VAL_SPLITS, "val_split", val_split, " or ".join(VAL_SPLITS))
        known = set(_listed(task_types)) <= set(TASK_TYPES.values())
        require(known, "task_types", task_types, f"some of {_ALL_TYPES}")
        require(0 < score < math.inf, "score", score, "above 0")

    def reset(self, seed: int) -> str:
        return self._start(self.games[seed % len(self.games)])

    def load(self, level: str) -> str:
        """The game in this folder, which starts with its split."""
        folder = self._root / level.strip()
        is_within = folder.is_relative_to(self._root) and ".." not in Path(level).parts
        if not (is_within and (game := games.read_game(self._root, folder))):
            example = self.games[0].file.parent.relative_to(self._root)
            raise InputError(f"{level!r:.80} is not the folder of a game, as {example} is")
        return self._start(game)

    def step(self, action: str) -> Result:
        """As upstream, any text goes to the game and uses up an action."""
        is_listed = action in self._state["admissible_commands"]
        self._state = self._engine.step(action)[0]
        won = bool(self._state["won"])
        info = {"success": won, "action_is_effective": is_listed}
        return self._observation(self._state["feedback"]), self._score * won, won, info

    def finish(self, messages: list[Message]) -> tuple[float, dict[str, Any]]:
        """Here and not in `step`, or an episode without one readable reply would not count."""
        return 0.0, {f"success_{self._game.task_type}": float(self._state["won"])}

    def solver_action(self) -> str:
        """Listing facts slows a step, so it is on for one empty command, which changes nothing."""
        wanted = self._engine.unwrapped.request_infos
        wanted.facts = True
        facts = self._engine.step("")[0]["facts"]
        wanted.facts = False
        return next_action(self._game, Room(facts))

    def _start(self, game: Game) -> str:
        content = read_json(game.file)  # the engine's own reader takes no byte-order mark
        try:
            self._engine.load(content)
            state = self._engine.reset()
        except (Exception, SystemExit) as error:  # the PDDL parser may exit
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"{game.file} cannot be played ({cause}).") from error
        if not (intro := _INTRO.fullmatch(state["feedback"].strip())):
            raise InputError(f"{game.file} does not begin by saying what the task is.")
        self._game, self._state, self._task = game, state, intro["task"]
        return self._observation(intro["room"])


def _listed(task_types: str) -> list[str]:
    return [name.strip() for name in task_types.split(",")]
