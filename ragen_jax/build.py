"""From a config to the small frozen objects that the rest of the library takes."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ragen_jax.algos.filters import FilterConfig
from ragen_jax.algos.settings import AlgorithmConfig, Custom
from ragen_jax.config.formats import format_of
from ragen_jax.config.validation import require
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.network import Network
from ragen_jax.engine.platform import TUNINGS, Platform, platform_of
from ragen_jax.engine.sampler import Sampling
from ragen_jax.envs.base import Environment
from ragen_jax.envs.config import EpisodeConfig, Split
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.host_vector import HostVectorEnv
from ragen_jax.envs.levels import MOST_LEVELS, Drawing, Levels
from ragen_jax.envs.registry import from_settings
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.errors import InputError
from ragen_jax.extensions import estimators, filter_scores, loss_terms, shapers
from ragen_jax.methods.base import Method
from ragen_jax.methods.starpo import StarPO
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.methods.strata.method import StraTA
from ragen_jax.models import lora
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.reading import MB, read_text
from ragen_jax.rollout.context import Context, context_for
from ragen_jax.rollout.model_agent import RolloutConfig
from ragen_jax.rollout.planning import Survey, checked_codec, plan_budget
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer


def build_envs(config: ConfigDict, section: str) -> VectorEnv:
    """The batch of the "train" or "eval" section. Evaluation plays all of a file's levels."""
    batch, training = config[section], section == "train"
    split: Split = "train" if training else "val"
    specs = tuple(
        EnvSpec(tag, from_settings(split, config.envs[tag].to_dict()), 1) for tag in batch.tags
    )
    names = {field.name for field in dataclasses.fields(EpisodeConfig)} - {"guidance"}
    own = {name: config.rollout[name] for name in names}
    rules = dataclasses.replace(EpisodeConfig(**own), format=format_of(config, section))
    envs: VectorEnv = (HostVectorEnv if specs[0].on_host else DeviceVectorEnv)(
        specs, batch.group_size, rules, "any" if config.rollout.split == "seed" else split
    )
    envs = with_groups(envs, batch.groups, batch.shares)
    if envs.on_host:
        require(config, f"{section}.levels", not batch.levels, "empty for a host environment")
        if training and config.warm_start.actions == "solver":
            for spec in specs:
                expected = f"auto or naive: {spec.tag} has no method solver_action"
                require(config, "warm_start.actions", spec.has_solver, expected)
    if not batch.levels:
        _warn_of_small_budgets(envs)
        return envs
    text, held_out = level_text(batch.levels), level_text(config.eval.levels) if training else ""
    source = text, batch.levels, held_out if held_out != text else ""
    specs = tuple(
        spec.with_levels(_levels(spec.device_env, *source), in_order=not training)
        for spec in envs.specs
    )
    return dataclasses.replace(envs, specs=specs)


def _warn_of_small_budgets(envs: VectorEnv) -> None:
    for spec in envs.specs:
        in_turns = envs.config.max_turns * envs.config.actions_per_turn(spec.env)
        if (budget := min(spec.env.max_actions, in_turns)) < spec.env.fewest_actions:
            warnings.warn(
                f"{spec.tag} needs {spec.env.fewest_actions} actions and gets {budget}, so no "
                f"episode can succeed. Raise envs.{spec.tag}.max_actions, rollout.max_turns or "
                "rollout.max_actions_per_turn.",
                stacklevel=1,
            )


def level_text(path: str) -> str:
    """Empty without a path. A byte that is not UTF-8 can only be in a comment."""
    return read_text(Path(path).expanduser(), 256 * MB, errors="replace") if path else ""


@functools.lru_cache(8)  # training and validation often share a file, and warn of it once
def _levels(env: Environment, text: str, source: str, held_out: str) -> Levels:
    """Less those that the text `held_out` has too, unless that is all of them."""
    drawings = list(itertools.islice(env.find_levels(text, source), MOST_LEVELS + 1))
    if len(drawings) > MOST_LEVELS:
        raise InputError(f"{source} has over {MOST_LEVELS:,} levels, the limit.")
    if not drawings:
        raise InputError(f"{source} holds no {type(env).__name__} level. See docs/environments.md.")
    held = {_spaced(drawing) for drawing in env.find_levels(held_out, "eval.levels")}
    kept = [drawing for drawing in drawings if _spaced(drawing) not in held]
    if count := len(drawings) - len(kept):
        fate = "they are not trained on" if kept else "so validation plays the training levels"
        warnings.warn(f"{count} level(s) of {source} are in eval.levels too; {fate}.", stacklevel=2)
    return env.read_levels(kept or drawings)


def _spaced(drawing: Drawing) -> tuple[str, ...]:
    return tuple(row.rstrip() for row in drawing.rows)


def with_groups(envs: VectorEnv, groups: int, shares: Sequence[int] = ()) -> VectorEnv:
    """Each tag gets one group, and the rest go to whichever is furthest below its share."""
    shares = shares or [1] * len(envs.specs)
    due = [groups * share / sum(shares) for share in shares]
    counts = [max(1, int(amount) - len(shares)) for amount in due]
    for _ in range(groups - sum(counts)):
        counts[max(range(len(due)), key=lambda at: due[at] - counts[at])] += 1
    specs = (dataclasses.replace(x, groups=n) for x, n in zip(envs.specs, counts, strict=True))
    return dataclasses.replace(envs, specs=tuple(specs))


