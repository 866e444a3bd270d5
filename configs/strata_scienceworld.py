"""StraTA on ScienceWorld's 30 tasks, with the episodes of the preset `scienceworld`."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import STRATA_ON_HOST, strata_preset

TASK = {
    "train.tags": ("ScienceWorld",),
    "train.minibatch": 256,
    "eval.tags": ("ScienceWorld",),
    "envs.ScienceWorld.simplifications": "easy",
    "envs.ScienceWorld.val_variations": 5,
    "envs.ScienceWorldTest.simplifications": "easy",
    "rollout.max_turns": 100,
    "rollout.max_actions_per_turn": 1,
    "rollout.max_context": 4096,
}

TUNED = {
    "builtin": {**STRATA_ON_HOST, "rollout.max_turns": 4},
    "smollm2-135m": {
        "model.remat": "full",
        "rollout.max_turns": 4,
        "rollout.window": 2,
        "rollout.max_context": 2048,
        "train.minibatch": 16,
        "train.micro_batch": 1,
        "eval.groups": 8,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return strata_preset(variant, TASK, TUNED)
