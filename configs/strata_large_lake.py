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
        "train.steps": 300,
        "optimizer.actor_rate": 3.5e-4,  # at 1e-3, noise wears the stated facts away
        "optimizer.decay_steps": 400,
        "train.eval_every": 50,
        "warm_start.episodes": 12,
        "warm_start.steps": 3000,  # with 1,200, half of the facts that it states are wrong
    },
    "smollm2-135m": {"rollout.max_context": 3000, "strata.max_judgment": 48},
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return strata_preset(variant, TASK, TUNED)
