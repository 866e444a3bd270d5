"""The groups of a step that are saved for people to read, with what the step made of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from ragen_jax.algos.filters import Selection
from ragen_jax.algos.records import Batch, TokenBatch
from ragen_jax.rollout.trajectories import Trajectories

SAMPLE = "sample"  # in a report, where it stands in place of a section's metrics


class Sample(NamedTuple):
    """Whole groups, with a row an episode."""

    rows: Int[Array, " episode"]  # in the batch
    kept: Bool[Array, " episode"]  # by the filter
    returns: Float[Array, " episode"]  # after shaping, as the filter saw them
    tokens: Int[Array, "episode turn"]  # that were trained on
    advantages: Float[Array, "episode turn"]  # the sum over those
    trajectories: Any = None  # less what only the model reads


def choose(
    count: int,
    batch: Batch,
    selection: Selection,
    targets: TokenBatch,
    key: Key[Array, ""],
    report: dict[str, Any],
) -> None:
    """Adds `count` random groups to `report`, kept and dropped ones in turns; with -1, all."""
    if not count:
        return
    (groups, size, turns, _), kept = batch.mask.shape, selection.kept
    chosen = jnp.arange(groups)
    if 0 < count < groups:
        order = jax.random.permutation(jax.random.fold_in(key, 2), groups)
        places = jnp.where(kept[order], 2 * kept[order].cumsum(), 2 * (~kept[order]).cumsum() + 1)
        chosen = jnp.sort(order[jnp.argsort(places)[:count]])
    rows = (chosen[:, None] * size + jnp.arange(size)).ravel()
    by_turn = targets.mask, jnp.where(targets.mask, targets.advantages, 0)
    tokens, advantages = (x.sum(-1).reshape(-1, turns)[rows] for x in by_turn)
    report[SAMPLE] = Sample(
        rows, kept[rows // size], batch.returns.ravel()[rows], tokens, advantages
    )


def with_episodes(report: dict[str, Any], trajectories: Trajectories) -> dict[str, Any]:
    """Call it under `jit`. Indexing each array eagerly is slow, and can deadlock CPU processes."""
    if SAMPLE not in report:
        return report
    dialogue = trajectories.dialogue._replace(system_prefixes=None, prompts=None)  # type: ignore[arg-type]
    turns = trajectories.turns._replace(log_probs=None)  # type: ignore[arg-type]
    sample, read = report[SAMPLE], trajectories._replace(dialogue=dialogue, turns=turns)
    own = jax.tree.map(lambda x: x[sample.rows], read)
    return report | {SAMPLE: sample._replace(trajectories=own)}


def with_info(sample: Sample, info: np.ndarray) -> Sample:
    """Adds what a host environment said of each episode, which never goes to a device."""
    own = info[np.asarray(sample.rows)]
    return sample._replace(trajectories=sample.trajectories._replace(info=own))
