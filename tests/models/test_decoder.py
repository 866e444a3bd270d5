import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.cache import empty_cache
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.heads import language_logits, log_prob_and_entropy, next_token_log_probs
from ragen_jax.text.span import stack_rows

TINY = Architecture(
    vocab_size=40, width=16, layers=2, heads=4, kv_heads=2, head_dim=8, mlp_width=24
)
DECODER = Decoder(dataclasses.replace(TINY, tied_head=False, qkv_bias=True, qk_norm=True))
run = jax.jit(DECODER.run)


def random_rows(seed, lengths):
    rng = np.random.default_rng(seed)
    return [rng.integers(TINY.vocab_size, size=length).tolist() for length in lengths]


PREFIXES = random_rows(0, [5, 3])
ROWS = random_rows(1, [7, 2, 4, 6])


def after_prefixes(prefixes, rows):
    """Whole sequences, and where each row starts in its own."""
    heads = [prefix for prefix in prefixes for _ in range(len(rows) // len(prefixes))]
    return stack_rows([a + b for a, b in zip(heads, rows, strict=True)]), list(map(len, heads))


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)

    def randomize(path, leaf):
        return rng.normal(path[-1].key == "scale", 0.3, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(DECODER.initial_params, jax.random.key(0))
    return jax.device_put(jax.tree.map_with_path(randomize, shapes))


@pytest.mark.parametrize(
    ("capacity", "width", "prefixes"),
    [(13, 4, PREFIXES), (601, 200, [[]])],
    ids=["small-blocks-after-a-prefix", "full-size-blocks"],
)
def test_cached_turns_equal_one_forward_pass(params, capacity, width, prefixes):
    # The first row fills the cache, whose last block overlaps the one before it.
    span_lengths = [
        [width, 1, 0, width - 1],
        [1, 1, 1, 0],
        [width, 0, 2, 1],
        [width, width - 2, 1, 0],
    ]
    spans = [random_rows(seed, lengths) for seed, lengths in enumerate(span_lengths)]
    prefix = run(params, stack_rows(prefixes))[1] if prefixes[0] else None
    cache = empty_cache(DECODER.architecture, 4, capacity, jnp.float32)
    rows, states = [[] for _ in range(4)], [[] for _ in range(4)]
    for span in spans:
        hidden, cache = run(params, stack_rows(span), prefix, cache)
        for row, ids in enumerate(span):
            rows[row] += ids
            states[row].extend(np.asarray(hidden)[row, : len(ids)])

    whole, starts = after_prefixes(prefixes, rows)
    expected = np.asarray(run(params, whole)[0])
    assert cache.length.tolist() == list(map(len, rows))
    for row, start in enumerate(starts):
        stop = start + len(rows[row])
        np.testing.assert_allclose(states[row], expected[row, start:stop], atol=1e-4)


def score(params, hidden, counted):
    return jnp.sum(next_token_log_probs(params, hidden, TINY.vocab_size, 1.0)[..., 3] * counted)


@pytest.mark.parametrize("remat", ["elementwise", "full"])
def test_gradients_with_a_shared_prefix_and_remat_equal_those_of_plain_sequences(params, remat):
    def shared(params):
        decoder, tokens = DECODER.clone(remat=remat), stack_rows(ROWS)
        _, prefix = decoder.run(params, stack_rows(PREFIXES))
        return score(params, decoder.run(params, tokens, prefix)[0], tokens.mask)

    def plain(params):
        whole, starts = after_prefixes(PREFIXES, ROWS)
        counted = whole.mask & (np.arange(whole.capacity) >= np.array(starts)[:, None])
        return score(params, DECODER.run(params, whole)[0], counted)

    result, expected = jax.device_get(
        [jax.jit(jax.value_and_grad(f))(params) for f in (shared, plain)]
    )
    chex.assert_trees_all_close(result, expected, rtol=1e-3, atol=1e-4)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(result[1]))


def test_bfloat16_stays_close_to_float32(params):
    @functools.partial(jax.jit, static_argnums=0)
    def logits(dtype):
        decoder = DECODER.clone(dtype=dtype)
        _, prefix = decoder.run(params, stack_rows(PREFIXES))
        cache = empty_cache(decoder.architecture, len(ROWS), 9, dtype)
        hidden, _ = decoder.run(decoder.cast(params), stack_rows(ROWS), prefix, cache)
        assert hidden.dtype == dtype
        return language_logits(params, hidden)

    exact, rounded = np.asarray(logits(jnp.float32)), np.asarray(logits(jnp.bfloat16))
    assert rounded.dtype == jnp.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)


def test_padded_vocabulary_ids_get_no_mass_and_no_gradient(params):
    hidden = np.random.default_rng(0).normal(size=(3, TINY.width)).astype(np.float32)
    known = 33

    def entropy(table):
        log_probs = next_token_log_probs({"embedding": table}, hidden, known, 0.7)
        return log_prob_and_entropy(log_probs, jnp.zeros(3, int))[1].sum(), jnp.exp(log_probs)

    table = np.asarray(params["embedding"])
    (total, probs), gradient = jax.jit(jax.value_and_grad(entropy, has_aux=True))(table)
    expected = np.exp(hidden @ table[:known].T / 0.7)
    expected /= expected.sum(-1, keepdims=True)
    np.testing.assert_allclose(probs, np.pad(expected, [(0, 0), (0, 7)]), rtol=1e-4)
    np.testing.assert_allclose(total, -np.sum(expected * np.log(expected)), rtol=1e-4)
    assert np.isfinite(gradient).all() and not np.any(np.asarray(gradient)[known:])
