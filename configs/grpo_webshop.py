"""GRPO on WebShop, with the window and the number of episodes of the preset `strata_webshop`."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import host_preset

TASK = {
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
    "train.tags": ("WebShop",),
    "eval.tags": ("WebShop",),
    "rollout.max_turns": 9,
    "rollout.max_actions_per_turn": 1,
    "rollout.context_mode": "single_turn",
    "rollout.window": 4,
    "rollout.max_context": 15_000,
}

TUNED = {"smollm2-135m": {"filter.include_zero": False, "rollout.max_turns": 5}}


def get_config(variant: str = "builtin") -> ConfigDict:
    return host_preset(variant, TASK, TUNED)
