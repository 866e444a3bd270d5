"""What a model family is, and the fields and tensor names that all of them share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ragen_jax.models.architecture import Architecture, RopeScaling
from ragen_jax.models.huggingface.fields import Fields
from ragen_jax.models.huggingface.files import unusable

# Our path to theirs. "{}" marks one tensor a layer, which we stack; a kernel is stored transposed.
TENSOR_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "final_norm/scale": "model.norm.weight",
    "layers/attention_norm/scale": "model.layers.{}.input_layernorm.weight",
    "layers/query/kernel": "model.layers.{}.self_attn.q_proj.weight",
    "layers/query/bias": "model.layers.{}.self_attn.q_proj.bias",
    "layers/query_norm/scale": "model.layers.{}.self_attn.q_norm.weight",
    "layers/key/kernel": "model.layers.{}.self_attn.k_proj.weight",
    "layers/key/bias": "model.layers.{}.self_attn.k_proj.bias",
    "layers/key_norm/scale": "model.layers.{}.self_attn.k_norm.weight",
    "layers/value/kernel": "model.layers.{}.self_attn.v_proj.weight",
    "layers/value/bias": "model.layers.{}.self_attn.v_proj.bias",
    "layers/out/kernel": "model.layers.{}.self_attn.o_proj.weight",
    "layers/mlp_norm/scale": "model.layers.{}.post_attention_layernorm.weight",
    "layers/gate/kernel": "model.layers.{}.mlp.gate_proj.weight",
    "layers/up/kernel": "model.layers.{}.mlp.up_proj.weight",
    "layers/down/kernel": "model.layers.{}.mlp.down_proj.weight",
}
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model around a family's decoder, of which only that decoder is read."""

    model_type: str
    unwrap: Callable[[Fields], Fields]  # from its config to the decoder's
    renamed: Mapping[str, str]  # how a tensor's name begins in it, and in the decoder alone
    layers_in: str  # the module that holds the layers, once transformers has loaded it
    other_parts: tuple[str, ...]  # the modules that text never passes through


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str  # in transformers
    read: Callable[[Fields], Architecture]  # optional fields take transformers' defaults
    describe: Callable[[Architecture], dict[str, Any]]  # for transformers 4 and 5 alike
    tensor_names: Mapping[str, str] = field(default_factory=TENSOR_NAMES.copy)
    wrapper: Wrapper | None = None


def read_common(fields: Fields) -> Architecture:
    """A Llama of the sizes and the RoPE in `fields`."""
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        raise fields.unsupported("hidden_act", "whose activation is silu")
    if fields.flag("mlp_bias"):
        raise fields.unsupported("mlp_bias", "without biases in its MLP")
    if fields.flag("attention_bias"):
        raise fields.unsupported("attention_bias", "without a bias on its attention output")
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_dim = fields.count("head_dim", width // heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads={heads}")
    if head_dim % 2:
        problem = f"gives head_dim={head_dim}. Rotary positions need an even size."
        raise unusable(fields.file, problem)
    return Architecture(
        vocab_size=fields.count("vocab_size"),
        width=width,
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=fields.count("intermediate_size"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied_head=fields.flag("tie_word_embeddings"),
        positions=fields.count("max_position_embeddings", 0, least=0),
        **_read_rope(fields),
    )


def describe_common(shape: Architecture) -> dict[str, Any]:
    """The inverse of `read_common`."""
    return {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": _describe_scaling(shape),
        "tie_word_embeddings": shape.tied_head,
        "max_position_embeddings": shape.positions,
    }


def sliding_layers(fields: Fields, otherwise: Iterable[int]) -> tuple[int, ...]:
    """Those that `layer_types` names. Older configs have none, and a rule of their family's."""
    if (kinds := fields.get("layer_types")) is None:
        return tuple(otherwise)
    layers = fields.count("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise fields.invalid("layer_types", f"a list with an entry for each of {layers} layers")
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        raise fields.unsupported("layer_types", f"whose layers have {FULL} or {SLIDING}")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING)


def with_window(shape: Architecture, fields: Fields, sliding: tuple[int, ...]) -> Architecture:
    """Configs give a window's size even where no layer has one."""
    window = fields.count("sliding_window") if sliding else 0
    return replace(shape, window=window, sliding_layers=sliding)


def with_switched_window(shape: Architecture, fields: Fields, usual: Iterable[int]) -> Architecture:
    """For a family in which `use_sliding_window` gives the `usual` layers a window."""
    switched_on = fields.flag("use_sliding_window")
    has_window = switched_on and fields.get("sliding_window") is not None
    sliding = sliding_layers(fields, usual if has_window else ())
    if sliding and not switched_on:  # transformers' kinds of attention then disagree, or fail
        raise fields.invalid("use_sliding_window", f"true, since layer_types has {SLIDING}")
    return with_window(shape, fields, sliding)


def describe_window(shape: Architecture) -> dict[str, Any]:
    """The inverse of `with_window`."""
    kinds = [SLIDING if layer in shape.sliding_layers else FULL for layer in range(shape.layers)]
    return {"sliding_window": shape.window or None, "layer_types": kinds}


def describe_switched_window(shape: Architecture) -> dict[str, Any]:
    """The inverse of `with_switched_window`."""
    return describe_window(shape) | {"use_sliding_window": bool(shape.sliding_layers)}


def _read_rope(fields: Fields) -> dict[str, Any]:
    # transformers 5 gathers into rope_parameters what earlier versions spread over the config.
    nested = fields.section("rope_scaling") or fields.section("rope_parameters")
    rope = Fields(fields.file, fields.content | nested)
    if rope.number("partial_rotary_factor", 1.0) != 1:
        raise rope.unsupported("partial_rotary_factor", "that rotates the whole of each head")
    plain = {"rope_theta": rope.number("rope_theta", 10_000.0)}
    kind_field = "rope_type" if "rope_type" in nested else "type"
    kind = nested.get(kind_field, "default")
    if kind == "default":
        return plain
    if kind == "linear":
        return plain | {"rope_stretch": rope.number("factor")}
    if kind != "llama3":
        raise rope.unsupported(kind_field, "with plain RoPE, or with linear or Llama 3's scaling")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", f"above low_freq_factor={low}")
    context = rope.count("original_max_position_embeddings", rope.get("max_position_embeddings"))
    return plain | {"rope_scaling": RopeScaling(rope.number("factor"), low, high, context)}


def _describe_scaling(shape: Architecture) -> dict[str, Any] | None:
    if scaling := shape.rope_scaling:
        return {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_context,
        }
    linear = {"rope_type": "linear", "factor": shape.rope_stretch}
    return linear if shape.rope_stretch != 1 else None
