"""The model families, a file each: its config, its weights' names, what differs in a layer."""

from ragen_jax.models.huggingface.families import gemma3, llama, qwen2, qwen3, smollm3

FAMILIES = {x.FAMILY.model_type: x.FAMILY for x in (gemma3, llama, qwen2, qwen3, smollm3)}
WRAPPERS = {x.wrapper.model_type: x.wrapper for x in FAMILIES.values() if x.wrapper}


def unwrapped_name(name: str) -> str | None:
    """A tensor's name in the decoder alone, or None if it is of a part that text does not use."""
    for wrapper in WRAPPERS.values():
        if any(part in wrapper.other_parts for part in name.split(".")):
            return None
        for start, plain in wrapper.renamed.items():
            if name.startswith(start):
                return plain + name.removeprefix(start)
    return name
