"""A run folder: where its parts are, and the files that describe the run."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any, cast

from flax.traverse_util import flatten_dict, unflatten_dict

from ragen_jax import distributed
from ragen_jax.envs.host.secrets import shareable
from ragen_jax.errors import InputError
from ragen_jax.files import check_folder_writable, refuse_url, user_path, write_text
from ragen_jax.models.architecture import Architecture
from ragen_jax.reading import read_json
from ragen_jax.runs.bucket import Bucket
from ragen_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 2  # docs/architecture.md says what differs from 1
_CHECKPOINT = re.compile(r"(.+)/checkpoints(?:/(\d+)(?:/actor)?)?/*")
MODEL_COMMIT, MODEL_STEP = "model.commit", "model.step"  # among the sources


class RunFolder:
    """`place` is where the run is kept. For a bucket, `path` is a local copy of its small files.

    A checkpoint's own folder names its run too, and is then remembered as `step`.
    """

    def __init__(self, path: str | Path) -> None:
        path, self.step = _within_run(path)
        self._bucket = bucket = Bucket.at(path)
        refuse_url(path := bucket.copy if bucket else path)
        self.path = Path(path).expanduser().resolve()  # orbax takes only absolute paths
        self.place = cast(Path, bucket.url) if bucket else self.path  # it has the same methods
        self.config = self.path / "config.json"
        self.architecture = self.path / "architecture.json"
        self.sources = self.path / "sources.json"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = self.place / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.metrics = self.path / "metrics.jsonl"
        self.rollouts = self.path / "rollouts"
        self.samples = self.rollouts / "train"
        self.changes = self.path / "changes.jsonl"
        self.warm_start_checkpoints = self.checkpoints / "warm_start"  # only until step 0 is saved
        self.warm_start_metrics = self.path / "warm_start.jsonl"
        self.failures = self.path / "failures.log"
        self.report = self.path / "report.html"
        self.wandb_id = self.path / "wandb-id.txt"

    def levels(self, section: str) -> Path:
        """The run's copy of `train.levels` or `eval.levels`."""
        return self.path / "levels" / f"{section}.txt"

    def sample_files(self) -> dict[int, Path]:
        """The training episodes that were saved, by step and in order."""
        files = (x for x in self.samples.glob("*.jsonl") if x.stem.isdecimal())
        return dict(sorted((int(file.stem), file) for file in files))

    def upload(self, now: bool = True) -> None:
        """To its bucket, if it has one. Without `now`, only if that was not done just before."""
        if self._bucket and distributed.is_leader():
            self._bucket.upload(now)

    def holds_run(self) -> bool:
        """As opposed to, say, a Hugging Face model, which has a config.json too."""
        return self.config.is_file() and self.architecture.is_file()

    def check_writable(self) -> None:
        """Refuses a place that training cannot write to, or whose files are not a run's."""
        if self.step:
            raise InputError(
                f"--workdir is a checkpoint. Give {self.place} to resume its run, or give the "
                "checkpoint as model.path to start a new one from it."
            )
        check_folder_writable(self.path, "--workdir")
        if self._bucket:
            self._bucket.check_writable()
        parts = self.architecture, self.tokenizer, self.checkpoints, self.tensorboard, self.metrics
        others = self.sources, self.rollouts, self.report, self.levels("train"), self.levels("eval")
        logs = self.changes, self.warm_start_metrics
        taken = [part.name for part in (*parts, *others, *logs) if part.exists()]
        if taken and not self.config.exists():
            raise InputError(
                f"{self.place} holds {', '.join(taken)} but no config.json, so it is not a run "
                "that can be resumed. Choose another --workdir."
            )

    def read_settings(self) -> dict[str, Any]:
        """The run's config, by dotted name."""
        if self._bucket and not self.config.exists():
            raise InputError(f"{self.place} holds no run. Give the folder of one as --workdir.")
        stored = _read_json(self.config)
        check_format(self.config, stored.pop("format_version", None))
        return flatten_dict(stored, sep=".")

    def read_sources(self) -> dict[str, str]:
        """By setting, the digest of the file that it named; and the model's commit or step."""
        return _read_json(self.sources) if self.sources.exists() else {}

    def write_sources(self, sources: dict[str, str]) -> None:
        write_text(self.sources, json.dumps(sources, indent=2) + "\n")

    def write_settings(self, settings: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, **unflatten_dict(shareable(settings), sep=".")}
        write_text(self.config, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")

    def read_model(self) -> tuple[Architecture, Tokenizer]:
        fields = _read_json(self.architecture)
        try:
            architecture = Architecture.from_stored(fields)
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.architecture} does not describe a model: {error}") from error
        # A run of format 1 may have been trained beyond the model's positions.
        if 0 < architecture.positions < (used := self.read_settings()["rollout.max_context"]):
            architecture = dataclasses.replace(architecture, positions=used)
        return architecture, Tokenizer.load(self.tokenizer)

    def write_model(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        description = json.dumps(dataclasses.asdict(architecture), indent=2)
        write_text(self.architecture, description + "\n")
        tokenizer.save(self.tokenizer)


def _within_run(path: str | Path) -> tuple[str | Path, str | None]:
    """The run and the step, if `path` is RUN/checkpoints/STEP or its actor."""
    in_bucket = str(path).startswith("gs:/")
    whole = str(path) if in_bucket else Path(os.path.realpath(user_path(str(path)))).as_posix()
    if found := _CHECKPOINT.fullmatch(whole):
        is_run = found[2] if in_bucket else os.path.isfile(f"{found[1]}/architecture.json")
        if is_run:
            return found[1], found[2] or "latest"
    return path, None


def check_format(source: Path | str, version: object, known: int = FORMAT_VERSION) -> None:
    """Refuses a format that this release cannot read."""
    if version is None:
        raise InputError(f"{source} has no format_version, so it is not from a ragen-jax run.")
    if version not in range(1, known + 1):
        raise InputError(
            f"{source} has format_version {version!r}, and this ragen-jax reads up to {known}. "
            "Upgrade ragen-jax."
        )


def _read_json(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):
        raise InputError(f"{path} is missing. Give the folder of a run as --workdir.")
    return read_json(path)
