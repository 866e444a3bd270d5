"""2048, the game of sliding tiles."""

from ragen_jax.envs.game_2048.env import Game2048

__all__ = ["Game2048"]
