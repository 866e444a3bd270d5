"""6x6 Sokoban with one box, seen as a grid and as coordinates."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {"train.tags": ("CoordSokoban",), "eval.tags": ("CoordSokoban",)}

TUNED = {
    "builtin": {
        "rollout.max_context": 144,
        # At -0.1 an invalid reply is cheaper than two actions, and the model learns that.
        "rollout.format_penalty": -0.5,
        # The filter keeps half of the pairs, and first those with a win and a loss.
        "train.groups": 128,
        "train.group_size": 2,
        "train.steps": 360,
        "train.eval_every": 60,
        "optimizer.decay_steps": 400,
        "algorithm.entropy_coef": 0.005,  # at 0.012, up to a quarter of its replies turn invalid
    },
    "smollm2-135m": {"rollout.max_context": 1024, "train.group_size": 8, "train.steps": 20},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
