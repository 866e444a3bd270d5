"""Numbers that describe evaluated episodes."""

import numpy as np

from ragen_jax.rollout.trajectories import Trajectories


def summarize(trajectories: Trajectories, group_size: int) -> dict[str, float]:
    """`pass@k` is the share of levels solved by at least one of their k = `group_size` episodes."""
    turns = max(int(trajectories.played.sum()), 1)
    measures = {
        "success": trajectories.success.mean(),
        "num_actions": trajectories.num_actions.mean(),
        f"pass@{group_size}": trajectories.success.reshape(-1, group_size).any(-1).mean(),
        "action_is_valid": trajectories.turns.valid.sum() / turns,
        "action_is_effective": trajectories.turns.effective.sum() / turns,
        "reward": trajectories.returns.mean(),
        "truncated": trajectories.truncated.mean(),
        "split_fallback": trajectories.split_fallback.mean(),
    }
    return {name: float(value) for name, value in measures.items()}


def success_by_length(success: np.ndarray, lengths: np.ndarray) -> dict[int, tuple[int, float]]:
    """For each length of the shortest solution: its episodes, and their success rate."""
    return {
        int(length): (int(np.sum(lengths == length)), float(success[lengths == length].mean()))
        for length in np.unique(lengths[lengths >= 0])
    }
