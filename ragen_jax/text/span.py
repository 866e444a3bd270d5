"""Variable-length sequences in fixed-capacity arrays, so text can live in a compiled program."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

_FEW_PARTS = 64  # up to here, comparing every position with every part compiles and runs faster


class Span(NamedTuple):
    """The first `length` entries of `data`; the rest are zero. Leading axes are batch axes."""

    data: Int[Array, "*batch capacity"]
    length: Int[Array, "*batch"]

    @property
    def capacity(self) -> int:
        return self.data.shape[-1]

    @property
    def mask(self) -> Array:
        return jnp.arange(self.capacity) < jnp.asarray(self.length)[..., None]


Text: TypeAlias = Span  # UTF-8 bytes, uint8
Tokens: TypeAlias = Span  # vocabulary ids, int32


def stack_rows(rows: Sequence[Sequence[int]], dtype: type = np.int32) -> Span:
    """Host sequences of unequal length as one batched span."""
    data: np.ndarray = np.zeros((len(rows), max(1, *map(len, rows))), dtype)
    for index, row in enumerate(rows):
        data[index, : len(row)] = list(row)
    return Span(jnp.asarray(data), jnp.asarray([len(row) for row in rows], jnp.int32))


def from_list(values: Sequence[int], dtype: type = np.int32) -> Span:
    """One host sequence."""
    data: np.ndarray = np.array(list(values) or [0], dtype)
    return Span(jnp.asarray(data), jnp.asarray(np.int32(len(values))))


def to_list(span: Span) -> list[int]:
    """One span, read back on the host."""
    return np.asarray(span.data)[: int(span.length)].tolist()


def take(table: Span, index: ArrayLike) -> Span:
    """Row `index` of a batched span."""
    return Span(jnp.asarray(table.data)[index], jnp.asarray(table.length)[index])


def cut(span: Span, start: ArrayLike, stop: ArrayLike, capacity: int | None = None) -> Span:
    """`span[start:stop]`, shortened to `capacity` if it is longer."""
    capacity = span.capacity if capacity is None else capacity
    length = jnp.clip(jnp.minimum(stop, span.length) - start, 0, capacity)
    source = jnp.asarray(start)[..., None] + jnp.arange(capacity)
    return _gather(span.data, source, length)


def resize(span: Span, capacity: int) -> Span:
    """The same content at another capacity; what does not fit is dropped."""
    padding = [(0, 0)] * (span.data.ndim - 1) + [(0, max(0, capacity - span.capacity))]
    return Span(jnp.pad(span.data, padding)[..., :capacity], jnp.minimum(span.length, capacity))


def when(condition: ArrayLike, span: Span) -> Span:
    """`span` where the condition holds, and nothing elsewhere."""
    condition = jnp.asarray(condition)
    return Span(jnp.where(condition[..., None], span.data, 0), jnp.where(condition, span.length, 0))


def either(condition: ArrayLike, span: Span, other: Span) -> Span:
    """`span` where the condition holds, and `other` elsewhere."""
    condition, capacity = jnp.asarray(condition), max(span.capacity, other.capacity)
    data = jnp.where(
        condition[..., None], resize(span, capacity).data, resize(other, capacity).data
    )
    return Span(data, jnp.where(condition, span.length, other.length))


def at_turn(spans: Span, turn: ArrayLike) -> Span:
    """From `[episode, turn]`, each episode's own `turn`. The rows stay on their devices."""
    return jax.vmap(take)(spans, jnp.broadcast_to(turn, len(spans.length)))


@functools.partial(jax.jit, static_argnames="capacity")
def concatenate(parts: Sequence[Span], capacity: int | None = None) -> Span:
    """The parts one after another. Batch axes broadcast; by default everything fits."""
    batch = jnp.broadcast_shapes(*(part.length.shape for part in parts))
    data = jnp.concatenate([jnp.broadcast_to(p.data, (*batch, p.capacity)) for p in parts], -1)
    capacity = data.shape[-1] if capacity is None else capacity
    # An output position reads further right by the padding of every part that ended before it.
    source = positions = jnp.arange(capacity)
    end = jnp.zeros((*batch, 1), jnp.int32)
    for part in parts:
        end += part.length[..., None]
        source += (positions >= end) * (part.capacity - part.length[..., None])
    return _gather(data, source, jnp.minimum(end[..., 0], capacity))


@functools.partial(jax.jit, static_argnames="capacity")
def flatten(parts: Span, capacity: int | None = None) -> Span:
    """Concatenates along the last batch axis: `[..., n, capacity]` becomes one span."""
    data = parts.data.reshape(*parts.data.shape[:-2], -1)
    capacity = data.shape[-1] if capacity is None else capacity
    ends, gaps = jnp.cumsum(parts.length, -1), parts.capacity - parts.length
    positions = jnp.arange(capacity)
    if ends.shape[-1] <= _FEW_PARTS:
        skipped = jnp.sum((positions >= ends[..., None]) * gaps[..., None], -2)
    else:
        mark = jnp.vectorize(
            lambda at, gap: jnp.zeros_like(positions).at[at].add(gap, mode="drop"),
            signature="(n),(n)->(c)",
        )
        skipped = jnp.cumsum(mark(ends, gaps), -1)
    return _gather(data, positions + skipped, jnp.minimum(ends[..., -1], capacity))


def _gather(data: Array, source: Array, length: Array) -> Span:
    batch = jnp.shape(length)
    source = jnp.broadcast_to(source, (*batch, source.shape[-1]))
    data = jnp.broadcast_to(data, (*batch, data.shape[-1]))
    gathered = Span(jnp.take_along_axis(data, source, -1, mode="clip"), length)
    return Span(jnp.where(gathered.mask, gathered.data, 0), length.astype(jnp.int32))
