"""A program that keeps some JVMs running until its input closes, and then kills them.

An episode cannot start one itself, since all that an episode starts is killed with it.
Usage: keeper.py FOLDER COUNT COMMAND... It imports nothing of this library.
"""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

_STARTS = 3  # that fail in a row, before it gives up


def address_file(folder: Path, number: int) -> Path:
    """Has the process, port and token of the latest JVM of that number, or else why none starts."""
    return folder / f"{number}.json"


class Keeper(threading.Thread):
    """Of one JVM, which it replaces whenever it ends."""

    def __init__(self, file: Path, command: list[str]) -> None:
        super().__init__(daemon=True)
        self._file, self._command = file, command
        self._starting = threading.Lock()
        self._process: subprocess.Popen | None = None

    def run(self) -> None:
        failures = 0
        while failures < _STARTS:
            try:
                complaint = self._run_one()
            except OSError as error:
                complaint = str(error)
            failures = failures + 1 if complaint else 0
        self._publish({"error": complaint})

    def stop(self) -> None:
        """For good: the lock is never given back."""
        self._starting.acquire()
        if self._process:
            self._process.kill()
            self._process.wait()

    def _run_one(self) -> str:
        """Returns when the JVM has ended: with what it said, if it never listened."""
        with self._starting:
            # The JVM exits when this input closes, so it does not outlive a killed keeper.
            self._process = process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        with process:
            assert process.stdout
            said = []
            for line in process.stdout:
                if line.strip().isdigit():
                    token = process.stdout.readline().decode().strip()
                    self._publish({"process": process.pid, "port": int(line), "token": token})
                    while process.stdout.read(1 << 16):  # the simulator prints at every step
                        pass
                    return ""
                said.append(line.decode(errors="replace").strip())
        return " ".join(said)[-500:] or f"it ended with status {process.returncode}"

    def _publish(self, facts: dict[str, object]) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(facts))
        draft.replace(self._file)


def main(folder: str, count: str, *command: str) -> None:
    # A scheduler signals every process, and the trainer needs the JVMs to finish its step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    keepers = [Keeper(address_file(Path(folder), n), list(command)) for n in range(int(count))]
    for keeper in keepers:
        keeper.start()
    sys.stdin.buffer.read()
    for keeper in keepers:
        keeper.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
