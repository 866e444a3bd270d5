"""The table from upstream's keys to the settings here. docs/migrating.md shows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ragen_jax import names
from ragen_jax.config.defaults import MOST_SAMPLES, SETTINGS

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))


class To(NamedTuple):
    """A setting whose value differs from the key's. See `Given.converted`."""

    setting: str
    convert: Callable[[Any], Any]


def choice(*same: str, **renamed: Any) -> Callable[[Any], Any]:
    """A converter for names: `same` are ours too, and the others are `renamed`."""
    names = dict(zip(same, same, strict=True)) | renamed

    def convert(value: Any) -> Any:
        if str(value) not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return names[str(value)]

    return convert


def _zero_if_off(value: Any) -> Any:
    return 0 if value == -1 else value


def _targets(value: Any) -> tuple[str, ...]:
    if value == "all-linear":
        return names.LORA_TARGETS
    ours = choice(**{theirs: name for name, theirs in names.LORA_MODULES.items()})
    return tuple(map(ours, value if isinstance(value, list) else str(value).split(",")))


KL_TYPES = choice("k1", "k2", "k3", kl="k1", mse="k2", low_var_kl="k3", **{"low-var-kl": "k3"})
_FILTER_TYPES = choice("largest", "smallest", std="largest", std_rev="smallest")  # and RAGEN 1's
_SCORES = choice(
    "reward",
    "reward_sum",
    "entropy",
    "length",
    reward_variance="reward_std",
    entropy_variance="entropy_std",
)

# Keys that, unless they are set themselves, refer to another.
FOLLOWS = {
    f"{MODEL}.path": "model_path",
    f"{MODEL}.lora_rank": "lora.rank",
    f"{MODEL}.lora_alpha": "lora.alpha",
    f"{MODEL}.target_modules": "lora.target_modules",
    f"{ACTOR}.ppo_mini_batch_size": "ppo_mini_batch_size",
}
# Of two keys for one setting, the later wins.
DIRECT: dict[str, str | To] = {
    "model_path": "model.path",
    f"{MODEL}.path": "model.path",
    "seed.train": "seed.train",
    "seed.val": "seed.val",
    "ppo_mini_batch_size": "train.minibatch",
    f"{ACTOR}.ppo_mini_batch_size": "train.minibatch",
    "micro_batch_size_per_gpu": "train.micro_batch",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": "train.micro_batch",
    "lora.rank": "lora.rank",
    "lora.alpha": "lora.alpha",
    "lora.target_modules": To("lora.targets", _targets),
    f"{MODEL}.lora_rank": "lora.rank",
    f"{MODEL}.lora_alpha": "lora.alpha",
    f"{MODEL}.target_modules": To("lora.targets", _targets),
    f"{ROLLOUT}.max_model_len": "rollout.max_context",
    f"{ROLLOUT}.response_length": "rollout.max_reply",
    f"{ROLLOUT}.tensor_model_parallel_size": "mesh.tensor",
    f"{ROLLOUT}.val_kwargs.temperature": "eval.temperature",
    f"{ROLLOUT}.val_kwargs.top_p": "eval.top_p",
    f"{ROLLOUT}.val_kwargs.top_k": To("eval.top_k", _zero_if_off),
    f"{ROLLOUT}.rollout_filter_strategy": "filter.strategy",
    f"{ROLLOUT}.rollout_filter_value": "filter.value",
    f"{ROLLOUT}.rollout_filter_type": To("filter.type", _FILTER_TYPES),
    f"{ROLLOUT}.rollout_filter_metric": To("filter.score", _SCORES),
    f"{ROLLOUT}.rollout_filter_include_zero": "filter.include_zero",
    f"{ROLLOUT}.rollout_filter_top_p_prob_mode": "filter.top_p_mode",
    f"{ROLLOUT}.rollout_filter_selection_eps": "filter.eps",
    f"{ROLLOUT}.rollout_filter_empty_stop_steps": To("early_stop.empty_steps", _zero_if_off),
    f"{ACTOR}.entropy_coeff": "algorithm.entropy_coef",
    f"{ACTOR}.clip_ratio_low": "algorithm.clip_low",
    f"{ACTOR}.clip_ratio_high": "algorithm.clip_high",
    f"{ACTOR}.loss_agg_mode": "algorithm.aggregation",
    f"{ACTOR}.filter_loss_scaling": "filter.loss_scaling",
    f"{ACTOR}.optim.lr": "optimizer.actor_rate",
    f"{ACTOR}.optim.weight_decay": "optimizer.weight_decay",
    f"{ACTOR}.grad_clip": "optimizer.max_grad_norm",
    f"{ACTOR}.ppo_epochs": "train.epochs",
    "critic.optim.lr": "optimizer.critic_rate",
    "critic.cliprange_value": "algorithm.value_clip",
    "algorithm.adv_estimator": To("algorithm.estimator", choice("gae", "grpo", "rloo")),
    "algorithm.gamma": "algorithm.gamma",
    "algorithm.lam": "algorithm.lam",
    "algorithm.high_level_gamma": "algorithm.turn_gamma",
    "agent_proxy.context_window_mode": "rollout.context_mode",
    "agent_proxy.max_context_window": "rollout.window",
    "agent_proxy.max_turn": "rollout.max_turns",
    "agent_proxy.max_actions_per_turn": "rollout.max_actions_per_turn",
    "agent_proxy.action_sep": "rollout.action_separator",
    "agent_proxy.enable_think": "rollout.enable_think",
    "agent_proxy.use_turn_scores": "algorithm.turn_scores",
    "agent_proxy.reward_normalization.grouping": To(
        "algorithm.normalize_over", choice("batch", state="group", inductive="tag")
    ),
    "agent_proxy.reward_normalization.method": "algorithm.normalize",
    "es_manager.format_penalty": "rollout.format_penalty",
    "es_manager.train.env_groups": "train.groups",
    "es_manager.train.group_size": "train.group_size",
    "es_manager.train.env_configs.tags": "train.tags",
    "es_manager.train.env_configs.n_groups": "train.shares",
    "es_manager.val.env_groups": "eval.groups",
    "es_manager.val.group_size": "eval.group_size",
    "es_manager.val.env_configs.tags": "eval.tags",
    "es_manager.val.env_configs.n_groups": "eval.shares",
    "model_config.max_concurrency": "api.concurrency",
    "trainer.total_training_steps": "train.steps",
    "trainer.test_freq": To("train.eval_every", _zero_if_off),
    "trainer.save_freq": To("train.save_every", _zero_if_off),
    "trainer.val_before_train": "train.eval_first",
    "collapse_detection.compute_freq": To("diagnostics.collapse_every", _zero_if_off),
    "collapse_detection.num_samples": To(
        "diagnostics.collapse_samples", lambda x: MOST_SAMPLES if x == "all" else x
    ),
    "collapse_detection.first_turn_enabled": "diagnostics.collapse_first_turn",
    "collapse_detection.multi_turn_enabled": "diagnostics.collapse_trajectory",
    **{name: name for name in SETTINGS if name.startswith("output.")},
}

