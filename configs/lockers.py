"""A tool task: look up the code of the right locker, and report what the tool says."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

_CODE = "ragen_jax.envs.host.questions.lockers"

TASK = {
    "envs.Lockers.type": "questions",
    "envs.Lockers.environment_factory": f"{_CODE}:Lockers",
    "envs.Lockers.reward": f"{_CODE}:right_locker",
    "envs.Lockers.success": "right_locker",
    "envs.Lockers.demonstrate": f"{_CODE}:ask_anything",
    "train.tags": ("Lockers",),
    "eval.tags": ("Lockers",),
    "rollout.max_turns": 2,
}

TUNED = {
    "builtin": {
        "rollout.max_reply": 32,
        "rollout.max_context": 240,
        "warm_start.steps": 1500,
        "warm_start.episodes": 16,
        "algorithm.estimator": "grpo",
        "filter.value": 1.0,
        "optimizer.actor_rate": 2e-4,
        "optimizer.warmup_steps": 10,
        "optimizer.decay_steps": 60,
        "train.steps": 40,
        "train.eval_every": 20,
        "eval.groups": 512,
    },
    "smollm2-135m": {
        "model.chat_template": "tools",
        "model.remat": "elementwise",
        "rollout.max_reply": 44,
        "rollout.max_context": 320,
        "warm_start.actions": "naive",
        "warm_start.steps": 30,
        "warm_start.learning_rate": 1e-4,
        "train.groups": 4,
        "train.group_size": 8,
        "train.micro_batch": 8,
        "train.steps": 20,
        "train.eval_every": 0,
        "eval.groups": 128,
        "eval.batch": 64,
        "optimizer.actor_rate": 1e-5,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
