"""Which groups of a batch are worth an update."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def top_k(
    scores: Float[Array, " group"], share: float, include_zero: bool
) -> Bool[Array, " group"]:
    """The max(1, int(share x groups)) highest scores; the earlier group wins a tie.

    With the in-group reward std as score this is StarPO-S's filter (arXiv 2504.20073). Without
    `include_zero`, a group that scores 0 is never kept.
    """
    eligible = jnp.ones_like(scores, bool) if include_zero else scores != 0
    rank = jnp.argsort(jnp.argsort(jnp.where(eligible, -scores, jnp.inf), stable=True))
    return eligible & (rank < max(1, int(share * len(scores))))
