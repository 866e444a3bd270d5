"""How a batch is cut into micro-batches: by a budget of tokens, and at a few static widths.

Sequences that share a prefix stay together, so the prefix runs once for all their micro-batches.
They are taken longest first, each micro-batch at the narrowest width that holds it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ragen_jax.engine.network import Network
from ragen_jax.sharding import PyTree, constrain, row_shards
from ragen_jax.text.span import Tokens, resize, take

_WIDTH_STEP, _NARROWEST, _WIDE = 8, 64, 256
_TOKENS_WORTH_COMPILING = 16  # a width must have this many times `worth_compiling` activations

Carry = TypeVar("Carry")


class Sequences(NamedTuple):
    """What the decoder is trained on. Each prefix serves a run of adjacent rows."""

    prefixes: Tokens
    tokens: Tokens
    replies: Tokens  # [row, turn]: what is predicted
    positions: Int[Array, "row turn token"]  # the index in `tokens` that predicts each reply token


@dataclass(frozen=True)
class MicroBatchSize:
    """The most that one device takes in one pass. One of the two may be 0, for no limit."""

    tokens: int
    rows: int = 0

    def rows_at(self, width: int) -> int:
        return self.count(width, rows_each=1)

    def count(self, tokens_each: int, rows_each: int) -> int:
        """How many things of this size fit; at least one."""
        limits = (self.tokens, tokens_each), (self.rows, rows_each)
        return max(1, min(most // each for most, each in limits if most))


@dataclass(frozen=True)
class Schedule:
    """All that is static about a batch's micro-batches."""

    size: MicroBatchSize
    minibatch: int  # rows that one optimizer update takes, over all devices
    usual_width: int  # tokens that few rows exceed
    run: int = 0  # the rows of one prefix that are usually wanted together; 0 is all


class MicroBatch(NamedTuple):
    sequences: Sequences
    rows: Int[Array, " row"]  # in the batch; past its end for a row that only pads

    def take(self, tree: PyTree) -> PyTree:
        """Its rows of arrays that cover the batch. A padding row gets zeros."""

        def own(x: Array) -> Array:
            return jnp.take(x, self.rows, 0, mode="fill", fill_value=0)

        return constrain(jax.tree.map(own, tree), "rows")

    def put(self, whole: Array, part: Array) -> Array:
        return whole.at[self.rows].set(part, mode="drop")


class Shape(NamedTuple):
    width: int
    rows: int  # of each prefix


@dataclass(frozen=True)
class PrefixGroup:
    """The prefixes that run together, and the rows that continue each, longest first."""

    batch: Sequences
    shapes: list[Shape]  # widest first
    prefixes: Tokens
    rows: Int[Array, "prefix member"]
    lengths: Int[Array, "prefix member"]  # 0 for a row that is not wanted

    def fold(self, body: Callable[[MicroBatch, Carry], Carry], carry: Carry) -> Carry:
        """Calls `body` on each micro-batch. It is traced once for each width."""

        def visit(shape: Shape, first: Array, index: Array, carry: Carry) -> Carry:
            return body(self._micro_batch(shape, first + index * shape.rows), carry)

        longest, done = self.lengths.max(0), jnp.int32(0)
        narrower = [*(shape.width for shape in self.shapes[1:]), 0]
        for shape, next_width in zip(self.shapes, narrower, strict=True):
            count = -(-jnp.maximum(jnp.sum(longest > next_width) - done, 0) // shape.rows)
            carry = jax.lax.fori_loop(0, count, functools.partial(visit, shape, done), carry)
            done += count * shape.rows
        return carry

    def _micro_batch(self, shape: Shape, first: Array) -> MicroBatch:
        members = first + jnp.arange(shape.rows)
        real = jnp.take(self.lengths, members, 1, mode="fill", fill_value=0) > 0
        rows = jnp.take(self.rows, members, 1, mode="clip")
        blank = MicroBatch(self.batch, jnp.where(real, rows, len(self.batch.positions)).ravel())
        own = blank.take((resize(self.batch.tokens, shape.width), *self.batch[2:]))
        return blank._replace(sequences=Sequences(self.prefixes, *own))


def fold_prefix_groups(
    network: Network,
    schedule: Schedule,
    batch: Sequences,
    wanted: Bool[Array, " row"],
    body: Callable[[PrefixGroup, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `body` on each group of prefixes that has a `wanted` row."""
    group_size = len(wanted) // len(batch.prefixes.length)
    schedule = replace(schedule, minibatch=math.gcd(schedule.minibatch, len(wanted)))
    run, together, shapes = plan_shapes(
        network, schedule, group_size, batch.prefixes.capacity, batch.tokens.capacity
    )
    lengths = jnp.where(wanted, batch.tokens.length, 0)
    # Sorted within each prefix, so that its wanted rows fill as few runs as they can.
    rows = jnp.argsort(-lengths.reshape(-1, group_size), 1)
    rows = (rows + group_size * jnp.arange(len(rows))[:, None]).reshape(-1, run)
    longest = lengths[rows[:, 0]]
    rows = rows[jnp.argsort(-longest)].reshape(-1, together, run)

    def visit(index: Array, carry: Carry) -> Carry:
        own = rows[index]
        prefixes = constrain(take(batch.prefixes, own[:, 0] // group_size), "rows")
        return body(PrefixGroup(batch, shapes, prefixes, own, lengths[own]), carry)

    return jax.lax.fori_loop(0, -(-jnp.count_nonzero(longest) // together), visit, carry)


def plan_shapes(
    network: Network, schedule: Schedule, group_size: int, prefix: int, capacity: int
) -> tuple[int, int, list[Shape]]:
    """The rows in a run, the runs that go together over all devices, and a run's shapes.

    A run is the rows of one prefix that one device has of one minibatch. `prefix` and
    `capacity` are the most tokens of a prefix and of a row.
    """
    shards = 1 if schedule.minibatch % row_shards() else row_shards()  # such as a few strategies
    on_device = schedule.minibatch // shards
    run = math.gcd(group_size, on_device, schedule.run)
    room = schedule.size.count(prefix + run * capacity, rows_each=run)
    runs = max(count for count in range(1, room + 1) if on_device // run % count == 0)

    def shape_at(width: int) -> Shape:
        passes = -(-run // min(run, schedule.size.rows_at(width)))
        return Shape(width, -(-run // passes))

    widths = static_widths(network, schedule.usual_width, capacity)
    return run, runs * shards, [shape_at(width) for width in reversed(widths)]


def static_widths(network: Network, usual: int, capacity: int) -> list[int]:
    """Ascending. They are shares of the `usual` most tokens, so room beyond that costs no time."""
    tuning = network.tuning
    worth = _TOKENS_WORTH_COMPILING * tuning.worth_compiling / network.activations
    widest = min(usual, capacity * tuning.narrow_share)
    widths = {_WIDTH_STEP * math.ceil(widest * x / _WIDTH_STEP) for x in tuning.width_shares}
    narrower = sorted(x for x in widths if max(_NARROWEST, worth) <= x < capacity)
    roomy = capacity >= max(_NARROWEST, 3 * usual) or capacity >= max(_WIDE, 2 * usual)
    if not narrower and roomy:  # as a window's turns often are
        narrower = [max(widths)]
    return [*narrower, capacity]


def rows_at(x: Array, indices: Array) -> Array:
    """`x[row][indices[row]]` for each row, which keeps a row on its device."""
    return jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(x, indices)
