"""LoRA (arXiv 2106.09685): a product x W becomes x W + (alpha / rank) x A B, and W is frozen."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Key

from ragen_jax.models.decoder import Params
from ragen_jax.models.layer import Ranks
from ragen_jax.names import LORA_TARGETS

BASE_DTYPE = jnp.bfloat16


def initial_adapters(
    base: Params, rank: int, targets: Sequence[str], key: Key[Array, ""]
) -> Params:
    """A is uniform within 1 / sqrt(inputs) and B is zero, so the model starts as its base."""

    def adapter(name: str) -> Params:
        layers, inputs, outputs = base["layers"][name]["kernel"].shape
        own_key, limit = jax.random.fold_in(key, LORA_TARGETS.index(name)), inputs**-0.5
        return {
            "lora_a": jax.random.uniform(own_key, (layers, inputs, rank), float, -limit, limit),
            "lora_b": jnp.zeros((layers, rank, outputs)),
        }

    return {"layers": {name: adapter(name) for name in targets}}


def ranks_of(layers: Params) -> Ranks:
    """What a `Layer` that takes these weights must be told of their adapters."""
    return tuple((name, x["lora_a"].shape[-1]) for name, x in layers.items() if "lora_a" in x)


def attach(base: Params | None, trained: Params) -> Params:
    """The weights that the decoder runs. Without a base, `trained` is all of them."""
    return trained if base is None else unflatten_dict(flatten_dict(base) | flatten_dict(trained))


def detach(params: Params) -> tuple[Params, Params]:
    """The inverse of `attach`: the base, and any adapters."""
    flat = flatten_dict(params)
    adapters = {path: flat.pop(path) for path in list(flat) if path[-1].startswith("lora_")}
    return unflatten_dict(flat), unflatten_dict(adapters)


def merge(params: Params, scale: float, dtype: DTypeLike) -> Params:
    """Folds any adapters into their kernels, in float32, and gives all weights in `dtype`."""
    flat = flatten_dict(params)
    for *layer, name in list(flat):
        if name == "lora_a":
            a, b = (flat.pop((*layer, part)) for part in ("lora_a", "lora_b"))
            flat[*layer, "kernel"] += scale * jnp.matmul(a, b, precision="highest")
    return unflatten_dict({path: weight.astype(dtype) for path, weight in flat.items()})
