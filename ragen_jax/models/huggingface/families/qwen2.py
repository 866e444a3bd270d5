"""Qwen2 and Qwen2.5: biases on queries, keys and values. Upper layers may have a window."""

from dataclasses import replace
from typing import Any

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import base
from ragen_jax.models.huggingface.fields import Fields


def with_upper_window(shape: Architecture, fields: Fields) -> Architecture:
    """Despite its name, `max_window_layers` counts the layers that have none."""
    upper = range(fields.count("max_window_layers", 28, least=0), shape.layers)
    return base.with_switched_window(shape, fields.with_defaults(sliding_window=4096), upper)


def describe(shape: Architecture) -> dict[str, Any]:
    """Releases of transformers from before `layer_types` go by `max_window_layers`."""
    lower = {"max_window_layers": min(shape.sliding_layers, default=shape.layers)}
    return base.describe_common(shape) | base.describe_switched_window(shape) | lower


def _read(fields: Fields) -> Architecture:
    # Its biases are fixed, whatever this field says.
    shape = base.read_common(replace(fields, content=fields.content | {"attention_bias": False}))
    return with_upper_window(replace(shape, qkv_bias=True), fields)


FAMILY = base.Family("qwen2", "Qwen2ForCausalLM", _read, describe)
