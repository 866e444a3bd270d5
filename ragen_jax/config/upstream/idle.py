"""Upstream's keys that set nothing here: those that are accepted, and those that are refused."""

import difflib
import re
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.config.upstream import custom_envs, providers
from ragen_jax.config.upstream.given import Given
from ragen_jax.config.upstream.keys import ACTOR, DIRECT, JOINT, MODEL, ROLLOUT
from ragen_jax.errors import InputError, unknown
from ragen_jax.extensions import estimators

_SCHEDULE = "Both rates have one schedule here: see optimizer.schedule and warmup_steps"
_NO_WEIGHT = "Advantages are not weighted by length here"
_WHOLE = "Training samples from the whole distribution, whose log-probs it trains"
# Accepted at the one value that describes what happens here anyway. For any other, the reason.
FIXED: dict[str, tuple[Any, str]] = {
    "enable_response_mask": (True, "Only sampled tokens are trained on"),
    "grpo_advantage_length_weight": (False, _NO_WEIGHT),
    f"{ACTOR}.grpo_advantage_length_weight": (False, _NO_WEIGHT),
    f"{ACTOR}.clip_ratio_c": (3, "The dual clip has no setting"),
    f"{ACTOR}.policy_loss.loss_mode": ("vanilla", "The policy loss is PPO's"),
    f"{ROLLOUT}.top_p": (1, _WHOLE),
    f"{ROLLOUT}.top_k": (-1, _WHOLE),
    f"{ROLLOUT}.n": (1, "Set es_manager.train.group_size"),
    f"{ROLLOUT}.val_kwargs.n": (1, "Set es_manager.val.group_size"),
    f"{ROLLOUT}.ignore_eos": (False, "A reply ends at the end of its turn"),
    f"{ROLLOUT}.use_fire_sampling": (False, _WHOLE),
    f"{ROLLOUT}.multi_turn.enable": (False, "That is verl's own agent loop"),
    "algorithm.kl_ctrl.type": ("fixed", "The KL coefficient does not adapt"),
    "algorithm.zero_task_advantage": (False, "The task's gradient cannot be switched off"),
    "reward_model.enable": (False, "Rewards come from the environment"),
    "custom_reward_function.path": (None, "Rewards come from the environment"),
    "trainer.validation_steps": (1, "Raise es_manager.val.env_groups"),
    "trainer.critic_warmup": (0, "Actor and critic start together"),
    **{
        f"{model}.optim.{name}": (value, _SCHEDULE)
        for model in (ACTOR, "critic")
        for name, value in {
            "lr_warmup_steps": -1,
            "lr_warmup_steps_ratio": 0,
            "warmup_style": "constant",
            "lr_scheduler_type": "constant",
        }.items()
    },
}
# The same, but only while the gradient analysis is on.
_OF_ANALYSIS = {
    f"{ROLLOUT}.gradient_analysis_num_buckets": (6, "The analysis has six quantiles"),
    f"{ROLLOUT}.gradient_analysis_bucket_mode": ("quantile", "The analysis has six quantiles"),
}
# Accepted if they repeat the actor's, which the critic follows here, or if no critic is trained.
ECHOES = {
    "critic.ppo_mini_batch_size": f"{ACTOR}.ppo_mini_batch_size",
    "critic.ppo_epochs": f"{ACTOR}.ppo_epochs",
    "critic.grad_clip": f"{ACTOR}.grad_clip",
    "critic.optim.weight_decay": f"{ACTOR}.optim.weight_decay",
    "critic.model.path": f"{MODEL}.path",
    "critic.model.tokenizer_path": f"{MODEL}.path",
    "critic.model.lora_rank": f"{MODEL}.lora_rank",
    "critic.model.lora_alpha": f"{MODEL}.lora_alpha",
    "critic.model.target_modules": f"{MODEL}.target_modules",
    **{
        f"{owner}.lora.{name}": f"lora.{name}"  # RAGEN 1 repeats them so
        for owner in (ACTOR, ROLLOUT, "critic")
        for name in ("enabled", "rank", "alpha", "target_modules")
    },
}
# Upstream would do something else, which the notice says. None changes an update.
_KEPT = "the last train.keep and the best are kept"
_ANALYSED = "the training batch is analysed"
DIFFERENT = {
    "trainer.max_actor_ckpt_to_keep": _KEPT,
    "trainer.max_critic_ckpt_to_keep": _KEPT,
    "trainer.gradient_analysis_env_groups": _ANALYSED,
    "trainer.gradient_analysis_group_size": _ANALYSED,
    "trainer.gradient_analysis_log_prefilter": "the analysis is always before the filter",
    "trainer.total_epochs": "a run is counted in steps",
    f"{ACTOR}.shuffle": "minibatches always mix groups",
    "critic.shuffle": "minibatches always mix groups",
}

