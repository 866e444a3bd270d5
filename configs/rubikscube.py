"""The 2x2 cube, two random moves from solved."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {
    "train.tags": ("rubikscube",),
    "eval.tags": ("rubikscube",),
    "envs.rubikscube.scramble_depth": 2,
    "envs.rubikscube.max_actions": 6,
    "rollout.max_turns": 6,
    "rollout.max_actions_per_turn": 1,
}

TUNED = {
    "builtin": {
        "rollout.max_context": 256,
        "warm_start.steps": 600,
        "warm_start.episodes": 16,
        "train.steps": 80,
        "train.eval_every": 40,
        "optimizer.decay_steps": 100,
        "optimizer.actor_rate": 5e-4,
        "diagnostics.collapse_every": 0,
    },
    "smollm2-135m": {"rollout.max_context": 1536, "train.steps": 20},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
