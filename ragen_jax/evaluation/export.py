"""From a checkpoint to a folder that transformers or PEFT loads."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from ragen_jax.config.defaults import BUILTIN
from ragen_jax.errors import InputError
from ragen_jax.evaluation.models import Model, open_checkpoint, run_config
from ragen_jax.files import check_folder_writable, refuse_url, staged
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Params
from ragen_jax.models.huggingface import adapters, locate_model
from ragen_jax.models.huggingface.config import describe_architecture
from ragen_jax.models.huggingface.files import read_json
from ragen_jax.models.huggingface.weights import save_params
from ragen_jax.runs.folder import MODEL_COMMIT, RunFolder
from ragen_jax.text.chat import after_reply_ids


def export(folder: RunFolder, step: str, output: Path, as_adapter: bool, dtype: str) -> Model:
    """Writes a checkpoint as a Hugging Face folder, or as a PEFT adapter."""
    refuse_url(output)
    config, output = run_config(folder), output.expanduser().resolve()
    check_folder_writable(output.parent, "--output")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not an empty folder. Choose another --output.")
    if as_adapter and not config.lora.rank:
        raise InputError(
            f"--adapter needs a run with LoRA, and {folder.place} trained all weights."
        )
    model, mesh = open_checkpoint(folder, step), make_mesh(1, -1)
    with staged(output) as partial:
        if as_adapter:
            commit = folder.read_sources().get(MODEL_COMMIT, "")
            _write_adapter(partial, output, model, model.load(mesh, jnp.float32), config, commit)
        else:
            _write_model(partial, model, model.merged(mesh, jnp.dtype(dtype)), config)
    return model


def _write_model(folder: Path, model: Model, params: Params, config: ConfigDict) -> None:
    tokenizer, shape = model.tokenizer, model.architecture
    tokenizer.save(folder)
    save_params(folder, params, shape)
    named = {
        f"{name}_id": tokenizer.backend.token_to_id(tokenizer.named_tokens.get(name, ""))
        for name in ("bos_token", "eos_token", "pad_token")
    }
    shape = dataclasses.replace(shape, positions=max(shape.positions, config.rollout.max_context))
    dtype = dict.fromkeys(["dtype", "torch_dtype"], jax.tree.leaves(params)[0].dtype.name)
    ends = sorted({after_reply_ids(tokenizer)[0], *tokenizer.eos_ids})
    files = {
        "config.json": describe_architecture(shape) | named | dtype,
        "generation_config.json": named | {"eos_token_id": ends},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _write_adapter(
    folder: Path, destination: Path, model: Model, params: Params, config: ConfigDict, commit: str
) -> None:
    assert model.lora_scale is not None
    model.tokenizer.save(folder)
    if published := _published_base(config, commit):
        base, base_type = published
    else:
        weights = {path: x for path, x in flatten_dict(params).items() if "lora" not in path[-1]}
        # Said to be float32, or transformers would also compute in the type that they have.
        weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
        _write_model(folder / adapters.BASE, model, unflatten_dict(weights), config)
        base, base_type, commit = str(destination / adapters.BASE), model.architecture.family, ""
    adapter = adapters.Adapter(base, config.lora.rank, model.lora_scale, commit)
    adapters.save_adapter(folder, params, adapter, base_type)


def _published_base(config: ConfigDict, commit: str) -> tuple[str, str] | None:
    """The run's starting model and its type, unless a warm start or bfloat16 has changed it."""
    path = config.model.path
    own = config.warm_start  # transcripts train only the adapters
    if path == BUILTIN or (own.actions != "auto" and own.steps and not own.data):
        return None
    try:
        folder = locate_model(path, weights=False, revision=commit)
        stored = read_json(folder / "config.json")
    except InputError:
        return None
    if "bfloat16" not in (stored.get("dtype"), stored.get("torch_dtype")):
        return None
    return str(folder) if Path(path).expanduser().is_dir() else path, stored["model_type"]
