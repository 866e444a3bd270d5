"""A run folder: where its parts are, and the files that describe the run."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from ragen_jax.errors import InputError
from ragen_jax.models.architecture import Architecture, RopeScaling
from ragen_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()  # orbax takes only absolute paths
        self.config = self.path / "config.json"
        self.architecture = self.path / "architecture.json"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.metrics = self.path / "metrics.jsonl"

    def check_writable(self) -> None:
        """Refuses a place that training cannot write to, or whose files are not a run's."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a writable folder. Choose another --workdir.")
        parts = self.architecture, self.tokenizer, self.checkpoints, self.tensorboard, self.metrics
        taken = [part.name for part in parts if part.exists()]
        if taken and not self.config.exists():
            raise InputError(
                f"{self.path} holds {', '.join(taken)} but no config.json, so it is not a run "
                "that can be resumed. Choose another --workdir."
            )

    def read_settings(self) -> dict[str, Any]:
        """The run's config, by dotted name."""
        stored = _read_json(self.config)
        check_format(self.config, stored.pop("format_version", None))
        return flatten_dict(stored, sep=".")

    def write_settings(self, settings: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stored = {"format_version": FORMAT_VERSION, **unflatten_dict(settings, sep=".")}
        write_atomically(self.config, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")

    def read_model(self) -> tuple[Architecture, Tokenizer]:
        fields = _read_json(self.architecture)
        try:
            scaling = fields["rope_scaling"] and RopeScaling(**fields["rope_scaling"])
            architecture = dataclasses.replace(Architecture(**fields), rope_scaling=scaling)
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.architecture} does not describe a model: {error}") from error
        return architecture, Tokenizer.load(self.tokenizer)

    def write_model(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        description = json.dumps(dataclasses.asdict(architecture), indent=2)
        write_atomically(self.architecture, description + "\n")
        tokenizer.save(self.tokenizer)


def check_format(source: Path, version: object) -> None:
    if version is None:
        raise InputError(f"{source} has no format_version, so it is not from a ragen-jax run.")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has format_version {version!r}, and this ragen-jax reads {FORMAT_VERSION}. "
            "Upgrade ragen-jax."
        )


def write_atomically(path: Path, content: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(content, encoding="utf-8")
    partial.replace(path)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a BOM
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{path} is missing. Give the folder of a run as --workdir.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content
