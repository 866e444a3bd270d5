"""What defaults and presets used to be, so that the command that began a run still resumes it."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import flatten
from ragen_jax.config.origins import FLAG, NAME, PRESET, origins_of

# A resume may change these, but no file does: a flag that is forgotten must not undo them.
SCHEDULE = tuple(
    f"optimizer.{name}"
    for name in (
        "actor_rate",
        "critic_rate",
        "schedule",
        "warmup_steps",
        "decay_steps",
        "final_share",
    )
)
_ON_REQUEST = (*SCHEDULE, "train.keep")
# Each default as it was and as it is.
_CHANGED = {
    "rollout.actions_left": ("budget", "playable"),
    "strata.min_std": (0.0, 0.25),
    "algorithm.aggregation": ("auto", "token-mean"),  # these two under upstream's names and keys
    "diagnostics.gradients_every": (1, 50),
}
# A resume may change these, so they are kept only against what upstream's names now mean.
_CHANGED_IN_NAMES = {"early_stop.empty_steps": (0, 5), "train.save_every": (50, 100)}
_CHANGED_IN_STARPO = {
    "algorithm.kl_estimator": ("k3", "k1"),
    "algorithm.kl_in": ("loss", "reward"),
}
# The values that a retuned setting had, by the start of a preset's name and perhaps a variant.
_RETUNED: dict[str, dict[str, tuple]] = {
    "sokoban": {
        "train.groups": (16,),
        "train.group_size": (8,),
        "train.steps": (480,),
        "train.eval_every": (100,),
        "algorithm.entropy_coef": (0.0,),
    },
    "frozen_lake:smollm2-135m": {
        "envs.CoordFrozenLake.observation_format": ("grid_coord",),
        "model.remat": ("none",),
        "warm_start.actions": ("auto",),
        "warm_start.steps": (400,),
        "warm_start.learning_rate": (1e-5,),
        "rollout.enable_think": (False,),
        "rollout.max_turns": (5,),
        "rollout.max_reply": (12,),
        "rollout.max_context": (1024,),
        "train.micro_batch": (2,),
        "train.micro_batch_tokens": (0,),
        "train.steps": (20,),
        "train.eval_every": (10,),
        "train.save_every": (50,),
        "eval.groups": (64,),
        "eval.batch": (32,),
        "algorithm.entropy_coef": (0.001,),
        "diagnostics.collapse_every": (5,),
    },
    "strata_": {
        "strata.encoder": ("",),
        "strata.max_reasoning": (0,),
        "rollout.context_mode": ("full",),
        "rollout.window": (-1,),
        "algorithm.aggregation": ("auto",),
    },
    "strata_large_lake": {
        "strata.min_std": (0.0,),
        "train.steps": (60,),
        "warm_start.steps": (1200,),
        "train.eval_every": (10,),
        "eval.groups": (256,),
    },
}


def own_settings(config: ConfigDict, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The `stored` settings that `config` differs from though nobody asked it to."""
    now, origins = flatten(config), origins_of(config)
    changed = _CHANGED | (
        _CHANGED_IN_STARPO if now["recipe"] == stored["recipe"] == "starpo" else {}
    )
    changed |= {k: x for k, x in _CHANGED_IN_NAMES.items() if origins.get(k, "").startswith(NAME)}
    names = [name for name, pair in changed.items() if (stored[name], now[name]) == pair]
    defaults = flatten(default_config())

    def is_ours(name: str) -> bool:
        """And not what a user's file or program asks for."""
        return origins.get(name, "").startswith(PRESET) or now[name] == defaults[name]

    def is_from(source: str) -> bool:
        return any(origin.startswith(source) for origin in origins.values())

    for name in _ON_REQUEST:
        origin = origins.get(name, "")
        unasked = not origin.startswith(FLAG) if origin else now[name] == defaults[name]
        names += [name] * (unasked and now[name] != stored[name])
    for name, former in _RETUNED.items():
        preset, _, variant = name.partition(":")
        if is_from(f"{PRESET} {preset}") and is_from(f"variant {variant}"):
            names += [k for k, old in former.items() if now[k] != stored[k] in old and is_ours(k)]
    return {name: stored[name] for name in names if origins.get(name) != FLAG}
