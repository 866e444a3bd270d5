"""ScienceWorld as an environment: its settings, rewards and text."""

import contextlib
import functools
import random
import re
from typing import TYPE_CHECKING

from ragen_jax.envs.host.scienceworld.variations import (
    SPLITS,
    Variation,
    check_simplifications,
    listed,
    mixed,
    task_named,
)
from ragen_jax.envs.host.tasks import Result, require
from ragen_jax.errors import InputError, needs_extra

if TYPE_CHECKING:
    from ragen_jax.envs.host.scienceworld.simulator import Simulator

_USUAL_JVMS = 8  # at most, unless more are asked for
_NOT_UNDERSTOOD = "No known action matches", "Unknown action."
_ACTIONS = (
    "look around, look at X, look in X, read X, inventory, go to ROOM, open X, close X, pick up X, "
    "put down X, move X to Y, pour X in Y, dunk X in Y, mix X, activate X, deactivate X, "
    "use X on Y, connect X to Y, disconnect X, eat X, flush X, focus on X, wait (ten steps), "
    "wait1 (one step)"
)


class ScienceWorld:
    instruction = (
        "Carry out a science task in a house with several rooms and a garden. Use `focus on` only "
        "for what the task tells you to focus on: focusing on anything else loses at once. When "
        "you are asked which action you meant, answer with its number."
    )
    example_actions = ("look around",)
    splits_answer = False
    gives_verdict = True
    shows_invalid = True
    logged_info = ("score", "best_score")
    reward_places = 2

    _actions: list[str]  # of this episode, the invalid ones too
    _gold: list[str] | None  # found when the solver is first asked
    _score: int
    _best: int

    def __init__(
        self,
        tasks: str = "",
        simplifications: str = "",
        val_split: str = "dev",
        train_variations: int = 0,
        val_variations: int = 0,
        jvms: int = 0,
        max_actions: int = 100,
        time_limit: float = 600.0,  # it includes the wait for a turn at a JVM
        workers: int = 0,
        split: str = "train",
    ) -> None:
        self.check_settings(simplifications, val_split, train_variations, val_variations, jvms)
        with needs_extra("scienceworld"):
            from scienceworld.constants import ID2TASK

            from ragen_jax.envs.host.scienceworld.pool import Pool
            from ragen_jax.envs.host.scienceworld.simulator import JARS, Simulator
        self._by_id, simpler = ID2TASK, listed(simplifications)
        names = [task_named(name, ID2TASK) for name in listed(tasks) or ID2TASK]
        check_simplifications(simpler, names)
        teleports = {"easy", "teleportAction"}.intersection(simpler)
        self.notation = f"Actions: {_ACTIONS}{', teleport to ROOM' * bool(teleports)}"

        self._pool = Pool(JARS, jvms or min(max(workers, 1), _USUAL_JVMS))
        self._new_simulator = functools.partial(
            Simulator, self._pool, ",".join(simpler), seconds=time_limit / 4
        )
        with contextlib.closing(self._new_simulator()) as simulator:  # or all forks would share it
            simulator.load(Variation(names[0], 0))
            self._numbers = {
                part: {task: simulator.variations(task, part) for task in ID2TASK.values()}
                for part in SPLITS
            }
        part, most = (val_split, val_variations) if split == "val" else ("train", train_variations)
        self.variations = mixed({task: self._numbers[part][task] for task in names}, most)
        self.task_count = len(self.variations)

    @staticmethod
    def check_settings(
        simplifications: str,
        val_split: str,
        train_variations: int,
        val_variations: int,
        jvms: int,
        **_: object,
    ) -> None:
        check_simplifications(listed(simplifications))
        require(val_split in ("dev", "test"), "val_split", val_split, "dev or test")
        require(train_variations >= 0, "train_variations", train_variations, "0 for all, or more")
        require(val_variations >= 0, "val_variations", val_variations, "0 for all, or more")
        require(0 <= jvms <= 256, "jvms", jvms, "from 1 to 256, or 0 for one a core")

    def reset(self, seed: int) -> str:
        return self._begin(self.variations[seed % self.task_count])

    def load(self, level: str) -> str:
        """A task and the number of a variation, of any split."""
        if not (parts := re.fullmatch(r"\s*(\S+)\s+([0-9]{1,9})\s*", level)):
            raise InputError(f"the level {level!r:.80} must be a task and a number, as in `boil 3`")
        task, number = task_named(parts[1], self._by_id), int(parts[2])
        if number >= (count := sum(len(self._numbers[part][task]) for part in SPLITS)):
            raise InputError(f"{task} has the variations 0 to {count - 1}, and not {number}")
        return self._begin(Variation(task, number))

    def step(self, action: str) -> Result:
        text, score, completed = self._simulator.step(action)
        self._actions.append(action)
        # A loss scores -100 in the simulator. As 0, an episode's rewards add up to its score / 100.
        before, self._score = self._score, max(score, 0)
        self._best = max(self._best, score)
        info = {
            "success": score == 100,
            "action_is_valid": not text.startswith(_NOT_UNDERSTOOD),
            "score": self._score,
            "best_score": self._best,
        }
        return self._shown(text), (self._score - before) / 100, completed or score < 0, info

    def solver_action(self) -> str:
        """The gold path's next action. It leads from the start alone, so off it there is none."""
        if self._gold is None:
            self._gold = self._simulator.gold_path(self._variation)
        taken = len(self._actions)
        return "".join(self._gold[taken : taken + 1]) * (self._gold[:taken] == self._actions)

    def random_action(self, rng: random.Random) -> str:
        templates, objects = map(sorted, self._simulator.templates_and_objects())
        return re.sub("OBJ", lambda _: rng.choice(objects), rng.choice(templates))

    def close(self) -> None:
        self._pool.close()

    @functools.cached_property
    def _simulator(self) -> "Simulator":
        """It is first needed after the fork."""
        return self._new_simulator()

    def _begin(self, variation: Variation) -> str:
        self._variation, self._task = variation, self._simulator.load(variation)
        self._actions, self._gold = [], None
        self._score = self._best = 0
        return self._shown(self._simulator.step("look around").text)  # as the package's reset does

    def _shown(self, text: str) -> str:
        """With the task, which would otherwise drop out of a window."""
        return f"{self._task}\n{text}"
