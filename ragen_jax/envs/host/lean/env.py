"""Lean as an environment: its theorems, rewards and text."""

import hashlib
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ragen_jax.envs.host.lean.prover import Prover, Theorem, Verdict
from ragen_jax.envs.host.rows import Row, read_rows
from ragen_jax.envs.host.tasks import Result, TaskSet, require
from ragen_jax.errors import InputError
from ragen_jax.files import write_text
from ragen_jax.reading import MB, read_text

THEOREMS = Path(__file__).with_name("theorems.jsonl")
STEP_REWARD = -0.1
REWARDS = {Verdict.ACCEPTED: 1, Verdict.PROVED: 11, Verdict.REJECTED: -1, Verdict.TIMED_OUT: -1}
PAID_TACTICS = 5  # so that no number of them is worth a proof
_MOST_COMPLAINT = 600  # characters
_USUAL_TACTICS = "intros simp omega rfl decide constructor assumption contradiction"
_NAME = re.compile(r"^(?:theorem|lemma)\s+([^\s:({\[]+)", re.MULTILINE)
_NO_PROOF = re.compile(r":=\s*+(by)?\s*+(sorry)?\s*+\Z")


class Lean(TaskSet[Theorem]):
    instruction = (
        "Prove the theorem in Lean 4. An action is one tactic, and you then see the goals that "
        "remain. sorry, admit and new axioms do not count."
    )
    example_actions = ("intros", "simp")
    out_of_actions_reward = -2.0
    max_actions = 30
    time_limit = 120.0

    def __init__(
        self,
        data: str = "",
        val_data: str = "",
        program: str = "lean",
        project: str = "",
        header: str = "",
        tactic_seconds: float = 30.0,
        megabytes: int = 4096,
        run_without_sandbox: bool = False,
        max_actions: int = max_actions,
        time_limit: float = time_limit,
        split: str = "any",
    ) -> None:
        self.check_settings(tactic_seconds, time_limit, megabytes)
        self.serve(read_theorem, data, val_data, split, _smoke_set, header=header)
        self._prover = Prover(program, project, tactic_seconds, megabytes, run_without_sandbox)
        self._first_goals = Path(tempfile.mkdtemp())  # episodes share no memory, but this folder
        trivial = Theorem("works", "theorem works : True", self.tasks[0].header)
        verdict, complaint = self._prover.check(trivial, ["exact True.intro"])
        if verdict is not Verdict.PROVED:
            raise InputError(f"Lean does not work with the header {trivial.header!r}: {complaint}")
        worst = (STEP_REWARD + REWARDS[Verdict.REJECTED]) * max_actions + self.out_of_actions_reward
        paid = min(max_actions - 1, PAID_TACTICS)
        self.return_range = worst, (STEP_REWARD + 1) * paid + STEP_REWARD + REWARDS[Verdict.PROVED]

    @staticmethod
    def check_settings(
        tactic_seconds: float, time_limit: float, megabytes: int, **_: object
    ) -> None:
        fits = 0 < tactic_seconds <= time_limit / 2
        require(fits, "tactic_seconds", tactic_seconds, "above 0 and at most half of time_limit")
        require(512 <= megabytes < 2**24, "megabytes", megabytes, "from 512 to 2^24")

    def begin(self, task: Theorem) -> str:
        known = self._first_goals / hashlib.sha256(ascii(task).encode()).hexdigest()
        if not known.exists():
            verdict, goals = self._prover.check(task, [])
            if verdict is not Verdict.ACCEPTED:
                raise InputError(f"the statement of {task.name} does not compile: {goals[:200]}")
            write_text(known, goals)
        self._theorem, self._tactics, self._goals = task, list[str](), read_text(known, 64 * MB)
        self._states, self._paid = [_claims(self._goals)], 0
        return f"{task.question}\nGoals:\n{self._goals}"

    def step(self, action: str) -> Result:
        verdict, said = self._prover.check(self._theorem, [*self._tactics, action])
        reward, before, complaint = STEP_REWARD + REWARDS[verdict], self._goals, ""
        if verdict is Verdict.PROVED:
            return said, reward, True, {"success": True}
        if verdict is Verdict.ACCEPTED:
            self._tactics, self._goals = [*self._tactics, action], said
            # `skip`, a `have` of anything, or going round in a circle takes no claim away.
            claims = _claims(said)
            if self._paid < PAID_TACTICS and not any(x <= claims for x in self._states):
                self._paid += 1
            else:
                reward = STEP_REWARD
            self._states.append(claims)
        else:
            complaint = f"Rejected: {said.strip()[:_MOST_COMPLAINT]}\n"
        shown = f"{complaint}Goals:\n{self._goals}"
        return shown, reward, False, {"action_is_effective": self._goals != before}

    def demonstrate(self, rng: random.Random, count: int) -> tuple[str, list[str]]:
        """Tactics that take no argument, at random."""
        return "", rng.choices(_USUAL_TACTICS.split(), k=count)


def _claims(goals: str) -> set[str]:
    """Hypotheses and targets, without their names."""
    lines = (line for line in goals.split("\n") if line.strip() and not line.startswith("case "))
    return {line if line.startswith("⊢") else line.split(" : ", 1)[-1] for line in lines}


def _smoke_set() -> Iterator[Row]:
    return read_rows([THEOREMS])


def read_theorem(row: Row, header: str) -> Theorem:
    """A row laid out as miniF2F's. `header` replaces the row's own."""
    field = row.which("formal_statement", "statement")
    statement = _NO_PROOF.sub("", row.text(field)).strip()
    if not (names := _NAME.findall(statement)):
        raise row.fault(field, "must have a line that starts with `theorem NAME`")
    return Theorem(names[-1], statement, header or row.get("header", str, ""))
