"""GRPO on generated cooking games. `envs.TextWorld.family` and `.options` choose other games."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import host_preset

# No window: the recipe is read once, and is needed until the end.
TASK = {
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
    "train.tags": ("TextWorld",),
    "eval.tags": ("TextWorld",),
    "rollout.max_turns": 40,
    "rollout.max_actions_per_turn": 1,
    "rollout.max_context": 16_384,
}

# Few and short games, since each takes seconds to compile.
_SMALL = {
    "envs.TextWorld.family": "treasure_hunter",
    "envs.TextWorld.options": "--level 3",
    "envs.TextWorld.games": 8,
    "envs.TextWorld.val_games": 4,
    "rollout.max_turns": 5,
}
TUNED = {"builtin": _SMALL, "smollm2-135m": _SMALL | {"filter.include_zero": False}}


def get_config(variant: str = "builtin") -> ConfigDict:
    return host_preset(variant, TASK, TUNED)
