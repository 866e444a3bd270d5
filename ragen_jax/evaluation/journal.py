"""The replies of an evaluation that is under way, kept so that none is paid for twice."""

import contextlib
import hashlib
import json
import threading
from pathlib import Path
from typing import Any

from ragen_jax.errors import InputError
from ragen_jax.files import check_writable


class Journal:
    """A line a reply, under the hash of its request. A request that differs is thus made anew."""

    def __init__(self, folder: Path, evaluation: Any) -> None:
        """`evaluation` is all that tells this one from others in the folder."""
        self.path = folder / f"unfinished-{_digest(evaluation)[:16]}.replies"
        self._replies, self._lock = dict[str, Any](), threading.Lock()
        check_writable(self.path, "output.dir")
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # a kill may have cut it short
                self._replies.update([json.loads(line)])

    def __len__(self) -> int:
        """The number of replies that earlier attempts left."""
        return len(self._replies)

    def get(self, request: Any) -> Any:
        """The reply that an earlier attempt got, or None."""
        return self._replies.get(_digest(request))

    def add(self, request: Any, reply: Any) -> None:
        """It is in the file when this returns."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self.path.open("a", encoding="ascii") as file:
                file.write("\n" + json.dumps([_digest(request), reply]))
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}.") from error

    def remove(self) -> None:
        """Once the evaluation is whole, so that the next one is a new sample."""
        self.path.unlink(missing_ok=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
