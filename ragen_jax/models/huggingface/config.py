"""Between `config.json` and an `Architecture`, refusing what the decoder would get wrong.

transformers' AutoConfig would give the defaults, but it imports PyTorch wherever that is installed.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface.families import FAMILIES, WRAPPERS
from ragen_jax.models.huggingface.fields import Fields
from ragen_jax.models.huggingface.files import read_json, unusable


def read_architecture(folder: Path) -> Architecture:
    """Of a multimodal model, that of its decoder."""
    file = Path(folder) / "config.json"
    return _read(Fields(file, read_json(file)))


def describe_architecture(shape: Architecture) -> dict[str, Any]:
    """The inverse of `read_architecture`, in the fields that transformers 4 and 5 both read."""
    family = FAMILIES[shape.family]
    names = {"model_type": family.model_type, "architectures": [family.model_class]}
    content = names | family.describe(shape)
    if _read(Fields(Path("config.json"), content)) != shape:
        raise ValueError(f"The config of a {shape.family} cannot describe {shape}.")
    return content


def _read(fields: Fields) -> Architecture:
    model_type = fields.required("model_type")
    if fields.get("quantization_config") is not None:
        problem = "has a quantization_config. Choose the unquantised release of the model."
        raise unusable(fields.file, problem)
    for name, family in FAMILIES.items():
        if model_type == name:
            return replace(family.read(fields), family=name)
        if family.wrapper and model_type == family.wrapper.model_type:
            return replace(family.read(family.wrapper.unwrap(fields)), family=name)
    supported = ", ".join(sorted([*FAMILIES, *WRAPPERS]))
    raise fields.unsupported("model_type", f"of one of these types: {supported}")
