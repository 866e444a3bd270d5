"""2048 on its 4x4 board, for up to 256 slides. A turn sees only the latest board."""

from ml_collections import ConfigDict

from ragen_jax.config.variants import preset

TASK = {
    "train.tags": ("game_2048",),
    "eval.tags": ("game_2048",),
    "rollout.max_turns": 256,
    "rollout.max_actions_per_turn": 1,
    "rollout.context_mode": "single_turn",
    "rollout.window": 1,
    "train.minibatch": 1024,  # turns
}

# On a CPU a game has to be short, so a reply holds many slides.
FEW_TURNS = {"rollout.max_turns": 16, "rollout.max_actions_per_turn": 16}

TUNED = {
    "builtin": {
        **FEW_TURNS,
        "rollout.max_reply": 24,
        "rollout.max_context": 128,
        "warm_start.steps": 400,
        "warm_start.episodes": 4,
        "train.groups": 16,
        "train.group_size": 2,
        "train.minibatch": 96,
        "train.steps": 150,
        "train.eval_every": 50,
        "eval.groups": 256,
        # A game's length is mostly luck, so a slide answers for the merges that soon follow it.
        "algorithm.estimator": "bi_level_gae",
        "algorithm.turn_gamma": 0.3,
        # Returns are large here, and a new critic's pull on the shared trunk can break the format.
        "algorithm.value_coef": 0.005,
        "filter.value": 1.0,
        "optimizer.warmup_steps": 10,
        "optimizer.decay_steps": 150,
        "diagnostics.collapse_every": 0,
    },
    "smollm2-135m": {
        **FEW_TURNS,
        "rollout.max_reply": 48,
        "rollout.max_context": 512,
        "train.group_size": 4,
        "train.minibatch": 32,
        "train.steps": 20,
    },
}


def get_config(variant: str = "builtin") -> ConfigDict:
    return preset(variant, TASK, TUNED)
