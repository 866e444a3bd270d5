"""StraTA on WebShop, the setting of its paper's main result."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import STRATA_ON_HOST, strata_preset

TASK = {
    "train.tags": ("WebShop",),
    "eval.tags": ("WebShop",),
    "rollout.max_turns": 9,
    "rollout.max_actions_per_turn": 1,
    "rollout.max_context": 15_000,
}

TUNED = {
    "builtin": STRATA_ON_HOST,
    "smollm2-135m": {
        "model.remat": "full",
        "rollout.max_turns": 5,
        "rollout.max_context": 2048,
        "train.micro_batch": 1,
        "eval.groups": 8,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return strata_preset(variant, TASK, TUNED)
