"""4x4 FrozenLake on which one move in five slips."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {"train.tags": ("CoordFrozenLake",), "eval.tags": ("CoordFrozenLake",)}

TUNED = {
    "builtin": {"rollout.max_context": 140, "train.steps": 200},
    # The warm start teaches it to say where the goal is, and RL to go there. Coordinates alone
    # and three turns keep an episode to about 200 tokens.
    "smollm2-135m": {
        "envs.CoordFrozenLake.observation_format": "coord",
        "model.remat": "elementwise",
        "warm_start.actions": "naive",
        "warm_start.steps": 500,
        "warm_start.learning_rate": 2.5e-4,
        "rollout.enable_think": True,
        "rollout.max_turns": 3,
        "rollout.max_reply": 30,
        "rollout.max_context": 400,
        "train.group_size": 8,
        "train.micro_batch": 0,
        "train.micro_batch_tokens": 700,
        "train.steps": 60,
        "train.eval_every": 0,
        "train.save_every": 20,
        "eval.groups": 512,
        "eval.batch": 64,
        "algorithm.entropy_coef": 0.0,
        "optimizer.actor_rate": 3e-5,
        "diagnostics.collapse_every": 0,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
