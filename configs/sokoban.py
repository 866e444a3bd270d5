"""6x6 Sokoban with one box, seen as a grid and as coordinates."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {"train.tags": ("CoordSokoban",), "eval.tags": ("CoordSokoban",)}

TUNED = {
    "builtin": {"rollout.max_context": 144, "train.steps": 700, "optimizer.decay_steps": 800},
    "smollm2-135m": {"rollout.max_context": 1024, "train.group_size": 8, "train.steps": 20},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
