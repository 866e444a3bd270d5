"""StraTA over a longer horizon: an 8x8 FrozenLake, and 15 turns."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import strata_preset

TASK = {
    "train.tags": ("CoordFrozenLake",),
    "eval.tags": ("CoordFrozenLake",),
    "envs.CoordFrozenLake.size": 8,
    "envs.CoordFrozenLake.max_actions": 30,
    "rollout.max_turns": 15,
    "rollout.max_context": 10_000,
}

TUNED = {
    "builtin": {
        "rollout.max_context": 480,
        "strata.max_judgment": 24,
        "strata.min_std": 0.5,
        "train.minibatch": 32,
        "train.steps": 120,
        "optimizer.actor_rate": 1e-3,
        "optimizer.decay_steps": 150,
        "train.eval_every": 30,
        "warm_start.episodes": 12,
        "warm_start.steps": 1200,  # with 400, the facts that it states are wrong
    },
    "smollm2-135m": {"rollout.max_context": 3000, "strata.max_judgment": 48},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return strata_preset(variant, TASK, TUNED)
