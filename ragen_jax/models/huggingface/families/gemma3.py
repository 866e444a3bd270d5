"""Gemma 3's text model (arXiv 2503.19786), alone or inside a multimodal checkpoint.

Most layers have a sliding window and a RoPE of their own. Attention and the MLP each have a norm
before and after them, and a norm multiplies by one plus its weight.
"""

from dataclasses import replace
from typing import Any

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import base
from ragen_jax.models.huggingface.fields import Fields

_ACTIVATION = "gelu_pytorch_tanh"
# The multimodal checkpoints leave out most fields that have these values.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}
_TENSOR_NAMES = base.TENSOR_NAMES | {
    "layers/out_norm/scale": "model.layers.{}.post_attention_layernorm.weight",
    "layers/mlp_norm/scale": "model.layers.{}.pre_feedforward_layernorm.weight",
    "layers/down_norm/scale": "model.layers.{}.post_feedforward_layernorm.weight",
}


def _read(fields: Fields) -> Architecture:
    _refuse_unsupported(fields := fields.with_defaults(**_DEFAULTS))
    # transformers 5 has RoPE's parameters by the kind of layer.
    by_kind = Fields(fields.file, fields.section("rope_parameters"))
    local = Fields(fields.file, by_kind.section(base.SLIDING))
    if local.get("rope_type", "default") != "default":
        raise local.unsupported("rope_type", "whose sliding layers have plain RoPE")
    rope = by_kind.section(base.FULL) | fields.section("rope_scaling")
    # It ignores `hidden_act`, which some of its checkpoints have too.
    common = {"rope_scaling": rope, "rope_parameters": None, "hidden_act": None}
    shape = replace(
        base.read_common(replace(fields, content=fields.content | common)),
        activation="gelu_tanh",
        qk_norm=True,
        sandwich_norms=True,
        norm_offset=1.0,
        scaled_embedding=True,
        query_scalar=fields.count("query_pre_attn_scalar", 256),
        sliding_rope_theta=local.number("rope_theta", fields.number("rope_local_base_freq", 1e4)),
    )
    every = fields.count("sliding_window_pattern", 6)
    usual = (layer for layer in range(shape.layers) if (layer + 1) % every)
    return base.with_window(shape, fields, base.sliding_layers(fields, usual))


def _refuse_unsupported(fields: Fields) -> None:
    if fields.get("hidden_activation", _ACTIVATION) != _ACTIVATION:
        raise fields.unsupported("hidden_activation", f"whose activation is {_ACTIVATION}")
    for name in filter(fields.get, ("attn_logit_softcapping", "final_logit_softcapping")):
        raise fields.unsupported(name, "that does not cap its logits")
    if fields.flag("use_bidirectional_attention"):
        raise fields.unsupported("use_bidirectional_attention", "that generates text")


def _describe(shape: Architecture) -> dict[str, Any]:
    own = {
        "hidden_activation": _ACTIVATION,
        "query_pre_attn_scalar": shape.query_scalar,
        "rope_local_base_freq": shape.sliding_rope_theta,
        "sliding_window": shape.window or _DEFAULTS["sliding_window"],  # it must have a size
    }
    common = {k: x for k, x in base.describe_common(shape).items() if k != "hidden_act"}
    return common | base.describe_window(shape) | own


def _unwrap(fields: Fields) -> Fields:
    """The head belongs to the outer model."""
    tied = fields.with_defaults(tie_word_embeddings=True).flag("tie_word_embeddings")
    return Fields(fields.file, fields.section("text_config") | {"tie_word_embeddings": tied})


_MULTIMODAL = base.Wrapper(
    model_type="gemma3",
    unwrap=_unwrap,
    renamed={"language_model.": "", "model.language_model.": "model."},
    layers_in="model.language_model",
    other_parts=("vision_tower", "multi_modal_projector"),
)
FAMILY = base.Family(
    "gemma3_text", "Gemma3ForCausalLM", _read, _describe, _TENSOR_NAMES, _MULTIMODAL
)
