"""RAGEN-2's condition for template collapse: most prompts give no signal, and a regulariser acts.

One turn of two moves on a 6x6 lake cannot reach three goals in four, so most groups tie at 0.
"""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {
    "recipe": "dapo",  # no filter
    "train.tags": ("CoordFrozenLake",),
    "eval.tags": ("CoordFrozenLake",),
    "envs.CoordFrozenLake.size": 6,
    "envs.CoordFrozenLake.observation_format": "coord",
    "rollout.max_turns": 1,
    "train.groups": 32,
    "train.group_size": 8,
    "train.minibatch": 256,  # one update a step, however many groups a filter keeps
    "algorithm.estimator": "grpo",
    "algorithm.entropy_coef": 0.03,
}

TUNED = {
    "builtin": {
        "builtin.vocab_size": 480,  # too few for whole phrases, so reasoning takes 12 tokens
        "rollout.max_reply": 28,
        "rollout.max_context": 100,
        "warm_start.steps": 600,
        "train.steps": 400,
        "eval.groups": 2048,
        "optimizer.actor_rate": 3e-4,
        "optimizer.schedule": "constant",
        "diagnostics.collapse_trajectory": False,  # there is only one turn
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
