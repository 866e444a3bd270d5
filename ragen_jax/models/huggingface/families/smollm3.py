"""SmolLM3: a Llama in which some layers have no RoPE. Those may have a sliding window."""

from dataclasses import replace
from typing import Any

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import base
from ragen_jax.models.huggingface.fields import Fields


def _read(fields: Fields) -> Architecture:
    fields = fields.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    shape = base.read_common(fields)
    every, layers = fields.count("no_rope_layer_interval", 4), range(shape.layers)
    # Despite its name, this has a 1 for each layer that does rotate.
    rotates = fields.get("no_rope_layers", [(layer + 1) % every != 0 for layer in layers])
    is_long_enough = isinstance(rotates, list) and len(rotates) >= shape.layers
    if not is_long_enough or any(x not in (0, 1) for x in rotates):
        raise fields.invalid("no_rope_layers", f"a list with 0 or 1 for {shape.layers} layers")
    unrotated = tuple(layer for layer in layers if not rotates[layer])
    return base.with_switched_window(replace(shape, unrotated_layers=unrotated), fields, unrotated)


def _describe(shape: Architecture) -> dict[str, Any]:
    rotates = [int(layer not in shape.unrotated_layers) for layer in range(shape.layers)]
    own = base.describe_switched_window(shape) | {"no_rope_layers": rotates}
    return base.describe_common(shape) | own


FAMILY = base.Family("smollm3", "SmolLM3ForCausalLM", _read, _describe)
