"""A training state as the items of a checkpoint, and back."""

import warnings
from pathlib import Path

from jax.sharding import Mesh

from ragen_jax.diagnostics.monitor import Monitor
from ragen_jax.learner.state import Frozen, TrainState
from ragen_jax.runs.checkpoints import FROZEN, Damaged, restore, saved_steps
from ragen_jax.sharding import PyTree


def checkpoint_items(state: TrainState) -> dict[str, PyTree]:
    """The actor is an item of its own, so that evaluation reads nothing else."""
    optimizer = {"step": state.step, "moments": state.moments}
    return {**state.trainable, "optimizer": optimizer, "watch": state.monitor._asdict()}


def restore_newest(
    folder: Path, mesh: Mesh, like: TrainState, frozen: Frozen
) -> tuple[TrainState, Frozen]:
    """From the newest checkpoint in `folder` that is whole. The last two give the shapes."""
    wanted, faults = checkpoint_items(like) | {FROZEN: frozen}, []
    for step in reversed(saved_steps(folder)):
        try:
            items = restore(folder, step, mesh, wanted)
        except Damaged as fault:
            faults.append(fault)
            continue
        frozen = items.pop(FROZEN)
        for passed_over in faults:
            warnings.warn(f"{passed_over} The run falls back to step {step}.", stacklevel=2)
        optimizer, monitor = items.pop("optimizer"), Monitor(**items.pop("watch"))
        return TrainState(optimizer["step"], items, optimizer["moments"], monitor), frozen
    raise faults[0]
