"""Every setting: its default, which is the papers' and fixes its type; its limit; its meaning."""

import json
import re
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ragen_jax import names
from ragen_jax.config import limits
from ragen_jax.config.dotted import nested
from ragen_jax.config.limits import (
    ANY,
    BETA,
    COEFFICIENT,
    FRACTION,
    RATE,
    SHARE,
    STEPS,
    TOKENS,
    Limit,
    above_zero,
    between,
    function_from,
    one_of,
    some_of,
)
from ragen_jax.config.recipes import RECIPES, Config
from ragen_jax.envs.registry import TAGS, all_settings
from ragen_jax.extensions import estimators, filter_scores, loss_terms, shapers

BUILTIN = "builtin"
MOST_EPISODES = 2**16  # at a time
MOST_EVALUATED = 2**20  # episodes, which the host keeps
MOST_SAMPLES = 1024  # of reasoning, for the collapse measures
OUTPUT_FORMATS = ("jsonl", "pkl")
BATCH_KEYS = ("input_ids", "responses", "attention_mask", "loss_mask", "rm_scores")
NON_TENSOR_KEYS = ("history", "metrics", "env_ids", "group_ids")


def _are_options(text: str) -> bool:
    try:
        return not json.loads(text or "{}").keys() & {"model", "messages", "tools", "stream"}
    except (ValueError, AttributeError, RecursionError):
        return False


_EPISODES = between(1, MOST_EPISODES)
_MODEL = Limit(bool, "builtin, a folder or a Hugging Face model id")
_FILE_NAME = Limit(lambda x: x.strip(".") and not set(x) & set("/\\"), "a file's name alone")
_SEPARATOR = Limit(
    lambda x: x.split() == [x] and len(x) <= 16, "up to 16 characters without spaces"
)
_MINUTES = between(0, 10**7)
_STEP = Limit(lambda x: x in ("latest", "best") or x.isdecimal(), "latest, best or a number")
_URL = Limit(
    re.compile(r"(https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./~%:@+-]*)?)?").fullmatch,
    "an http or https URL without a password or a query",
)
_VARIABLE = Limit(re.compile(r"[A-Z_][A-Z\d_]*").fullmatch, "a variable's name, in capitals")
_OPTIONS = Limit(_are_options, "a JSON object without `model`, `messages`, `tools` or `stream`")


class Setting(NamedTuple):
    default: Any
    limit: Limit
    meaning: str


