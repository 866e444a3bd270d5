"""Qwen3: a norm on each head's queries and keys, in place of Qwen2's biases."""

from dataclasses import replace

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import base, qwen2
from ragen_jax.models.huggingface.fields import Fields


def _read(fields: Fields) -> Architecture:
    shape = base.read_common(fields.with_defaults(head_dim=128))
    return qwen2.with_upper_window(replace(shape, qk_norm=True), fields)


FAMILY = base.Family("qwen3", "Qwen3ForCausalLM", _read, qwen2.describe)
