"""GRPO on ScienceWorld's 30 tasks. It needs the extra `scienceworld`, and Java."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import host_preset

TASK = {
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
    "train.tags": ("ScienceWorld",),
    "train.minibatch": 256,
    "eval.tags": ("ScienceWorld",),
    "envs.ScienceWorld.simplifications": "easy",
    "envs.ScienceWorld.val_variations": 5,
    "envs.ScienceWorldTest.simplifications": "easy",
    "rollout.max_turns": 100,
    "rollout.max_actions_per_turn": 1,
    "rollout.context_mode": "single_turn",
    "rollout.window": 4,
    "rollout.max_context": 4096,
}

TUNED = {
    "builtin": {"rollout.max_turns": 4, "rollout.window": 2},
    "smollm2-135m": {"rollout.max_turns": 4, "rollout.window": 2},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return host_preset(variant, TASK, TUNED)
