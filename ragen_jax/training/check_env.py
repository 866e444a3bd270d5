"""An environment's own checks, and then those that need the model's tokenizer."""

import dataclasses
import functools
from collections.abc import Iterator

from ml_collections import ConfigDict

from ragen_jax import build
from ragen_jax.envs.checks import Finding, checks_for, run_checks
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.rollout.planning import checked_codec, plan_budget, survey
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.experiment import builtin_tokenizer, named_model

_EPISODES = 32


def check_environments(config: ConfigDict) -> Iterator[tuple[str, Finding]]:
    """Each training tag, with the result of each check on it."""
    whole, tokenizer = build.build_envs(config, "train"), named_model(config, weights=False)[1]
    for spec in whole.specs:
        envs = dataclasses.replace(whole, specs=(spec,), group_size=1)
        checks = checks_for(spec, envs.config)
        checks["token parity and context"] = functools.partial(
            _check_tokens, config, build.with_groups(envs, _EPISODES), tokenizer
        )
        yield from ((spec.tag, finding) for finding in run_checks(checks))


def _check_tokens(config: ConfigDict, envs: VectorEnv, tokenizer: Tokenizer | None) -> None:
    found, settings = survey(envs, _EPISODES), config.rollout
    tokenizer = tokenizer or builtin_tokenizer(config, envs, found)
    codec, context = (
        checked_codec(tokenizer, envs, found),
        build.build_context(config, envs.config),
    )
    plan_budget(tokenizer, codec, envs, found, settings.max_context, settings.max_reply, context)