def build_method(config: ConfigDict, section: str) -> Method:
    """For the "train" or "eval" section. In evaluation, each episode has a strategy of its own."""
    strata, training = config.strata, section == "train"
    if not strata.enabled:
        return StarPO()
    count = strata.strategies if training else config.eval.group_size
    return StraTA(
        StrataConfig(
            strategies=count,
            candidates=count * (strata.oversample if training and strata.diversity else 1),
            encoder=strata.encoder if training else "",
            top_fraction=strata.top_fraction,
            judgment_penalty=strata.judgment_penalty,
            min_std=strata.min_std,
            max_strategy=strata.max_strategy,
            max_judgment=strata.max_judgment * strata.judgment,
            max_reasoning=strata.max_reasoning,
            swapped=config.eval.swap_strategies and not training,
        )
    )


def build_context(config: ConfigDict, rules: EpisodeConfig) -> Context:
    """What a turn sees of the earlier ones."""
    rollout = config.rollout
    return context_for(rollout.context_mode, rollout.window, rules.max_turns, rules.is_chat)


def build_rollout(
    config: ConfigDict,
    method: Method,
    engine: Engine,
    tokenizer: Tokenizer,
    envs: VectorEnv,
    found: Survey,
    sampling: Sampling,
) -> tuple[Method, RolloutConfig, Codec]:
    """What `Method.agent` takes, sized for the text that was `found`."""
    settings, positions = config.rollout, engine.decoder.architecture.positions
    fits = not positions or settings.max_context <= positions
    require(config, "rollout.max_context", fits, f"at most the model's {positions} positions")
    plan = method.plan(tokenizer, checked_codec(tokenizer, envs, found), envs, found)
    context = build_context(config, envs.config)
    sizes = settings.max_context, settings.max_reply, context, plan.prefix_tokens
    budget = plan_budget(tokenizer, plan.codec, envs, found, *sizes)
    epilogue, held = plan.epilogue_tokens, budget.prefix + budget.suffix
    if epilogue and budget.context.windowed:  # the episode is read again, a context at a time
        sizes = 2**31, settings.max_reply, Context(envs.config.max_turns), plan.prefix_tokens
        whole = plan_budget(tokenizer, plan.codec, envs, found, *sizes).worst_case
        epilogue += max(0, min(whole, settings.max_context) - held)
    budget = dataclasses.replace(budget, epilogue=min(epilogue, (positions or 2**31) - held))
    rollout = RolloutConfig(engine, envs, budget, sampling, plan.rows_per_prefix)
    return plan.method, rollout, plan.codec


def build_algorithm(config: ConfigDict) -> tuple[AlgorithmConfig, FilterConfig, Custom]:
    """The `algorithm`, `filter` and `custom` settings, with the functions that they name."""
    own, keep = config.algorithm.to_dict(), config.filter.to_dict()
    own["estimator"] = estimator = estimators.get(own["estimator"])
    own["shaping"] = shapers.chosen(own["shaping"])
    own["loss_terms"] = loss_terms.chosen(own.pop("extra_loss"))
    own["critic"] = own["critic"] if estimator.traits.critic else None
    if own["aggregation"] == "auto":
        own["aggregation"] = estimator.traits.aggregation
    keep["score"] = filter_scores.get(keep["score"])
    return AlgorithmConfig(**own), FilterConfig(**keep), Custom(config.custom.to_dict())


def builtin_architecture(config: ConfigDict) -> Architecture:
    """The built-in model's shape, from the `builtin` settings."""
    size = config.builtin
    return Architecture(**size.to_dict(), head_dim=size.width // size.heads, tied_head=False)


def build_engine(
    config: ConfigDict,
    architecture: Architecture,
    mesh: Mesh,
    *,
    lora_scale: float | None = None,
    platform: Platform | None = None,
) -> Engine:
    """By default `lora_scale` is the config's, and `platform` that of the mesh's devices."""
    kv_heads, model, platform = architecture.kv_heads, config.model, platform or platform_of(mesh)
    divides = kv_heads % mesh.shape["tensor"] == 0
    require(config, "mesh.tensor", divides, f"a divisor of the model's {kv_heads} KV heads")
    dtype = platform.compute_type if model.dtype == "auto" else jnp.dtype(model.dtype)
    if lora_scale is None:
        lora_scale = config.lora.alpha / config.lora.rank if config.lora.rank else 1.0
    decoder = Decoder(architecture, dtype, lora_scale)
    kernel = platform.kernel_for(dtype, architecture.head_dim)
    network = Network(
        decoder=decoder,
        platform=platform,
        tuning=platform.tuning if model.tuning == "auto" else TUNINGS[model.tuning],
        cache_type=platform.cache_type if model.dtype == "auto" else dtype,
        remat=model.remat,
        kernel=kernel if model.attention == "auto" else None,
    )
    if (choice := config.rollout.gather_weights) != "auto":
        return Engine(network, gathers_weights=choice == "always")
    size = decoder.weight_count() * jnp.dtype(dtype).itemsize // mesh.shape["tensor"]
    return Engine(network, gathers_weights=platform.has_room_for(size, share=1 / 4))


def split_weights(config: ConfigDict, actor: Params) -> tuple[Params, dict[str, Params]]:
    """What is trained, and under LoRA what is frozen. Adapters that `actor` has are trained on."""
    if not config.lora.rank:
        return actor, {}
    key = jax.random.fold_in(jax.random.key(config.seed.train), 2**31 + 1)  # beyond any step's
    base, adapters = lora.detach(actor)
    frozen = {"base": jax.tree.map(lambda weight: weight.astype(lora.BASE_DTYPE), base)}
    adapters = adapters or lora.initial_adapters(base, config.lora.rank, config.lora.targets, key)
    if config.warm_start.data:  # RL must not be pulled back from what they taught
        frozen["reference"] = jax.tree.map(jnp.copy, adapters)
    return adapters, frozen
