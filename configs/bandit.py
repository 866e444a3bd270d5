"""One pull of a safe or a risky arm, validated on seen and on unseen names."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {
    "train.tags": ("Bandit",),
    "eval.tags": ("Bandit", "BanditTest"),
    "rollout.max_turns": 1,
    "rollout.max_actions_per_turn": 1,
}

TUNED = {
    "builtin": {
        "rollout.max_context": 64,
        "warm_start.steps": 300,
        "train.steps": 100,
        "optimizer.actor_rate": 2e-4,
        "optimizer.decay_steps": 100,
        "filter.value": 1.0,
    },
    "smollm2-135m": {
        "rollout.max_context": 160,
        "train.minibatch": 64,
        "train.micro_batch": 16,
        "train.steps": 40,
    },
    "qwen2.5-0.5b": {"rollout.max_reply": 500},
    "qwen2.5-3b": {"rollout.max_reply": 500},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
