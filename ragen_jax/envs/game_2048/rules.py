"""The rules of 2048, on square boards in which 0 is an empty cell."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ragen_jax.envs.sampling import pick

SLIDES = ("Up", "Right", "Down", "Left")


class Board(NamedTuple):
    tiles: Int[Array, "size size"]
    score: Int[Array, ""]


def _lines(size: int) -> np.ndarray:
    """`[slide, line, place]`: the cells of each line, from the wall that its tiles move to."""
    cells = np.arange(size**2).reshape(size, size)
    return np.stack([cells.T, cells[:, ::-1], cells.T[:, ::-1], cells])


def slide(tiles: Int[Array, "size size"], way: Array) -> tuple[Int[Array, "size size"], Array]:
    """The tiles after `SLIDES[way]`, and the sum of those that merging made."""
    cells = jnp.asarray(_lines(len(tiles)))[way]
    lines = _packed(tiles.ravel()[cells])
    # A tile joins the one before it, unless that one has itself just joined another.
    joins = [jnp.zeros(len(tiles), bool)]
    for place in range(1, len(tiles)):
        joins.append((lines[:, place] == lines[:, place - 1]) & ~joins[-1])
    joining = lines * jnp.stack(joins, -1)
    lines = _packed(lines - joining + jnp.roll(joining, -1, -1))
    return tiles.ravel().at[cells].set(lines).reshape(tiles.shape), 2 * joining.sum()


def possible_slides(tiles: Int[Array, "size size"]) -> Bool[Array, "4"]:
    """Which of `SLIDES` would change the board."""
    lines = tiles.ravel()[_lines(len(tiles))]
    nearer, further = lines[..., :-1], lines[..., 1:]
    return ((further > 0) & ((nearer == 0) | (nearer == further))).any((1, 2))


def has_pair(lines: Int[Array, "size size"]) -> Bool[Array, ""]:
    """Whether some line has two equal tiles with no other tile between them."""
    lines = _packed(lines)
    return ((lines[:, 1:] > 0) & (lines[:, 1:] == lines[:, :-1])).any()


def add_tile(
    tiles: Int[Array, "size size"], luck: Float[Array, "2"], two_prob: float
) -> Int[Array, "size size"]:
    """A 2 or a 4 in a random empty cell, of which there must be one."""
    cell, value = pick(tiles.ravel() == 0, luck[0]), jnp.where(luck[1] < two_prob, 2, 4)
    return tiles.ravel().at[cell].set(value).reshape(tiles.shape)


def _packed(lines: Int[Array, "line place"]) -> Int[Array, "line place"]:
    """Each line's tiles in their order, and then its empty cells."""
    places = jnp.cumsum(lines > 0, -1) - 1
    return (lines[..., None] * (places[..., None] == np.arange(lines.shape[-1]))).sum(-2)