_ENGINE = (
    "name|mode|dtype|load_format|prompt_length|enforce_eager|free_cache_engine|disable_log_stats|"
    r"enable_chunked_prefill|enable_prefix_caching|max_num_\w+|tp_size_check|swap_space|"
    r"layered_summon|cudagraph_capture_sizes|val_kwargs\.logprobs|engine_kwargs\..*|chat_scheduler"
)
_ANYWHERE = (
    r"batch_adjust_mode|n_gpus_per_node|nnodes|\w*micro_batch_size(_per_gpu)?|"
    r"\w*max_token_len_per_gpu|\w*use_dynamic_bsz|ulysses_sequence_parallel_size|use_ref|"
    r"use_remove_padding|use_torch_compile|use_fused_kernels|enable_gradient_checkpointing|"
    r"enable_activation_offload|hybrid_engine|nccl_timeout|fsdp_config\..*|use_shm|use_liger|"
    r"entropy_from_logits_with_chunking|entropy_checkpointing|trust_remote_code|_target_|"
    r"checkpoint\.(save_|load_)?contents|checkpoint\.async_save|profiler\..*|local_temp_dir"
)
_LOGGING = (
    r"ray_\w+|wandb_id|generations_to_log_to_wandb\..*|log_group_rv_table|log_val_generations|"
    "balance_batch|default_hdfs_dir|del_local_ckpt_after_load"
)
# These only tune vLLM, Ray, FSDP, checkpoints, logs or the like.
MEANINGLESS = re.compile(
    rf"{ROLLOUT}\.({_ENGINE})|(.*\.)?({_ANYWHERE})|trainer\.({_LOGGING})|"
    rf"(ctx_manager|ray_init|ray_kwargs)\..*|({ACTOR}|critic|actor_rollout_ref\.ref)\.strategy|"
    r"data\.(max_\w+_length|train_batch_size)"
)
KNOWN = [*DIRECT, *JOINT, *FIXED, *_OF_ANALYSIS, *ECHOES, *DIFFERENT]


def is_upstreams(key: str) -> bool:
    """For a name that is no setting of ours. A section that both have counts as ours."""
    sections = {x.partition(".")[0] for x in KNOWN} - {"algorithm", "lora", "seed", "output"}
    sections |= {custom_envs.SECTION, providers.SECTION}
    is_known = key in KNOWN or (MEANINGLESS.fullmatch(key) and not key.startswith("envs."))
    return key.startswith("+") or key.partition(".")[0] in sections or bool(is_known)


def check_known(given: Given) -> None:
    """Refuses a key that nobody has, and notes those that mean nothing."""
    for key in given.places:
        is_read_elsewhere = re.match(
            rf"hydra($|\.)|({custom_envs.SECTION}|{providers.SECTION})\..*\.", key
        )
        if key in DIFFERENT and given.get(key) is not None:
            given.idle[key] = DIFFERENT[key]
        elif key in KNOWN or is_read_elsewhere or _is_empty_section(given, key):
            continue
        elif MEANINGLESS.fullmatch(key):
            given.idle[key] = ""
        elif key in given.verls and not _is_a_slip(key):
            given.idle[key] = "taken to be verl's own"
        else:
            raise InputError(f"{given.places[key]}: {unknown('key', key, KNOWN)}")


def check_fixed(given: Given, config: ConfigDict, trains: bool) -> None:
    """What only an update would use is not looked at unless the command `trains`."""
    fixed = FIXED | (_OF_ANALYSIS if config.diagnostics.gradients_every else {})
    has_critic = trains and estimators.traits(config.algorithm.estimator).critic
    for key in [x for x in (*FIXED, *_OF_ANALYSIS, *ECHOES) if x in given.places]:
        given.idle[key] = ""
        if not trains or (key.startswith("critic.") and not has_critic):
            continue
        if key in ECHOES:
            only, why = given.effective(ECHOES[key]), f"Here it follows {ECHOES[key]}"
        elif key in fixed:
            only, why = fixed[key]
        else:
            continue
        if (value := given.get(key, only)) != only and (key[-12:], value) != ("warmup_steps", 0):
            raise given.fault(key, f"is {value!r}, and only {only!r} is supported. {why}.")


def notice(given: Given) -> str:
    """Tells the user which of their keys have no effect here, and why."""
    by_reason: dict[str, list[str]] = {"": []}
    for key, reason in given.idle.items():
        by_reason.setdefault(reason, []).append(key)
    groups = (", ".join(x) + f" ({why})" * bool(why) for why, x in by_reason.items() if x)
    return f"These keys have no effect here: {'; '.join(groups)}."


def _is_a_slip(key: str) -> bool:
    """Of a letter or two, in a key that counts here."""
    section, _, last = key.rpartition(".")
    beside = [x.rpartition(".")[2] for x in KNOWN if x.rpartition(".")[0] == section]
    return bool(difflib.get_close_matches(last, beside, cutoff=0.88))


def _is_empty_section(given: Given, key: str) -> bool:
    sections = [*KNOWN, f"{custom_envs.SECTION}.", "ctx_manager.", "data."]
    is_section = any(x.startswith(f"{key}.") for x in sections)
    return is_section and isinstance(given.get(key, {}), dict)
