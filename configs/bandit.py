"""One pull of a safe or a risky arm, validated on seen and on unseen names."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import VARIANTS, preset

REASONING = ("qwen", "gemma", "smollm3")  # the variants whose models write a long think block
TASK = {
    "train.tags": ("Bandit",),
    "eval.tags": ("Bandit", "BanditTest"),
    "rollout.max_turns": 1,
    "rollout.max_actions_per_turn": 1,
}

TUNED = {
    "builtin": {
        "rollout.max_context": 80,
        "warm_start.steps": 300,
        "train.steps": 100,
        "filter.value": 1.0,  # a variance filter would drop the names that it always gets wrong
        "optimizer.actor_rate": 3e-4,
        "optimizer.decay_steps": 100,
    },
    # Left alone, this model soon pulls the second arm whatever its name, and stops exploring. A
    # warm start on either arm evens the odds, and the KL and the low rate keep them from sticking.
    "smollm2-135m": {
        "rollout.max_context": 110,
        "rollout.max_reply": 8,
        "warm_start.actions": "naive",
        "warm_start.steps": 24,
        "warm_start.episodes": 16,
        "warm_start.learning_rate": 3e-5,
        "train.minibatch": 64,
        "train.micro_batch": 64,
        "train.steps": 60,
        "train.eval_every": 0,
        "train.save_every": 0,
        "eval.groups": 256,
        "algorithm.entropy_coef": 0.0,
        "algorithm.kl_coef": 0.02,
        "optimizer.actor_rate": 3.5e-6,
    },
    **{name: {"rollout.max_reply": 500} for name in VARIANTS if name.startswith(REASONING)},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