# Keys that take effect together with others (joint.py), and the defaults for them.
JOINT: dict[str, Any] = {
    "system.CUDA_VISIBLE_DEVICES": None,
    f"{ROLLOUT}.gpu_memory_utilization": None,
    f"{ROLLOUT}.temperature": 1.0,
    f"{ROLLOUT}.do_sample": True,
    f"{ROLLOUT}.val_kwargs.do_sample": True,
    f"{ROLLOUT}.rollout_filter_ratio": None,
    "model_config.model_name": "gpt-4o",
    "lora.enabled": None,
    "use_critic": None,
    f"{ACTOR}.clip_ratio": None,
    f"{ACTOR}.use_kl_loss": False,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.kl_loss_type": "kl",
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    "critic.optim.betas": [0.9, 0.999],
    "algorithm.bi_level_gae": False,
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.soft_advantage_reweight": False,
    "algorithm.use_kl_in_reward": False,
    "algorithm.kl_penalty": "kl",
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "trainer.project_name": "",
    "trainer.experiment_name": "",
    "trainer.local_log_dir": "runs",
    "trainer.default_local_dir": "",
    "trainer.logger": ["console", "tensorboard"],
    "trainer.gradient_analysis_mode": False,
    "trainer.gradient_analysis_every": 50,
    "trainer.gradient_analysis_only": False,
    "trainer.exit_after_gradient_analysis": False,
    "trainer.val_only": False,
    "trainer.resume_mode": "auto",
    "trainer.resume_from_path": None,
}
