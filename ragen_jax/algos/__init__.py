"""The maths of training: arrays in, arrays out."""

from ragen_jax.algos.filters import select_groups

__all__ = ["select_groups"]
