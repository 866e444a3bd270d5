"""Tries a user's own functions on a made-up batch, so a fault shows before the long compile."""

import difflib
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from ragen_jax import build
from ragen_jax.algos import calls, rewards
from ragen_jax.algos.calls import Report
from ragen_jax.algos.filters import FilterConfig, filter_groups
from ragen_jax.algos.records import Batch, TokenBatch
from ragen_jax.algos.settings import Custom, asked_of
from ragen_jax.algos.statistics import last_token
from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.errors import InputError
from ragen_jax.extensions import Extension
from ragen_jax.learner.batches import targets_of
from ragen_jax.rollout.context import Context
from ragen_jax.waits import waiting

_MOST_NUMBERS = 2**24  # in an array of the made-up batch; a larger batch gets shorter replies


def check_functions(config: ConfigDict) -> None:
    """Raises for an exception, a wrong shape, a NaN, or a misspelt `custom` setting."""
    algorithm, keep, custom = build.build_algorithm(config)
    own = [x for x in algorithm.extensions(keep.score) if not x.is_builtin]
    if own or custom:  # a function that was added to the library may read `custom` too
        with waiting("Trying your functions on a made-up batch"):
            batch = Batch(**_made_up(config), settings=algorithm, custom=custom)
            inputs = (
                keep,
                build.build_context(config, EpisodeConfig(config.rollout.max_turns)),
                batch,
            )
            report, broken = jax.jit(lambda x: _rehearse(*inputs[:2], x))(batch)
            if error := calls.non_finite_error(own, report):
                _rehearse(*inputs)  # outside jit, which finds the line
                raise error
            for term, is_broken in zip(algorithm.loss_terms, broken, strict=True):
                if is_broken:
                    raise calls.blame(term, "has a gradient that is NaN or infinite.")
            if config.train.groups == config.train.group_size:
                _warn_of_swapped_axes(*inputs)
    _check_all_read(custom)


def _warn_of_swapped_axes(keep: FilterConfig, context: Context, batch: Batch) -> None:
    """With as many groups as episodes in each, a mix-up of the two axes breaks no shape."""
    longer = jax.tree.map(lambda x: np.concatenate([x, x[:1]]), batch)
    try:
        jax.eval_shape(lambda x: _rehearse(keep, context, x), longer)
    except InputError as error:
        warnings.warn(
            f"A function seems to mix up the axes group and episode. With one more group: {error}",
            stacklevel=2,
        )


def _made_up(config: ConfigDict) -> dict:
    """Ragged episodes of the run's sizes. The first group all fail, and the second all succeed."""
    rng, train, turns = np.random.default_rng(0), config.train, config.rollout.max_turns
    episodes = train.groups, train.group_size
    tokens = min(config.rollout.max_reply, max(2, _MOST_NUMBERS // (np.prod(episodes) * turns)))
    played = np.arange(turns) <= rng.integers(turns, size=(*episodes, 1))
    if train.group_size > 2:
        played[-1, -1] = False  # an episode that is left out
    mask = played[..., None] & (np.arange(tokens) <= rng.integers(tokens, size=(*played.shape, 1)))
    success, tied = rng.random(episodes) < 0.5, min(2, train.groups - 1)
    success[:, :2] = [False, True][: train.group_size]
    success[:tied] = np.arange(tied)[:, None]
    success &= played.any(-1)
    return {
        "token_rewards": (last_token(jnp.asarray(mask)) & success[..., None, None]).astype(
            np.float32
        ),
        "mask": mask,
        "log_probs": -rng.exponential(size=mask.shape).astype(np.float32) * mask,
        "entropies": rng.exponential(size=mask.shape).astype(np.float32) * mask,
        "states": rng.integers(1, 4, played.shape, np.uint32) * played,
        "valid": played & (rng.random(played.shape) < 0.8),
        "grounding": np.zeros(played.shape, np.float32),
        "success": success,
        "tags": np.arange(train.groups) * len(train.tags) // train.groups,
    }


def _rehearse(keep: FilterConfig, context: Context, batch: Batch) -> tuple[Report, list[Array]]:
    """The step without its models. Also says of each loss term whether its gradient is broken."""
    report: Report = {}
    batch = rewards.shape(jax.tree.map(jnp.asarray, batch), report, after_reference=False)
    selection = filter_groups(keep, batch, jax.random.key(0), report)
    values = batch.entropies / 4 if batch.settings.critic else None
    reference = batch.log_probs if batch.settings.needs_reference else None
    targets = context.by_sequence(targets_of(batch, selection, values, reference, report))
    return report, [_breaks_gradient(x, targets, report) for x in batch.settings.loss_terms]


def _breaks_gradient(term: Extension, batch: TokenBatch, report: Report) -> Array:
    calls.per_token(term, batch, report)
    current = {name: getattr(batch, name) for name in ("log_probs", "entropies", "values")}
    slopes = jax.grad(lambda x: calls.per_token(term, replace(batch, **x), {}).sum())(current)
    return ~jnp.isfinite(jnp.stack(jax.tree.leaves(slopes))).all()


def _check_all_read(custom: Custom) -> None:
    """A sweep may give all its cases a setting that only some read, so only a typo is refused."""
    asked = asked_of(custom)
    for name in sorted(set(custom) - asked):
        if meant := difflib.get_close_matches(name, asked - set(custom), n=1):
            raise InputError(f"No function reads custom.{name}. Did you mean custom.{meant[0]}?")
        warnings.warn(f"No function reads custom.{name}, so it has no effect.", stacklevel=2)
