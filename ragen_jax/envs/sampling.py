"""Random draws that environments share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

Drawn = TypeVar("Drawn")


def pick(allowed: Bool[Array, " options"], uniform: Float[Array, "*draws"]) -> Int[Array, "*draws"]:
    """A uniformly random allowed index for each number in [0, 1); 0 if nothing is allowed.

    Taking numbers instead of keys lets a caller draw all its randomness at once, which compiles
    and runs several times faster.
    """
    seen = jnp.cumsum(allowed)
    return jnp.argmax(seen > uniform[..., None] * seen[-1], -1)


def draw_until_accepted(
    draw: Callable[[PRNGKeyArray], tuple[Drawn, Bool[Array, ""]]], key: PRNGKeyArray, tries: int
) -> tuple[Drawn, Bool[Array, ""]]:
    """The first draw that reports itself acceptable, or the last of `tries`, with its verdict."""
    draw = jax.jit(draw)  # traced once for both uses below
    # Starting from a rejected blank keeps a single copy of `draw` in the program.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, key))
    _, (drawn, accepted) = jax.lax.while_loop(
        lambda carry: (carry[0] < tries) & ~carry[1][1],
        lambda carry: (carry[0] + 1, draw(jax.random.fold_in(key, carry[0]))),
        (0, blank),
    )
    return drawn, accepted
