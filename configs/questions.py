"""Your own rows, reward functions and tools, under the tag Mine. docs/questions.md has the rest."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import host_preset

TASK = {
    "envs.Mine.type": "questions",
    "train.tags": ("Mine",),
    "eval.tags": ("Mine",),
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
}

TUNED = {"smollm2-135m": {"model.chat_template": "tools", "rollout.max_reply": 64}}


def get_config(variant: str = "builtin") -> ConfigDict:
    return host_preset(variant, TASK, TUNED)
