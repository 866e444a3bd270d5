"""StraTA on ALFWorld. Each tag's `data` takes the folder that alfworld-download fills."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import strata_preset

TASK = {
    "train.tags": ("Alfworld",),
    "train.minibatch": 256,
    "eval.tags": ("Alfworld", "AlfworldOOD"),
    "rollout.max_turns": 50,
    "rollout.max_actions_per_turn": 1,
    "rollout.max_reply": 512,
    "rollout.max_context": 4096,
}

TUNED = {
    "builtin": {
        "warm_start.steps": 40,
        "warm_start.episodes": 4,
        "rollout.max_turns": 6,
        "rollout.max_reply": 32,
        "rollout.max_context": 1536,
        "strata.max_strategy": 48,
        "train.groups": 2,
        "train.group_size": 8,
        "train.minibatch": 16,
        "train.micro_batch": 4,
        "train.steps": 5,
        "eval.groups": 16,
    },
    "smollm2-135m": {
        "model.remat": "full",
        "rollout.max_turns": 8,
        "rollout.max_reply": 32,
        "rollout.max_context": 1536,
        "train.minibatch": 16,
        "train.micro_batch": 1,
        "eval.groups": 8,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return strata_preset(variant, TASK, TUNED)
