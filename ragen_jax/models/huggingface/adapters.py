"""LoRA adapters in PEFT's files."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ragen_jax.models.decoder import Params
from ragen_jax.models.huggingface.families import WRAPPERS, unwrapped_name
from ragen_jax.models.huggingface.families.base import TENSOR_NAMES
from ragen_jax.models.huggingface.fields import Fields
from ragen_jax.models.huggingface.files import read_json, unusable
from ragen_jax.models.huggingface.weights import save_tensors
from ragen_jax.names import LORA_MODULES, LORA_TARGETS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "base"  # the folder, within an export, of a base that exists nowhere else

_PEFT_PREFIX = "base_model.model."
_PARTS = {"lora_a": "lora_A", "lora_b": "lora_B"}
# Each of these changes what the adapter computes.
_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
)
# Other initialisations, such as PiSSA and OLoRA, also take their adapter out of the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter(NamedTuple):
    base: str  # a folder or a hub id
    rank: int
    scale: float
    revision: str = ""  # of a hub id


def read_adapter(folder: Path) -> Adapter:
    """A PEFT folder's config, if it is of a plain LoRA."""
    fields = Fields(folder / CONFIG, read_json(folder / CONFIG))
    if fields.required("peft_type") != "LORA":
        raise fields.unsupported("peft_type", "with a LoRA adapter")
    own_methods = [x for x in fields.content if x.endswith("_config") and x != "eva_config"]
    altering = ["init_lora_weights"] * (fields.get("init_lora_weights", True) not in _PLAIN_STARTS)
    for name in filter(fields.get, (*altering, *_VARIANTS, *own_methods)):
        raise fields.unsupported(name, "with plain LoRA, or merge this adapter in PEFT first")
    own_base = folder / BASE
    base = own_base if own_base.is_dir() else fields.required("base_model_name_or_path")
    rank = fields.count("r")
    divisor = math.sqrt(rank) if fields.flag("use_rslora") else rank
    revision = "" if Path(base).expanduser().is_dir() else str(fields.get("revision", ""))
    return Adapter(str(base), rank, fields.number("lora_alpha") / divisor, revision)


def load_adapter(folder: Path, base: Params, rank: int) -> Params:
    """Only the shapes of `base` are used. A layer that the file leaves out gets zeros."""
    file = folder / WEIGHTS
    try:
        stored = load_file(file)
    except (SafetensorError, OSError) as error:
        raise unusable(file, f"is missing, truncated or unreadable ({error}).") from error
    named = ((unwrapped_name(name.removeprefix(_PEFT_PREFIX)), x) for name, x in stored.items())
    tensors, adapters = {name: x for name, x in named if name}, {}
    for target in LORA_TARGETS:
        layers, inputs, outputs = base["layers"][target]["kernel"].shape
        shapes = {"lora_a": (layers, inputs, rank), "lora_b": (layers, rank, outputs)}
        adapter = {part: np.zeros(shape, np.float32) for part, shape in shapes.items()}
        for layer in range(layers):
            names = {part: _tensor_name(target, part, layer) for part in _PARTS}
            if all(name in tensors for name in names.values()):
                adapters[target] = adapter
                for part, name in names.items():
                    if (tensor := tensors.pop(name).T).shape != shapes[part][1:]:
                        raise unusable(file, f"has {name} in a shape that does not fit its base.")
                    adapter[part][layer] = tensor
    if tensors or not adapters:
        problem = f"holds {min(tensors, default='nothing')}, which is not a LoRA of a linear layer."
        raise unusable(file, f"{problem} Merge the adapter in PEFT first.")
    return {"layers": adapters}


def save_adapter(folder: Path, params: Params, adapter: Adapter, base_type: str) -> None:
    """Takes the adapters from among `params`. `base_type` is the `model_type` of their base."""
    wrapper = WRAPPERS.get(base_type)
    layers_in = wrapper.layers_in if wrapper else "model"
    targets = [name for name in LORA_TARGETS if "lora_a" in params["layers"][name]]
    tensors = {
        _PEFT_PREFIX + _tensor_name(target, part, layer, layers_in): tensor.T
        for target in targets
        for part in _PARTS
        for layer, tensor in enumerate(np.asarray(params["layers"][target][part]))
    }
    save_tensors(folder / WEIGHTS, tensors)
    modules = [LORA_MODULES[target] for target in targets]
    # A vision tower has modules of the same names, so there a pattern picks out the decoder's.
    pattern = rf"{re.escape(layers_in)}\..*\.({'|'.join(modules)})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision or None,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": pattern if wrapper else modules,
        "inference_mode": True,
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _tensor_name(target: str, part: str, layer: int, layers_in: str = "model") -> str:
    module = TENSOR_NAMES[f"layers/{target}/kernel"].format(layer).removesuffix(".weight")
    return f"{layers_in}{module.removeprefix('model')}.{_PARTS[part]}.weight"
