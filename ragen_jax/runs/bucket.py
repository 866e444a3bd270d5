"""A run folder at gs://. Orbax reaches its checkpoints itself; the rest has a local copy.

An object cannot be appended to, so logs are written here and uploaded whole.
"""

import atexit
import contextlib
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import fsspec
from etils import epath

from ragen_jax.errors import InputError, first_line

_URL = re.compile(r"gs:/+([^/].*?)/*")  # a Path drops the second slash
# By name, since a mistyped URL may hold terabytes of something else.
_FETCHED = re.compile(
    r"(config|architecture|sources)\.json|(metrics|changes|warm_start)\.jsonl"
    r"|failures\.log|report\.html|wandb-id\.txt|(tokenizer|levels|rollouts)(/[^/]+)?"
)
_NOT_SENT = (".", "wandb/")
_SECONDS_BETWEEN = 60  # uploads that no checkpoint asks for


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = epath.Path(url)
        scratch = tempfile.mkdtemp(prefix="ragen-jax-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        self.copy = Path(scratch, self.url.name).resolve()
        with self._reaching():
            # Listings are cached, and another machine may have trained since the last one.
            fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()
            if self.url.exists():
                self._fetch(self.url, self.copy)
        self._sent, self._sent_at = self._versions(), time.monotonic()

    @classmethod
    def at(cls, place: str | Path) -> "Bucket | None":
        found = _URL.fullmatch(str(place))
        return cls(f"gs://{found[1]}") if found else None

    def check_writable(self) -> None:
        with self._reaching():
            (probe := self.url / f".partial-{secrets.token_hex(4)}").write_text("")
            probe.unlink()

    def upload(self, now: bool) -> None:
        """What has changed. The settings go first, since they make the folder a run."""
        if not now and time.monotonic() - self._sent_at < _SECONDS_BETWEEN:
            return
        versions = self._versions()
        with self._reaching():
            for name in sorted(versions, key=lambda name: name != "config.json"):
                if versions[name] != self._sent.get(name):
                    (self.url / name).write_bytes((self.copy / name).read_bytes())
        self._sent, self._sent_at = versions, time.monotonic()

    def _fetch(self, source: epath.Path, copy: Path) -> None:
        copy.mkdir(parents=True)
        for entry in source.iterdir():
            if not _FETCHED.fullmatch((copy / entry.name).relative_to(self.copy).as_posix()):
                continue
            if entry.is_dir():
                self._fetch(entry, copy / entry.name)
            else:
                (copy / entry.name).write_bytes(entry.read_bytes())

    def _versions(self) -> dict[str, tuple[int, int]]:
        files = {
            x.relative_to(self.copy).as_posix(): x for x in self.copy.rglob("*") if x.is_file()
        }
        return {
            name: (file.stat().st_mtime_ns, file.stat().st_size)
            for name, file in files.items()
            if not name.startswith(_NOT_SENT)
        }

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its clients raise many types
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(
                f"{self.url} cannot be reached ({cause}). Check the "
                "bucket's name and your credentials, or mount it with gcsfuse and give that path."
            ) from error
