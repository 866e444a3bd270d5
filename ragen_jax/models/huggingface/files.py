"""From `model.path` to the files of a checkpoint."""

import contextlib
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ragen_jax import reading
from ragen_jax.errors import InputError

_DESCRIPTION_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_SECONDS = 10  # of silence, after which a cached copy serves
_EXPECTED = "Give a folder that holds config.json, or a hub id of the form 'owner/name'."


def locate_model(path: str, *, weights: bool = True, revision: str = "") -> Path:
    """The folder of a local checkpoint or of a hub id, downloading only the files that are used."""
    folder = Path(path).expanduser()
    if path and folder.is_dir():
        if revision:
            raise InputError(f"model.revision is for a hub id, and {path} is a folder.")
        return folder.resolve()
    if folder.is_file():
        raise InputError(f"model.path={path!r} is a file. {_EXPECTED}")
    if not _could_be_hub_id(path):
        raise InputError(f"model.path={path!r} is not an existing folder. {_EXPECTED}")
    return _download(path, [*_DESCRIPTION_FILES, *(_WEIGHT_FILES if weights else ())], revision)


def _could_be_hub_id(path: str) -> bool:
    # "runs/typo" is spelt like a hub id, but an existing "runs" says that a folder was meant.
    return (
        _HUB_ID.fullmatch(path) is not None
        and not path.endswith(_FILE_SUFFIXES)
        and not Path(path).parent.is_dir()
    )


def commit_of(path: str, folder: Path) -> str:
    """Of the `folder` that was located for `path`; empty unless that is a hub id."""
    return "" if Path(path).expanduser().is_dir() else folder.name


def _snapshot(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    """Fetches file by file: `snapshot_download` needs a tree listing that some mirrors lack."""
    try:
        info = huggingface_hub.model_info(hub_id, revision=revision, timeout=_HUB_SECONDS)
    except Exception as error:
        with contextlib.suppress(hub_errors.LocalEntryNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(
                    hub_id, revision=revision, allow_patterns=patterns, local_files_only=True
                )
            )
        raise error
    listed = [file.rfilename for file in info.siblings or ()]
    names = [name for name in listed if "/" not in name and any(fnmatch(name, p) for p in patterns)]
    first, *others = names or ["config.json"]
    folder = Path(huggingface_hub.hf_hub_download(hub_id, first, revision=revision)).parent
    for name in others:  # The folder is named after its commit.
        huggingface_hub.hf_hub_download(hub_id, name, revision=folder.name)
    return folder


def _download(hub_id: str, patterns: list[str], revision: str) -> Path:
    try:
        return _snapshot(hub_id, patterns, revision or None)
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"{hub_id} has no revision {revision!r}. Check model.revision.") from error
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"model.path={hub_id!r} is gated. Request access at https://huggingface.co/{hub_id}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(
            f"model.path={hub_id!r} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    # A failed transfer raises the types of whichever HTTP client this hub version is built on.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model.path={hub_id!r} is not a folder and could not be downloaded "
            f"({type(error).__name__}: {reason}). Check the spelling, the connection and "
            "HF_HUB_OFFLINE, or give a local folder."
        ) from error


def unusable(file: Path, problem: str) -> InputError:
    """The error for a model's file."""
    return InputError(f"model.path: {file} {problem}")


def read_json(file: Path) -> dict[str, Any]:
    """One of a model's files, with the fix in any error."""
    try:
        return reading.read_json(file)
    except InputError as error:
        fix = "Repair or replace it." if file.exists() else _EXPECTED
        raise InputError(f"model.path: {error} {fix}") from error
