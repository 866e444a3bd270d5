"""What each of upstream's config names stands for."""

from typing import Any

from ml_collections import ConfigDict

from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.config.origins import NAME

OF_API = "evaluate_api_llm"
_COMMON = {
    "recipe": "dapo",
    "rollout.actions_left": "budget",
    "train.groups": 8,
    "train.group_size": 16,
    "train.steps": 200,
    "train.eval_every": 10,
    "train.save_every": 100,
    "eval.groups": 512,
    "algorithm.aggregation": "token-mean",
    "early_stop.empty_steps": 5,
    "algorithm.kl_estimator": "k1",
    "output.format": "pkl",
}
_WINDOW = {"rollout.context_mode": "limited_multi_turn", "rollout.window": 5}
# A preset, and what differs from it.
NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "base": ("sokoban", {}),
    "eval": ("sokoban", {"eval.groups": 32, "eval.group_size": 16}),
    OF_API: ("sokoban", {"eval.groups": 256, "eval.temperature": 0}),
    "_1_bandit": ("bandit", {}),
    "_2_sokoban": ("sokoban", {}),
    "_3_frozen_lake": ("frozen_lake", {"envs.CoordFrozenLake.success_rate": 1.0}),
    "_4_countdown": ("countdown", {}),
    "_5_metamathqa": (
        "metamathqa",
        {"rollout.max_actions_per_turn": 2, "envs.MetamathQA.max_actions": 1},
    ),
    "_6_webshop": ("webshop", {}),
    "_7_lean": ("lean", {}),
    "_9_alfworld": (
        "alfworld",
        {"algorithm.estimator": "gae", "algorithm.kl_coef": 0.01, "algorithm.kl_estimator": "k3"}
        | {"train.groups": 16, "train.group_size": 8, "train.minibatch": 32, "train.steps": 150}
        | {"eval.tags": "Alfworld", "eval.groups": 128, "eval.temperature": 0.4}
        | {"rollout.window": 3, "rollout.max_context": 2560},
    ),
    "_8_sudoku": (
        "sudoku",
        {
            "rollout.max_turns": 5,
            "rollout.max_actions_per_turn": 2,
            "envs.SimpleSudoku.max_actions": 20,
            "eval.groups": 32,
            "eval.group_size": 16,
        },
    ),
    "_9_2048": (
        "game_2048",
        _WINDOW | {"rollout.max_turns": 800, "rollout.max_actions_per_turn": 1},
    ),
    "_10_rubikscube": (
        "rubikscube",
        _WINDOW
        | {"rollout.max_turns": 25, "rollout.max_actions_per_turn": 4}
        | {"envs.rubikscube.scramble_depth": 1, "envs.rubikscube.max_actions": 20},
    ),
    "_9_search": ("search", {"train.groups": 16, "train.group_size": 8, "eval.groups": 256}),
    "_10_deepcoder": ("deepcoder", {}),
    "stream": ("sokoban", {"eval.tags": "SimpleSokoban", "eval.groups": 1}),
    "webshop_full": (
        "webshop",
        {
            "train.tags": "WebShopFull",
            "eval.tags": "WebShopFull",
            "envs.WebShopFull.type": "webshop",
            "envs.WebShopFull.max_actions": 15,
            "rollout.max_turns": 15,
        },
    ),
    # As upstream's file has it, this one plays Sokoban until it is given a tag.
    "eval_webshop": (
        "sokoban",
        {"train.steps": 0, "train.eval_every": 0, "train.save_every": 0, "train.eval_first": False}
        | {"eval.temperature": 0, "rollout.max_turns": 10},
    ),
}
# Settings that differ from the preset's, for a pretrained model and for the built-in one.
_OF_PRETRAINED: dict[str, dict[str, Any]] = {
    "_8_sudoku": {"rollout.max_context": 3600},
    "_9_alfworld": {"model.path": "Qwen/Qwen2.5-1.5B-Instruct"},
    "_9_2048": {"rollout.max_context": 8192, "rollout.max_reply": 256, "train.minibatch": 32},
    "_10_rubikscube": {"rollout.max_reply": 500},
}
_OF_BUILTIN: dict[str, dict[str, Any]] = {
    "_9_2048": {"rollout.max_context": 384, "rollout.max_reply": 9},
    "_10_rubikscube": {"rollout.max_context": 384, "rollout.max_reply": 12},
}


def named_config(name: str, builtin: bool) -> ConfigDict:
    """The built-in model keeps its own rates and lengths: at a 3B model's it learns nothing."""
    preset, changes = NAMES[name]
    config, _ = load_python_config(f"{preset}:{'builtin' if builtin else 'qwen2.5-3b'}")
    changes = changes | (_OF_BUILTIN if builtin else _OF_PRETRAINED).get(name, {})
    return apply(config, _COMMON | changes, f"{NAME} {name}")