# fmt: off
_TABLE: dict[str, tuple[Any, Limit, str]] = {
    "recipe": ("starpo_s", one_of(*RECIPES),
        "Sets the filter, the clip range and the KL together. `custom` sets none of them."),
    "seed.train": (10_000, limits.SEED,
        "Seeds the initial weights, the training levels and the sampling."),
    "seed.val": (123, limits.SEED, "Seeds the validation levels and their sampling."),

    "model.path": ("Qwen/Qwen2.5-3B-Instruct", _MODEL, "RL starts from this model."),
    "model.revision": ("", ANY, "Chooses a branch, tag or commit of a Hugging Face model id."),
    "model.step": ("latest", _STEP, "If `model.path` is a run folder, this checkpoint is taken."),
    "model.chat_template": ("", ANY,
        "This Jinja file replaces the model's chat template. `tools` names one of ours, for a base "
        "model or one whose template shows no tools."),
    "model.dtype": ("auto", one_of("auto", "float32", "bfloat16"),
        "The model computes in this type, and `auto` is bfloat16 where the hardware has it. "
        "Trained weights stay float32."),
    "model.remat": ("full", one_of(*names.REMAT_POLICIES),
        "To save memory, the backward pass computes again nothing, all but the linear layers, or "
        "everything."),
    "model.attention": ("auto", one_of("auto", "xla"),
        "`auto` takes the device's fused attention kernel, and `xla` never does."),
    "model.tuning": ("auto", one_of("auto", *names.TUNINGS),
        "Chooses how the engine runs the model, and `auto` suits the devices. It changes speed "
        "and not results."),

    "lora.rank": (0, between(0, 4096),
        "LoRA's adapters have this rank. With 0, all weights are trained."),
    "lora.alpha": (64.0, above_zero(65_536), "An adapter's output is scaled by alpha / rank."),
    "lora.targets": (names.LORA_TARGETS, some_of(*names.LORA_TARGETS, fewest=1),
        "These linear layers get adapters."),

    "builtin.layers": (3, between(1, 128), "The built-in model has this many layers."),
    "builtin.width": (64, between(1, 8192),
        "Its hidden size must be a multiple of twice its heads."),
    "builtin.heads": (2, between(1, 128), "It has this many query heads."),
    "builtin.kv_heads": (1, between(1, 128),
        "Its key and value heads must divide its query heads."),
    "builtin.mlp_width": (128, between(1, 32_768), "Its MLPs have this hidden size."),
    "builtin.vocab_size": (1024, between(1, 2**18),
        "Its tokenizer is trained on the environments' text, and has at most this many ids."),

    "warm_start.actions": ("auto", one_of("auto", "naive", "solver"),
        "The warm start imitates naive actions, or a solver's for the supervised baseline. With "
        "`auto`, only the built-in model has a warm start, and it is naive."),
    "warm_start.data": ("", ANY,
        "Any model's warm start imitates the transcripts of this JSONL file instead."),
    "warm_start.filter": ("all", one_of("all", "success", "reward"),
        "It takes all of them, the successful ones, or those with enough reward."),
    "warm_start.min_reward": (0.0, between(-10**9, 10**9),
        "Under the filter `reward`, a transcript's `total_reward` must be at least this."),
    "warm_start.held_out": (0.05, between(0, 0.5),
        "This share of the transcripts, and about 512 at most, measures the held-out loss."),
    "warm_start.steps": (400, STEPS, "This many supervised steps come before RL."),
    "warm_start.episodes": (4, _EPISODES,
        "Each of those steps has this many episodes or, from a file under a window, turns."),
    "warm_start.learning_rate": (1e-5, above_zero(10),
        "Adam's learning rate peaks here, and falls to 0 along a cosine."),

    "rollout.format": ("auto", one_of("auto", *names.FORMATS),
        "`ragen` frames each turn as a game with tagged replies, and `chat` uses plain messages. "
        "`auto` is `chat` for the type `questions`, and otherwise `ragen`."),
    "rollout.max_turns": (5, between(1, 1024), "An episode ends after this many replies."),
    "rollout.max_actions_per_turn": (2, between(1, 128), "Further actions of a reply are dropped."),
    "rollout.action_separator": ("||", _SEPARATOR, "This stands between the actions of a reply."),
    "rollout.actions_left": ("playable", one_of("playable", "budget"),
        "A message shows the actions that the remaining turns allow, or, as upstream does, the "
        "whole remaining `budget`."),
    "rollout.enable_think": (True, ANY,
        "A reply starts with reasoning. In the chat format, the template's thinking is on."),
    "rollout.format_penalty": (-0.1, between(-1000, 0), "An invalid reply gets this reward."),
    "rollout.max_reply": (400, TOKENS, "A reply is cut at this many tokens."),
    "rollout.max_context": (3600, between(1, 2**20),
        "An episode that fills this many tokens ends, and counts as truncated."),
    "rollout.context_mode": ("full", one_of(*names.CONTEXT_MODES),
        "Chooses what a turn sees of the earlier ones."),
    "rollout.window": (-1, limits.count_or_all(256, "no limit"),
        "A turn sees this many turns, its own included."),
    "rollout.split": ("content", one_of("content", "seed"),
        "`content` keeps validation levels out of training. `seed`, as upstream, does not."),
    "rollout.gather_weights": ("auto", one_of("auto", "always", "never"),
        "Undoes the fsdp split once a rollout. `auto` does so if that takes at most a quarter of "
        "a device."),

    "train.tags": (("CoordSokoban",), limits.TAGS, "Training plays these environments."),
    "train.shares": ((), limits.SHARES,
        "Groups go to the tags in these proportions, or else evenly."),
    "train.levels": ("", ANY, "Training draws its levels from this file."),
    "train.groups": (8, _EPISODES,
        "A step plays this many groups. The episodes of a group share a start."),
    "train.group_size": (16, between(1, 4096),
        "A group has this many episodes, and a step at most 65,536."),
    "train.temperature": (1.0, between(0.001, 100),
        "Replies are sampled, and their log-probabilities trained, at this temperature."),
    "train.minibatch": (32, _EPISODES,
        "One optimizer update takes this many episodes or, under a window, turns."),
    "train.micro_batch_tokens": (0, between(0, 2**24),
        "A micro-batch has at most this many tokens on each device. It changes memory and speed, "
        "and not the gradient."),
    "train.micro_batch": (0, between(0, MOST_EPISODES),
        "A micro-batch has at most this many episodes on each device. If this and the tokens are "
        "both 0, the device's memory decides."),
    "train.epochs": (1, between(1, 100),
        "The update goes over a batch this many times, with the same advantages."),
    "train.steps": (200, STEPS, "Training ends at this step, which is always evaluated and saved."),
    "train.eval_first": (True, ANY, "Validates before RL."),
    "train.eval_every": (10, STEPS, "Validates after this many steps, or with 0 never."),
    "train.save_every": (50, STEPS, "Saves a checkpoint after this many steps, or with 0 never."),
    "train.save_minutes": (0.0, _MINUTES,
        "Also saves once this many minutes have passed without a checkpoint. 0 is off."),
    "train.max_minutes": (0.0, _MINUTES,
        "The command saves and stops in time to end within this many minutes. 0 is off."),
    "train.keep": (3, limits.count_or_all(10**6, "all"),
        "This many of the latest checkpoints are kept, and the best one."),
    "train.save_groups": (2, between(-1, MOST_EPISODES),
        "The episodes of this many groups of each step are saved, or with -1 of all."),

    "eval.tags": (("CoordSokoban",), limits.TAGS, "Validation plays these environments."),
    "eval.shares": ((), limits.SHARES,
        "Levels go to the tags in these proportions, or else evenly."),
    "eval.levels": ("", ANY,
        "Validation plays all of this file's levels, in place of `eval.groups`."),
    "eval.groups": (512, between(1, MOST_EVALUATED),
        "Validation plays this many levels over all tags, and at most 1,048,576 episodes."),
    "eval.group_size": (1, between(1, 4096),
        "Each level is played this many times, which is the k of pass@k."),
    "eval.batch": (128, _EPISODES, "This many episodes are played at a time."),
    "eval.temperature": (0.5, between(0, 100),
        "Validation samples at this temperature, and 0 is greedy."),
    "eval.top_p": (1.0, SHARE,
        "Only the likeliest tokens, up to this mass, are sampled. 1 turns it off."),
    "eval.top_k": (0, between(0, 2**20),
        "Only this many tokens are sampled from, before top-p applies. 0 turns it off."),
    "eval.swap_strategies": (False, ANY, "Each level is played under another level's strategy."),
    "eval.method": ("plain", one_of(*names.EVAL_METHODS),
        "With `react`, the agent is asked to think and then take one action in each turn. "
        "`reflexion` also retries a failed episode with the agent's notes on it."),
    "eval.trials": (3, between(2, 64), "Reflexion plays an episode up to this many times."),
    "eval.max_reflection": (256, TOKENS, "A local model's reflection is cut at this many tokens."),

    "api.url": ("", _URL,
        "Evaluation plays a model behind this OpenAI-compatible endpoint, and no local one."),
    "api.model": ("", ANY, "The endpoint knows that model by this name."),
    "api.key_variable": ("OPENAI_API_KEY", _VARIABLE,
        "The key is read from this environment variable."),
    "api.max_tokens": (1024, between(0, 2**20),
        "A reply is cut at this many tokens, or with 0 at the endpoint's own limit."),
    "api.options": ("", _OPTIONS, "These fields are added to each request, and null removes one."),
    "api.concurrency": (16, between(1, 1024), "At most this many requests are open at a time."),
    "api.retries": (8, between(0, 100),
        "A request that is rate-limited, times out or meets a server's error is repeated up to "
        "this many times."),
    "api.timeout": (600.0, above_zero(10**5), "A request times out after this many seconds."),

    "algorithm.estimator": ("gae", function_from(estimators),
        "This function turns rewards into advantages."),
    "algorithm.shaping": ((), function_from(shapers),
        "These functions change the rewards, in order."),
    "algorithm.extra_loss": ((), function_from(loss_terms),
        "These functions add terms to the loss."),
    "algorithm.critic": ("separate", one_of("head", "separate"),
        "The critic is a value head on the actor, or a second model. Only some estimators have "
        "one."),
    "algorithm.gamma": (1.0, SHARE, "GAE discounts by this at each token."),
    "algorithm.lam": (1.0, FRACTION, "This is GAE's lambda. Lower values trust the critic more."),
    "algorithm.turn_gamma": (0.95, SHARE, "Bi-level GAE and GiGPO discount by this at each turn."),
    "algorithm.turn_weight": (1.0, COEFFICIENT,
        "GiGPO weighs its turn-level term by this, its omega."),
    "algorithm.gigpo_mode": ("mean_norm", one_of(*names.GIGPO_MODES),
        "`mean_std_norm` also divides both of GiGPO's terms by their std."),
    "algorithm.turn_scores": (False, ANY,
        "GAE gets each turn's reward at that turn, and not the whole return at the end."),
    "algorithm.normalize": ("identity", one_of(*names.NORMALIZATIONS),
        "Returns are normalised in this way before the estimator sees them."),
    "algorithm.normalize_over": ("group", one_of("group", "tag", "batch"),
        "The mean and std for that are of a group, a tag or the batch."),
    "algorithm.grounding_coef": (0.0, COEFFICIENT,
        "Reasoning that states true facts earns a bonus of up to this."),
    "algorithm.clip_low": (0.2, FRACTION,
        "PPO clips the probability ratio from below at 1 - `clip_low`."),
    "algorithm.clip_high": (0.28, COEFFICIENT,
        "PPO clips the probability ratio from above at 1 + `clip_high`."),
    "algorithm.value_clip": (0.5, COEFFICIENT,
        "The value loss gives no credit for moving further than this from the old value."),
    "algorithm.value_coef": (1.0, COEFFICIENT, "The value loss has this weight."),
    "algorithm.entropy_coef": (0.001, COEFFICIENT, "The entropy bonus has this weight."),
    "algorithm.kl_coef": (0.0, COEFFICIENT,
        "The KL to the policy that RL began with has this weight."),
    "algorithm.kl_estimator": ("k3", one_of(*names.KL_ESTIMATORS),
        "That KL is estimated from each sampled token by this formula."),
    "algorithm.kl_in": ("loss", one_of("loss", "reward"),
        "With `reward`, the KL penalty is taken from each token's reward instead of being added "
        "to the loss."),
    "algorithm.aggregation": ("auto", one_of("auto", *names.AGGREGATIONS),
        "Tokens' losses become one number in this way. `auto` is what the estimator declares."),

    "strata.enabled": (False, ANY,
        "Episodes are played under a strategy, which the policy writes first."),
    "strata.strategies": (4, between(2, 256), "Each task is played under this many strategies."),
    "strata.diversity": (True, ANY, "Those are chosen to differ from each other."),
    "strata.oversample": (8, between(1, 256),
        "They are chosen from this many times as many candidates."),
    "strata.encoder": ("", ANY,
        "This sentence encoder, a folder or a Hugging Face model id, tells how they differ. "
        "Without one, the policy's own hidden states do."),
    "strata.top_fraction": (0.5, SHARE,
        "A strategy is worth the mean of this best share of its episodes."),
    "strata.judgment": (True, ANY, "After an episode, the policy flags its own bad turns."),
    "strata.judgment_penalty": (0.1, COEFFICIENT, "A flagged turn loses this much reward."),
    "strata.min_std": (0.25, COEFFICIENT,
        "Advantages are divided by at least this, so that a penalty stays small where outcomes "
        "tie."),
    "strata.max_reasoning": (0, between(0, 2**16),
        "Reasoning of up to this many tokens comes before a strategy and a judgment. With 0 there "
        "is none."),
    "strata.max_strategy": (200, TOKENS, "A strategy is cut at this many tokens."),
    "strata.max_judgment": (64, TOKENS, "A judgment is cut at this many tokens."),

    "filter.strategy": ("top_k", one_of(*names.FILTER_STRATEGIES, "soft"),
        "Groups are chosen by their scores in this way."),
    "filter.value": (0.25, above_zero(MOST_EPISODES),
        "This is the strategy's k or p. It is at most 1, except for `top_k_abs`."),
    "filter.score": ("reward_std", function_from(filter_scores),
        "This function gives each group its score."),
    "filter.type": ("largest", one_of(*names.FILTER_TYPES),
        "Says whether the largest or the smallest scores are best."),
    "filter.include_zero": (True, ANY, "If this is false, groups that score 0 are never kept."),
    "filter.top_p_mode": ("linear", one_of(*names.TOP_P_MODES),
        "Top-p takes shares of the scores themselves, or of their softmax."),
    "filter.eps": (0.01, COEFFICIENT, "Linear top-p may stop this far short of its target."),
    "filter.loss_scaling": ("none", one_of(*names.LOSS_SCALINGS),
        "Multiplies advantages by the share of groups kept, or by its root."),
    "filter.at_random": (False, ANY,
        "Keeps as many groups as the filter would, but random ones. This is a control for "
        "experiments."),
    "filter.skip_tied_batch": (True, ANY,
        "No update is made if the rewards of every group are tied."),

    "optimizer.actor_rate": (1e-6, RATE, "This is AdamW's learning rate for the policy."),
    "optimizer.critic_rate": (1e-5, RATE, "This is its learning rate for the critic."),
    "optimizer.schedule": ("constant", one_of("constant", "linear", "cosine"),
        "Both learning rates follow this schedule."),
    "optimizer.warmup_steps": (0, STEPS, "They first rise linearly for this many training steps."),
    "optimizer.decay_steps": (200, between(1, 10**9), "They then fall for this many."),
    "optimizer.final_share": (0.1, FRACTION, "They end at this share of their peak."),
    "optimizer.beta1": (0.9, BETA, "The policy's first moment decays by this."),
    "optimizer.beta2": (0.999, BETA, "The policy's second moment decays by this."),
    "optimizer.critic_beta1": (0.9, BETA, "The critic's first moment decays by this."),
    "optimizer.critic_beta2": (0.999, BETA, "The critic's second moment decays by this."),
    "optimizer.epsilon": (1e-8, between(1e-30, 1),
        "Adam adds this to the root of the second moment."),
    "optimizer.weight_decay": (0.01, RATE, "Weights decay by this times the learning rate."),
    "optimizer.max_grad_norm": (1.0, above_zero(10**9),
        "The gradients of policy and critic are each clipped to this norm."),

    "diagnostics.collapse_every": (5, STEPS,
        "Measures collapse after this many steps, or with 0 never."),
    "diagnostics.collapse_samples": (64, between(2, MOST_SAMPLES),
        "It scores this many reasonings."),
    "diagnostics.collapse_first_turn": (True, ANY, "It takes a sample of first turns."),
    "diagnostics.collapse_trajectory": (True, ANY, "It takes a sample of random turns."),
    "diagnostics.gradients_every": (0, STEPS,
        "Analyses the gradient after this many steps, or with 0 never."),

    "early_stop.low_std_steps": (0, STEPS,
        "Stops after this many steps with little spread in rewards. 0 is off."),
    "early_stop.failed_validations": (0, STEPS,
        "Stops after this many validations with success under 1%."),
    "early_stop.empty_steps": (0, STEPS, "Stops after this many steps that keep no group."),

    "mesh.data": (1, limits.DEVICES, "This many devices split the episodes."),
    "mesh.fsdp": (-1, limits.DEVICES, "This many split the episodes and the weights."),
    "mesh.tensor": (1, limits.DEVICES, "This many split the weights, and each product."),

    "wandb.project": ("", ANY, "Also logs to this Weights & Biases project."),

    "output.dir": ("results/eval", ANY, "Evaluation writes its episodes in this folder."),
    "output.filename": ("val_rollouts.pkl", _FILE_NAME,
        "The file has this name, with the extension of its format."),
    "output.format": ("jsonl", one_of(*OUTPUT_FORMATS), "The file has this format."),
    "output.append_timestamp": (True, ANY, "The time is added to its name."),
    "output.save_jsonl_backup": (False, ANY, "Writes JSONL too."),
    "output.save_pkl_backup": (False, ANY, "Writes PKL too."),
    "output.keep_batch_keys": (BATCH_KEYS, some_of(*BATCH_KEYS), "A PKL file keeps these arrays."),
    "output.keep_non_tensor_keys": (NON_TENSOR_KEYS, some_of(*NON_TENSOR_KEYS),
        "A PKL file keeps these lists."),
    "output.keep_meta_info": (True, ANY, "A PKL file keeps the metrics and the config."),
}
# fmt: on
REMOVED = {
    "train.online_k": "train.online_k is removed, since its rounds switched PPO's clip off. For "
    "upstream's Online-k, multiply train.groups by k and divide train.steps by k. For more "
    "passes over a batch, set train.epochs."
}
SETTINGS = {name: Setting(*row) for name, row in _TABLE.items()}


class _Open(ConfigDict):
    """The `custom` settings, which take any name."""

    def lock(self) -> ConfigDict:
        return self


def default_config() -> ConfigDict:
    """StarPO-S with PPO on Sokoban."""
    settings = nested({name: x.default for name, x in SETTINGS.items()})
    envs = {tag: all_settings(**own) for tag, own in TAGS.items()}
    return Config({**settings, "envs": envs, "custom": _Open()}).lock()
