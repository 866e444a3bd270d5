"""The numbers and switches that tell one decoder from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Architecture:
    """A run stores these fields, so a new one needs a default that changes nothing."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tied_head: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    positions: int = field(default=0, compare=False)  # the context it was made for; 0 if unknown
    family: str = "llama"  # of `huggingface.families.FAMILIES`: how its files are read and written

    activation: str = "silu"  # of `layer.ACTIVATIONS`
    sandwich_norms: bool = False  # attention and the MLP are each followed by a norm too
    norm_offset: float = 0.0  # a norm multiplies by this plus its weight
    scaled_embedding: bool = False  # by the root of the width
    query_scalar: float | None = None  # scores are divided by its root, or else by head_dim's
    rope_stretch: float = 1.0  # linear scaling: positions are divided by it

    window: int = 0  # the positions that a token of a sliding layer sees, its own included
    sliding_layers: tuple[int, ...] = ()
    sliding_rope_theta: float | None = None  # if set, sliding layers take plain RoPE on this base
    unrotated_layers: tuple[int, ...] = ()  # NoPE: they have no position embedding

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Architecture":
        """The inverse of `dataclasses.asdict`, after a round through JSON."""
        fields: dict[str, Any] = {k: tuple(x) if type(x) is list else x for k, x in stored.items()}
        fields["rope_scaling"] = stored["rope_scaling"] and RopeScaling(**stored["rope_scaling"])
        if "family" not in fields:  # stored when these two switches told all families apart
            qwen = "qwen3" if stored["qk_norm"] else "qwen2" if stored["qkv_bias"] else None
            fields["family"] = qwen or "llama"
        return cls(**fields)
