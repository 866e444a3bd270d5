"""A model by its path: a hub id, a Hugging Face folder, a PEFT adapter or a run folder."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from ragen_jax.build import build_engine, split_weights
from ragen_jax.config.stored import from_stored
from ragen_jax.engine.engine import Engine
from ragen_jax.errors import InputError
from ragen_jax.models import lora
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.models.huggingface import adapters, load_params, locate_model, read_architecture
from ragen_jax.models.huggingface.files import commit_of
from ragen_jax.models.huggingface.weights import has_own_head
from ragen_jax.runs.checkpoints import FROZEN, restore, saved_steps
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import best_step, read_metrics
from ragen_jax.sharding import init_sharded, weight_shardings
from ragen_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    """No weight is on a device before `load`, which leaves adapters beside their kernels.

    `load` reads safetensors as the type that it is given; a checkpoint keeps its own.
    """

    name: str
    architecture: Architecture
    tokenizer: Tokenizer
    load: Callable[[Mesh, DTypeLike], Params]
    lora_scale: float | None = None
    commit: str = ""  # on the hub, of all its files
    step: str = ""  # of the run that it is from

    def under(self, config: ConfigDict) -> "Model":
        """With `model.chat_template`, if that is set."""
        return replace(self, tokenizer=self.tokenizer.with_template(config.model.chat_template))

    def engine(self, config: ConfigDict, mesh: Mesh) -> Engine:
        return build_engine(config, self.architecture, mesh, lora_scale=self.lora_scale or 1.0)

    def merged(self, mesh: Mesh, dtype: DTypeLike) -> Params:
        """The weights, with any adapters folded into them."""
        if self.lora_scale is None:
            return jax.tree.map(lambda weight: weight.astype(dtype), self.load(mesh, dtype))
        scale = self.lora_scale
        return init_sharded(
            mesh, lambda x: lora.merge(x, scale, dtype), self.load(mesh, jnp.float32)
        )


def run_config(folder: RunFolder) -> ConfigDict:
    """The settings that a run was trained with."""
    return from_stored(folder.read_settings())


def open_model(
    path: str, revision: str = "", *, step: str = "latest", weights: bool = True
) -> Model:
    """Without `weights`, none is downloaded now, and config.json is believed on a tied head."""
    if path and (run := RunFolder(path)).holds_run():
        return open_checkpoint(run, step)
    if step != "latest":
        raise InputError(f"model.step is {step}, but {path} is no run folder, so it has no steps.")
    folder = locate_model(path, weights=False, revision=revision)
    _refuse_other_checkpoints(folder)
    if (folder / adapters.CONFIG).exists():
        return _open_adapter(path, folder, weights)
    return _open_pretrained(path, folder, weights)


def open_checkpoint(folder: RunFolder, which: str) -> Model:
    """`which` is "latest", "best" or a step's number."""
    config, step = run_config(folder), _choose_step(folder, which)
    architecture, tokenizer = folder.read_model()

    def load(mesh: Mesh, _: DTypeLike) -> Params:
        shapes = Decoder(architecture).param_shapes()
        trained, frozen = jax.eval_shape(lambda x: split_weights(config, x), shapes)
        items = restore(folder.checkpoints, step, mesh, {"actor": trained, FROZEN: frozen})
        return lora.attach(items[FROZEN].get("base"), items["actor"])

    scale = config.lora.alpha / config.lora.rank if config.lora.rank else None
    name = f"step {step} of {folder.place}"
    return Model(name, architecture, tokenizer, load, scale, step=str(step))


def _refuse_other_checkpoints(folder: Path) -> None:
    if (folder / "_CHECKPOINT_METADATA").exists() or (folder / "_METADATA").exists():
        raise InputError(
            f"{folder} is an orbax checkpoint outside its run. Keep it at RUN/checkpoints/STEP, "
            "beside the run's config.json, architecture.json and tokenizer/."
        )
    if any(any(x.glob("model_world_size_*.pt")) for x in (folder, folder / "actor")):
        raise InputError(
            f"{folder} holds verl's sharded PyTorch files. Turn them into a Hugging Face folder "
            "with verl's model_merger, and give that."
        )


def _choose_step(folder: RunFolder, which: str) -> int:
    if folder.step and folder.step != "latest":
        if which not in ("latest", folder.step):
            raise InputError(f"The path names step {folder.step}, but {which} is asked for too.")
        which = folder.step
    if not (steps := saved_steps(folder.checkpoints)):
        raise InputError(f"{folder.checkpoints} holds no checkpoint yet. Train the run first.")
    if which == "latest":
        return steps[-1]
    listed = ", ".join(map(str, steps))
    if which == "best":
        if (best := best_step(read_metrics(folder), steps)) is None:
            raise InputError(
                f"No step is best: {folder.metrics} has no validation of steps {listed}."
            )
        return best
    if not which.isdecimal() or int(which) not in steps:
        raise InputError(
            f"The step (--step or model.step) is {which!r}, but must be latest, best or one of "
            f"{listed}."
        )
    return int(which)


def _open_pretrained(path: str, folder: Path, weights: bool) -> Model:
    architecture, tokenizer = read_architecture(folder), Tokenizer.load(folder)
    commit = commit_of(path, folder)
    whole = functools.cache(lambda: locate_model(path, revision=commit))
    if weights and architecture.tied_head and has_own_head(whole()):
        architecture = replace(architecture, tied_head=False)

    def load(mesh: Mesh, dtype: DTypeLike) -> Params:
        return load_params(whole(), Decoder(architecture), mesh, dtype)

    return Model(path, architecture, tokenizer, load, commit=commit)


def _open_adapter(path: str, folder: Path, weights: bool) -> Model:
    adapter, commit = adapters.read_adapter(folder), commit_of(path, folder)
    try:
        found = locate_model(adapter.base, weights=False, revision=adapter.revision)
        base = _open_pretrained(adapter.base, found, weights)
    except InputError as error:
        raise InputError(f"The base of the adapter {path} cannot be used: {error}") from error

    def load(mesh: Mesh, dtype: DTypeLike) -> Params:
        shapes = Decoder(base.architecture).param_shapes()
        trained = adapters.load_adapter(locate_model(path, revision=commit), shapes, adapter.rank)
        placed = jax.device_put(trained, weight_shardings(mesh, trained))
        return lora.attach(base.load(mesh, dtype), placed)

    own = (folder / "tokenizer.json").exists()
    tokenizer = Tokenizer.load(folder) if own else base.tokenizer
    name = f"{path} on {adapter.base}"
    return Model(name, base.architecture, tokenizer, load, adapter.scale, commit)
