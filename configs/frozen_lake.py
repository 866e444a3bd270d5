"""4x4 FrozenLake on which one move in five slips."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {"train.tags": ("CoordFrozenLake",), "eval.tags": ("CoordFrozenLake",)}

TUNED = {
    "builtin": {"rollout.max_context": 140, "train.steps": 200},
    "smollm2-135m": {"rollout.max_context": 1024, "train.group_size": 8, "train.steps": 20},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
