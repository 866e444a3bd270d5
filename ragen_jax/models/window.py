"""Sliding-window attention: in some layers a token sees only the last few positions."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from ragen_jax.models.architecture import Architecture

_UNLIMITED = 2**30


@struct.dataclass
class Window:
    """In a scan over layers of both kinds, whether it `applies` is known only as the scan runs."""

    size: int = struct.field(pytree_node=False)  # in positions, the query's own included
    applies: Bool[Array, ""] | None = None  # None if it always does

    def first_seen(self, queries: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The earliest position that a query at each of these sees. It may be negative."""
        size = self.size if self.applies is None else jnp.where(self.applies, self.size, _UNLIMITED)
        return queries - size + 1


def window_of(architecture: Architecture, layer: int | Array) -> Window | None:
    """`layer` may be the index of a scan. None stands for full attention."""
    slides = np.isin(np.arange(architecture.layers), architecture.sliding_layers)
    if isinstance(layer, int):
        return Window(architecture.window) if slides[layer] else None
    if not slides.any():
        return None
    return Window(architecture.window, None if slides.all() else jnp.asarray(slides)[layer])


def within(window: Window | None, visible: Array, queries: Array, keys: Array) -> Array:
    """`visible`, less the keys that have left the window. Both positions have one origin."""
    return visible if window is None else visible & (keys >= window.first_seen(queries))
