"""StraTA on ALFWorld. Each tag's `data` takes the folder that alfworld-download fills."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import STRATA_ON_HOST, strata_preset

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
    "builtin": {**STRATA_ON_HOST, "rollout.max_turns": 6},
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
