"""Which rows go through the model together, seen from a body that only takes notes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.engine.batching import (
    MicroBatchSize,
    Schedule,
    Sequences,
    Shape,
    fold_prefix_groups,
    plan_shapes,
    static_widths,
)
from ragen_jax.engine.cache import Cache
from ragen_jax.engine.compaction import while_any
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.shapes import SHAPES
from ragen_jax.text.span import Tokens
from tests.engine.networks import network_of

QWEN = Decoder(SHAPES["Qwen/Qwen2.5-0.5B-Instruct"])
ACCELERATOR = network_of(QWEN, "accelerator")


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("group_size", "size", "minibatch"),
    [
        (12, MicroBatchSize(0, rows=5), 24),
        (12, MicroBatchSize(600), 24),
        (2, MicroBatchSize(2000), 24),
        (1, MicroBatchSize(1), 24),
        (16, MicroBatchSize(10**6), 24),
        (2, MicroBatchSize(10**6), 20),
        (2, MicroBatchSize(10**6), 64),
    ],
)
def test_each_wanted_row_runs_once_and_whole_after_its_own_prefix(
    devices, group_size, size, minibatch
):
    rng, groups = np.random.default_rng(0), 48 // group_size
    lengths, wanted = rng.integers(1, 201, 48), rng.random(48) < 0.7
    tokens = Tokens(jnp.zeros((48, 200), int), jnp.asarray(lengths))
    prefixes = Tokens(jnp.arange(groups)[:, None], jnp.ones(groups, int))
    batch = Sequences(prefixes, tokens, tokens, tokens.data)

    def note(micro_batch, notes):
        own, rows = micro_batch.sequences, len(micro_batch.rows)
        assert rows // devices <= size.rows_at(own.tokens.capacity)
        prefix = own.prefixes.data[:, 0].repeat(rows // len(own.prefixes.length))
        seen = jnp.stack([micro_batch.take(notes)[:, 0] + 1, own.tokens.length, prefix], 1)
        return micro_batch.put(notes, seen)

    @jax.jit
    def walk():
        inputs = ACCELERATOR, Schedule(size, minibatch, 200), batch, wanted
        return fold_prefix_groups(*inputs, lambda x, y: x.fold(note, y), jnp.zeros((48, 3), int))

    with jax.set_mesh(make_mesh(devices)):
        notes = np.asarray(walk())
    expected = np.stack([np.ones(48), lengths, np.arange(48) // group_size], 1)
    np.testing.assert_array_equal(notes, expected * wanted[:, None])


def test_a_budget_of_tokens_gives_shorter_rows_more_company():
    found = plan_shapes(ACCELERATOR, Schedule(MicroBatchSize(8000), 32, 2600), 16, 240, 3360)
    assert found == (16, 1, [Shape(3360, 2), Shape(1680, 4)])


def test_both_limits_hold_and_prefixes_count():
    size = MicroBatchSize(8000, rows=3)
    assert (size.rows_at(1000), size.rows_at(4000), size.rows_at(9000)) == (3, 2, 1)
    _, prefixes, _ = plan_shapes(
        ACCELERATOR, Schedule(MicroBatchSize(8000), 128, 500), 1, 1500, 500
    )
    assert prefixes == 4


@pytest.mark.parametrize(("usual", "widths"), [(2600, [1680, 3360]), (500, [504, 3360])])
def test_an_accelerator_compiles_two_widths(usual, widths):
    assert static_widths(ACCELERATOR, usual, 3360) == widths


@pytest.mark.parametrize(("capacity", "widths"), [(120, [120]), (187, [48, 187])])
def test_short_rows_get_a_width_of_their_own_only_in_far_more_room(capacity, widths):
    assert static_widths(ACCELERATOR, 43, capacity) == widths


def test_a_small_model_does_not_pad_long_rows_to_over_twice_their_length():
    small = network_of(QWEN, worth_compiling=2**30)
    assert static_widths(small, 155, 393) == [160, 393] and static_widths(small, 155, 300) == [300]


def test_the_batch_shrinks_as_rows_finish():
    def advance(cache, work):
        left, sizes = work
        return cache, (jnp.maximum(left - 1, 0), jnp.where(left > 0, 10 * sizes + len(left), sizes))

    left, blank = jnp.array([1, 4, 0, 2, 1, 3, 1, 2]), jnp.zeros((8, 1, 1, 1, 1))
    cache, work = Cache(blank, blank, 0 * left), (left, 0 * left)
    _, (left, sizes) = while_any(lambda work: work[0] > 0, advance, cache, work, (2, 8))
    assert sizes.tolist() == [8, 8422, 0, 84, 8, 842, 8, 84] and not left.any()
