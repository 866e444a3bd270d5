"""The 2x2 Rubik's cube."""

from ragen_jax.envs.rubikscube.env import RubiksCube

__all__ = ["RubiksCube"]
