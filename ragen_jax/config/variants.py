"""A variant picks the model, and the settings that suit it whatever the environment."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.config.defaults import BUILTIN, default_config
from ragen_jax.config.loading import apply, flatten
from ragen_jax.config.origins import PRESET
from ragen_jax.config.recipes import CUSTOM, RECIPES
from ragen_jax.errors import unknown

VARIANTS: dict[str, dict[str, Any]] = {
    BUILTIN: {
        "model.path": BUILTIN,
        "model.dtype": "float32",
        "model.remat": "none",
        "warm_start.episodes": 32,
        "warm_start.learning_rate": 5e-3,
        "rollout.max_reply": 9,
        "train.groups": 16,
        "train.group_size": 8,
        "train.minibatch": 32,
        "train.eval_every": 100,
        "train.save_every": 100,
        "algorithm.critic": "head",
        "algorithm.lam": 0.95,
        "algorithm.value_coef": 0.05,
        "algorithm.entropy_coef": 0.0,
        "filter.value": 0.5,
        "optimizer.actor_rate": 1e-3,
        "optimizer.critic_rate": 4e-3,
        "optimizer.epsilon": 1e-4,
        "optimizer.schedule": "cosine",
        "diagnostics.collapse_samples": 24,
        "mesh.data": -1,
        "mesh.fsdp": 1,
    },
    # Sized for a CPU: no critic, no reasoning, short replies and small batches.
    "smollm2-135m": {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model.remat": "none",
        "rollout.enable_think": False,
        "rollout.max_reply": 12,
        "train.groups": 4,
        "train.micro_batch": 2,
        "eval.groups": 64,
        "eval.batch": 32,
        "algorithm.estimator": "dr_grpo",
        "filter.value": 1.0,
        "filter.include_zero": False,
        "optimizer.actor_rate": 2e-5,
    },
    "qwen2.5-0.5b": {"model.path": "Qwen/Qwen2.5-0.5B-Instruct"},
    # Sized for one card of 16 GB or more.
    "qwen2.5-0.5b-lora": {
        "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
        "lora.rank": 64,
        "algorithm.estimator": "grpo",
        "optimizer.actor_rate": 1e-5,
        "optimizer.critic_rate": 1e-4,
    },
    "qwen2.5-1.5b": {"model.path": "Qwen/Qwen2.5-1.5B-Instruct"},
    "qwen2.5-3b": {"model.path": "Qwen/Qwen2.5-3B-Instruct"},
    "qwen2.5-7b": {"model.path": "Qwen/Qwen2.5-7B-Instruct"},
    "gemma-3-1b": {"model.path": "google/gemma-3-1b-it"},
    "smollm3-3b": {"model.path": "HuggingFaceTB/SmolLM3-3B"},
}


# Four strategies of eight episodes for each of four tasks.
_STRATA = {
    "strata.enabled": True,
    "recipe": "dapo",
    "algorithm.estimator": "grpo",
    "train.groups": 4,
    "train.group_size": 32,
}
# As its paper has it. The built-in model knows no language to reason in, or for an encoder to read.
_STRATA_PRETRAINED = {
    "strata.encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "strata.max_reasoning": 256,
    "rollout.context_mode": "single_turn",
    "rollout.window": 4,
    "algorithm.aggregation": "seq-mean-token-sum",
}
# A reply or a strategy is penalised beyond half its cap, so the caps are twice the usual length.
_STRATA_VARIANTS: dict[str, dict[str, Any]] = {
    BUILTIN: {
        "rollout.max_reply": 18,
        "strata.max_strategy": 18,
        "strata.max_judgment": 12,
        "strata.oversample": 4,
        "train.groups": 8,
        "train.group_size": 16,
        "train.minibatch": 64,
        "filter.value": 1.0,
        "optimizer.actor_rate": 5e-4,
    },
    "smollm2-135m": {
        "train.groups": 1,
        "train.group_size": 16,
        "train.minibatch": 16,
        "train.steps": 20,
        "filter.include_zero": False,
        "rollout.max_reply": 24,
        "strata.max_strategy": 48,
        "strata.max_judgment": 16,
        "strata.max_reasoning": 32,
    },
}


# On a real task the built-in model only shows that a run works, so its run is short.
_HOST_VARIANTS: dict[str, dict[str, Any]] = {
    BUILTIN: {
        "warm_start.steps": 40,
        "warm_start.episodes": 4,
        "rollout.max_reply": 24,
        "rollout.max_context": 1536,
        "train.groups": 4,
        "train.group_size": 4,
        "train.minibatch": 16,
        "train.micro_batch": 4,
        "train.steps": 5,
        "eval.groups": 16,
    },
    "smollm2-135m": {
        "model.remat": "full",
        "rollout.max_reply": 32,
        "rollout.max_context": 2048,
        "train.groups": 2,
        "train.group_size": 4,
        "train.minibatch": 8,
        "train.micro_batch": 1,
        "train.steps": 10,
        "eval.groups": 8,
    },
}
# The built-in model's short run under StraTA.
STRATA_ON_HOST = _HOST_VARIANTS[BUILTIN] | {
    "rollout.max_reply": 32,
    "strata.max_strategy": 48,
    "train.groups": 2,
    "train.group_size": 8,
}


def host_preset(
    variant: str, task: Mapping[str, Any], tuned: Mapping[str, Mapping[str, Any]]
) -> ConfigDict:
    """As `preset`, with the smaller sizes that suit a host environment."""
    return _layered(variant, task, _HOST_VARIANTS.get(variant, {}), tuned.get(variant, {}))


def strata_preset(
    variant: str, task: Mapping[str, Any], tuned: Mapping[str, Mapping[str, Any]]
) -> ConfigDict:
    """As `preset`, with StraTA on and sized for the variant."""
    of_strata = _STRATA | (_STRATA_PRETRAINED if variant != BUILTIN else {})
    of_strata |= _STRATA_VARIANTS.get(variant, {})
    return _layered(variant, of_strata, task, tuned.get(variant, {}))


def preset(
    variant: str, task: Mapping[str, Any], tuned: Mapping[str, Mapping[str, Any]]
) -> ConfigDict:
    """The defaults, then the variant's settings, the task's, and those `tuned` for both."""
    return _layered(variant, task, tuned.get(variant, {}))


def _layered(variant: str, *layers: Mapping[str, Any]) -> ConfigDict:
    """One after the other, so that a layer's recipe overrides all that came before it."""
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    config = apply(default_config(), VARIANTS[variant], f"variant {variant}")
    for layer in layers:
        apply(config, layer, PRESET)
    if not RECIPES[config.recipe].items() <= flatten(config).items():
        config.recipe = CUSTOM  # a recipe's name is a promise of its settings
    return config
