"""Sokoban: push every box onto a target."""

from ragen_jax.envs.sokoban.env import Sokoban
from ragen_jax.envs.sokoban.rules import Level

__all__ = ["Level", "Sokoban"]
