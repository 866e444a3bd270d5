"""A loop over the rows of a batch in which those that have finished stop costing compute."""

import itertools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
from jaxtyping import Array, Bool

from ragen_jax.engine.cache import Cache
from ragen_jax.engine.subset import Subset
from ragen_jax.sharding import by_shard

Work = TypeVar("Work")  # a tree of arrays with a leading axis of rows
AnyCache = TypeVar("AnyCache")
Unfinished: TypeAlias = Callable[[Work], Bool[Array, " rows"]]
Advance: TypeAlias = Callable[[AnyCache, Work], tuple[AnyCache, Work]]

FEWEST_ROWS = 2  # for a single row, XLA on CPU copies the whole cache at every write


def most_on_a_shard(rows: Bool[Array, " rows"]) -> Array:
    """How large a `Subset` must be to hold these."""
    return by_shard(rows).sum(1).max()


def while_any(
    unfinished: Unfinished[Work],
    advance: Advance[Cache, Work],
    cache: Cache,
    work: Work,
    shrink_by: tuple[int, ...],
) -> tuple[Cache, Work]:
    """Calls `advance`, which must leave finished rows as they are, until none is unfinished.

    It is given all rows at first, and then smaller subsets as soon as the unfinished rows of
    every shard fit in them.
    """

    def until(few: int, cache: Cache, work: Work) -> tuple[Cache, Work]:
        return jax.lax.while_loop(
            lambda loop: most_on_a_shard(unfinished(loop[1])) > few,
            lambda loop: advance(*loop),
            (cache, work),
        )

    rows = by_shard(cache.length).shape[1]
    smaller = (min(rows, max(FEWEST_ROWS, -(-rows // factor))) for factor in shrink_by)
    sizes = sorted({rows, *smaller, 0}, reverse=True)
    cache, work = until(sizes[1], cache, work)
    for size, few in itertools.pairwise(sizes[1:]):
        subset = Subset.covering(unfinished(work), size)
        narrow = cache._replace(length=subset.take(cache.length), subset=subset)
        narrow, part = until(few, narrow, subset.take(work))
        cache = Cache(narrow.keys, narrow.values, subset.put(cache.length, narrow.length))
        work = subset.put(work, part)
    return cache, work
