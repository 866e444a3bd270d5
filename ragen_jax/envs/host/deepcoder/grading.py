"""Runs a program's tests, all in one sandbox for as long as they leave it as it was."""

import os
import secrets
import select
import socket
from collections.abc import Iterator
from pathlib import Path

from ragen_jax.envs.host.clock import Clock
from ragen_jax.envs.host.deepcoder import answers
from ragen_jax.envs.host.deepcoder.cases import Call, Check, Exchange
from ragen_jax.envs.host.deepcoder.problems import Problem
from ragen_jax.envs.host.sandbox import PYTHON, PYTHON_FILES, Sandbox, text_of
from ragen_jax.errors import InputError

MOST_TIMEOUTS = 3  # after that many, the other tests count as failed
_START_SECONDS = 30
_SESSION_SECONDS = 0.1  # charged for each sandbox, since a program can make every test need one
_ENDED_WELL, _LEFT_FILES = 1, 2  # the bits of the judge's answer

Test = Exchange | Call | Check


class Grader:
    """Its limits are on the program's own time, so the machine's load changes no reward."""

    def __init__(self, seconds: float, all_seconds: float, megabytes: int, unsafe: bool) -> None:
        self._seconds, self._all_seconds = seconds, all_seconds
        self._sandbox = Sandbox(PYTHON_FILES, megabytes, disabled=unsafe)
        self._sandbox.check()
        self._judge = Path(__file__).with_name("judge.py").read_text(encoding="utf-8")
        answers.import_lines()  # once, for all episodes
        check = Check("def check(f):\n    assert f() == 1", "ok")
        files = {"program.py": "def f():\n    return 1", "prelude.py": ""}
        if not all(passed for passed, _ in self._session(files, "f", [check], _START_SECONDS)):
            raise InputError("a right answer fails its test in the sandbox.")

    def passed(self, problem: Problem, answer: str) -> int:
        """How many tests do. Only a fault of ours raises."""
        if not (program := answers.read_program(answer, problem.function, problem.opening)):
            return 0
        tests: list[Test] = list(problem.tests)
        prelude = f"import sys\nsys.setrecursionlimit(50_000)\n{answers.imports(program)}"
        if isinstance(tests[0], Check):
            prelude = f"from typing import *\n{answers.helpers(problem.opening)}"
            tests = [Check(tests[0].code, secrets.token_hex(16))]
        files, used = {"program.py": program, "prelude.py": prelude}, 0.0
        verdicts: list[bool | None] = []
        while len(verdicts) < len(tests):
            rest, used = tests[len(verdicts) :], used + _SESSION_SECONDS
            for verdict, seconds in self._session(files, problem.function, rest, self._seconds):
                verdicts.append(verdict)
                used += seconds
                if used >= self._all_seconds or verdicts.count(None) >= MOST_TIMEOUTS:
                    return verdicts.count(True)
        return verdicts.count(True)

    def _session(
        self, files: dict[str, str], function: str, tests: list[Test], seconds: float
    ) -> Iterator[tuple[bool | None, float]]:
        """Each test's verdict, None if it ran out of time, and its time; of one test at least."""
        ours, theirs = socket.socketpair()
        kind, descriptor = type(tests[0]).__name__.lower(), theirs.fileno()
        command = [*PYTHON, "judge.py", kind, function, str(descriptor)]
        files = files | {"judge.py": self._judge}
        limit = max(self._all_seconds, _START_SECONDS)
        with ours, theirs, self._sandbox.start(command, files, limit, None, [descriptor]) as judge:
            theirs.close()
            clock, counted, answered = Clock(judge.process.pid), 0.0, select.poll()
            answered.register(ours, select.POLLIN)

            def answer(seconds: float) -> bytes | None:
                """Empty if the judge has ended."""
                try:
                    in_time = clock.wait(lambda wait: bool(answered.poll(1000 * wait)), seconds)
                    return ours.recv(1) if in_time else None
                except ConnectionError:
                    return b""

            if not answer(_START_SECONDS):
                raise InputError(f"Python does not start: {text_of(judge.stderr)[-300:]}")
            for test in tests:
                for stream, content in zip(judge[1:], (test.stdin(), b"", b""), strict=True):
                    stream.seek(0)
                    stream.truncate()
                    os.pwrite(stream.fileno(), content, 0)
                try:
                    ours.send(b"!")
                    said = answer(seconds)
                except ConnectionError:  # what an earlier test left running has ended the judge
                    said = b""
                ended_well = bool(said and said[0] & _ENDED_WELL)
                verdict = (
                    None if said is None else ended_well and test.accepts(text_of(judge.stdout))
                )
                yield verdict, clock.seconds - counted
                counted = clock.seconds
                if not said or said[0] & _LEFT_FILES:
                    return
