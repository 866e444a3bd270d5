"""GRPO on household tasks. Each tag's `data` takes the folder that alfworld-download fills."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import host_preset

# The window and the number of episodes are those of `strata_alfworld`, so the two compare.
TASK = {
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
    "train.tags": ("Alfworld",),
    "train.minibatch": 256,
    "eval.tags": ("Alfworld", "AlfworldOOD"),
    "rollout.max_turns": 50,
    "rollout.max_actions_per_turn": 1,
    "rollout.context_mode": "single_turn",
    "rollout.window": 4,
    "rollout.max_reply": 512,
    "rollout.max_context": 4096,
}

TUNED = {
    "builtin": {"rollout.max_turns": 10},
    "smollm2-135m": {
        "filter.include_zero": False,
        "rollout.max_turns": 8,
        "rollout.max_context": 1536,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return host_preset(variant, TASK, TUNED)
