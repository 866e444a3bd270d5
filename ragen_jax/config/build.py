"""From a config to the small frozen objects that the rest of the library takes."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from ragen_jax.config.validation import require
from ragen_jax.envs.arena import Arena, Rules, Task
from ragen_jax.envs.registry import make_env
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder
from ragen_jax.rollout.episode import Rollout
from ragen_jax.rollout.planning import Survey, checked_codec, plan_layout
from ragen_jax.rollout.sampler import Sampling
from ragen_jax.rollout.window import window_for
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer


def build_arena(config: ConfigDict, section: str) -> Arena:
    """The batch of the "train" or "eval" section, its groups dealt evenly to its tags."""
    batch = config[section]
    tasks = tuple(Task(tag, make_env(tag, **config.envs[tag]), 1) for tag in batch.tags)
    rules = Rules(**{field.name: config.rollout[field.name] for field in dataclasses.fields(Rules)})
    arena = Arena(tasks, batch.group_size, rules, "train" if section == "train" else "val")
    if config.rollout.split == "seed":
        arena = dataclasses.replace(arena, split="any")
    return with_groups(arena, batch.groups)


def with_groups(arena: Arena, groups: int) -> Arena:
    count = len(arena.tasks)
    tasks = tuple(
        dataclasses.replace(task, groups=max(1, len(range(index, groups, count))))
        for index, task in enumerate(arena.tasks)
    )
    return dataclasses.replace(arena, tasks=tasks)


def build_rollout(
    config: ConfigDict,
    decoder: Decoder,
    tokenizer: Tokenizer,
    arena: Arena,
    found: Survey,
    sampling: Sampling,
) -> tuple[Rollout, Codec]:
    codec = checked_codec(tokenizer, arena, found)
    context, reply = config.rollout.max_context, config.rollout.max_reply
    window = window_for(config.rollout.context_mode, config.rollout.window, arena.rules.max_turns)
    layout = plan_layout(tokenizer, codec, arena, found, context, reply, window)
    return Rollout(decoder, arena, layout, sampling), codec


def builtin_architecture(config: ConfigDict) -> Architecture:
    size = config.builtin
    return Architecture(**size.to_dict(), head_dim=size.width // size.heads, tied_head=False)


def build_decoder(config: ConfigDict, architecture: Architecture, mesh: Mesh) -> Decoder:
    kv_heads = architecture.kv_heads
    divides = kv_heads % mesh.shape["tensor"] == 0
    require(config, "mesh.tensor", divides, f"a divisor of the model's {kv_heads} KV heads")
    return Decoder(architecture, _compute_dtype(config.model.dtype), config.model.remat)


def _compute_dtype(name: str) -> DTypeLike:
    if name != "auto":
        return jnp.dtype(name)
    device = jax.devices()[0]
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        native = description.exists() and "bf16" in description.read_text()
    else:
        # NVIDIA has it from compute capability 8; TPUs and AMD's cards report no such number.
        generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
        native = not generation.isdigit() or int(generation) >= 8
    return jnp.dtype("bfloat16" if native else "float32")
