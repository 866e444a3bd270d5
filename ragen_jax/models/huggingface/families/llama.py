"""Llama 2 and 3, SmolLM2 and the built-in model: the decoder with every switch off."""

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import base
from ragen_jax.models.huggingface.fields import Fields


def _read(fields: Fields) -> Architecture:
    if base.sliding_layers(fields, ()):
        raise fields.unsupported("layer_types", "of a family that has sliding windows")
    return base.read_common(fields)


FAMILY = base.Family("llama", "LlamaForCausalLM", _read, base.describe_common)
