"""The engine's passes, on each tuning, against the plain decoder on whole sequences."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.engine.batching import MicroBatchSize, Schedule, Sequences
from ragen_jax.engine.context import ContextSize
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.platform import TUNINGS
from ragen_jax.engine.sampler import Sampling
from ragen_jax.mesh import make_mesh
from ragen_jax.models import lora
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.heads import log_prob_and_entropy, next_token_log_probs
from ragen_jax.sharding import weight_shardings
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import resize, stack_rows, take, to_list
from tests.engine.networks import network_of, plain_logits, random_like

TINY = Architecture(
    vocab_size=40, width=16, layers=2, heads=4, kv_heads=2, head_dim=8, mlp_width=24
)
DECODER = Decoder(
    dataclasses.replace(TINY, tied_head=False, qkv_bias=True, qk_norm=True), lora_scale=0.5
)
VOCAB = TINY.vocab_size


def random_rows(seed, lengths):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCAB, size=length).tolist() for length in lengths]


@pytest.fixture(scope="module")
def params():
    """With adapters on only some of the layers that are fused together."""
    base = DECODER.param_shapes()
    adapters = lora.initial_adapters(base, 2, ["key", "value", "up", "down"], jax.random.key(0))
    return random_like(lora.attach(base, adapters))


@functools.partial(jax.jit, static_argnums=0)
def plain_log_probs(decoder, params, ids):
    """Of each token after the first."""
    every = jax.nn.log_softmax(plain_logits(decoder, params, ids))
    return jnp.take_along_axis(every[:, :-1], ids[:, 1:, None], -1)[..., 0]


SYSTEM, FIRST_PROMPTS = random_rows(0, [4]), random_rows(1, [5, 12])
# For each turn, the lengths of four rows' prompts and replies.
TURNS = [
    ([0, 0, 0, 0], [9, 1, 0, 30]),
    ([7, 0, 20, 1], [40, 0, 3, 50]),
    ([9, 3, 0, 0], [80, 4, 0, 0]),
]
NEVER_STOPS = Codec(
    *[None] * 3, np.zeros(VOCAB, bool), np.zeros((2, VOCAB), int), None, None, None, VOCAB
)


def converse(engine, params, mesh=(1, 1, 1)):
    """Each row's ids, where the sampled ones are, and their log-probs."""
    mesh, size = make_mesh(*mesh), ContextSize(12, 160, 120, 8)
    params = jax.device_put(params, weight_shardings(mesh, params))

    @jax.jit
    def begin(params):
        inputs = stack_rows(SYSTEM), jnp.zeros(2, int), stack_rows(FIRST_PROMPTS)
        return engine.prepare(params), *engine.open_context(
            params, *inputs, group_size=2, size=size
        )

    @jax.jit
    def turn(weights, context, prompts, max_new_tokens):
        context, reply = engine.generate(
            weights,
            engine.prefill(weights, context, prompts),
            codec=jax.tree.map(jnp.asarray, NEVER_STOPS),
            keys=jax.random.split(jax.random.key(0), 4),
            max_new_tokens=max_new_tokens,
            max_reply=80,
            sampling=Sampling(),
        )
        return context.placed(), reply

    with jax.set_mesh(mesh):
        weights, context, taken = begin(params)
        assert taken.tolist() == [5, 5, 9, 9]  # the second prompt outgrows the prefix
        ids = [SYSTEM[0] + FIRST_PROMPTS[row // 2][:count] for row, count in enumerate(taken)]
        sampled, log_probs = [[] for _ in ids], [[] for _ in ids]
        for seed, (prompt_lengths, reply_lengths) in enumerate(TURNS):
            prompts = random_rows(seed, prompt_lengths)
            inputs = resize(stack_rows(prompts), 20), np.array(reply_lengths)
            context, reply = turn(weights, context, *inputs)
            reply = jax.device_get(reply)
            assert reply.tokens.length.tolist() == reply_lengths
            for row, count in enumerate(reply_lengths):
                ids[row] += prompts[row] + to_list(take(reply.tokens, row))
                sampled[row] += range(len(ids[row]) - count, len(ids[row]))
                log_probs[row] += reply.log_probs[row, :count].tolist()
    return ids, sampled, log_probs, context


def largest_gap(params, ids, sampled, log_probs, _, decoder=DECODER):
    plain = np.asarray(plain_log_probs(decoder, params, stack_rows(ids).data))
    return max(
        abs(plain[row, np.array(at) - 1] - log_probs[row]).max() for row, at in enumerate(sampled)
    )


@pytest.fixture(scope="module")
def scanned(params):
    return converse(Engine(network_of(DECODER, cache_block=16, worth_compiling=1)), params)


def test_scanned_decoding_equals_one_plain_pass(params, scanned):
    assert largest_gap(params, *scanned) < 1e-4


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_unrolled_decoding_gives_the_same_tokens_through_every_length(
    params, scanned, monkeypatch, mesh
):
    monkeypatch.setattr("ragen_jax.engine.unrolled._SHORTEST", 8)
    monkeypatch.setattr("ragen_jax.engine.unrolled._LENGTH_STEP", 8)
    network = network_of(DECODER, "accelerator", cache_block=16, worth_compiling=1)
    found = converse(Engine(network, gathers_weights=True), params, mesh)
    cache = found[-1].cache
    # Some rows outgrow each short copy, and some stay within the first.
    assert cache.short_lengths == (40, 72) and cache.length.min() < 28 < 72 < cache.length.max()
    assert found[0] == scanned[0] and largest_gap(params, *found) < 1e-4


@pytest.mark.parametrize(
    ("tuning", "dtype", "cache_type", "most"),
    [
        ("cpu", jnp.bfloat16, jnp.bfloat16, 0.2),
        ("accelerator", jnp.bfloat16, jnp.bfloat16, 0.2),
        ("accelerator", jnp.float32, jnp.float16, 0.01),
    ],
)
def test_sixteen_bits_stay_close_to_float32(params, tuning, dtype, cache_type, most):
    network = network_of(DECODER.clone(dtype=dtype), tuning)
    engine = Engine(dataclasses.replace(network, cache_type=cache_type))
    assert 1e-5 < largest_gap(params, *converse(engine, params)) < most


def test_a_token_on_an_accelerator_has_no_loop_conditional_or_sort(params):
    engine = Engine(network_of(DECODER, "accelerator"))

    def sample(params):
        size, prompts = ContextSize(2000, 64, 64, 8), stack_rows(FIRST_PROMPTS)
        inputs = stack_rows(SYSTEM), jnp.zeros(2, int), prompts
        context, _ = engine.open_context(params, *inputs, group_size=1, size=size)
        return engine.generate(
            engine.prepare(params),
            context,
            codec=jax.tree.map(jnp.asarray, NEVER_STOPS),
            keys=jax.random.split(jax.random.key(0), 2),
            max_new_tokens=prompts.length,
            max_reply=12,
            sampling=Sampling(top_p=0.9, top_k=20),
        )

    *_, token_loop = (x for x in jax.make_jaxpr(sample)(params).eqns if x.primitive.name == "while")
    body = str(token_loop.params["body_jaxpr"])
    assert "argmax[" in body
    assert not [x for x in ("while", "scan", "cond", "sort", "top_k") if f" {x}[" in body]


PREFIXES = random_rows(0, [5, 3])
ROWS = random_rows(1, [7, 2, 90, 6, 30, 4, 70, 12, 20, 66, 5, 3])
WANTED = np.arange(len(ROWS)) != 6


def as_batch(rows):
    """The second half of each row is a reply."""
    starts = np.array([len(row) // 2 for row in rows])
    replies = stack_rows([row[start:] for row, start in zip(rows, starts, strict=True)])
    positions = (starts[:, None] - 1 + np.arange(replies.capacity)) * replies.mask
    replies = jax.tree.map(lambda x: x[:, None], replies)
    return Sequences(
        stack_rows(PREFIXES), resize(stack_rows(rows), 128), replies, positions[:, None]
    )


def plain_loss_and_gradients(decoder, params):
    heads = [PREFIXES[row // 6] for row in range(len(ROWS))]
    whole = stack_rows([head + row for head, row in zip(heads, ROWS, strict=True)])
    starts = np.array([len(head) + len(row) // 2 for head, row in zip(heads, ROWS, strict=True)])
    counted = whole.mask & (np.arange(whole.capacity) >= starts[:, None]) & WANTED[:, None]

    def loss(params):
        log_probs = plain_log_probs(decoder, params, whole.data)
        return jnp.sum(log_probs * counted[:, 1:] * WEIGHTS[:, None])

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(params))


WEIGHTS = np.linspace(-1, 2, len(ROWS), dtype=np.float32)


@pytest.mark.parametrize(
    ("tuning", "remat", "size", "mesh"),
    [
        ("cpu", "elementwise", MicroBatchSize(0, rows=4), (1, 1, 1)),
        ("accelerator", "full", MicroBatchSize(256), (1, 1, 1)),
        ("accelerator", "none", MicroBatchSize(256), (1, 2, 2)),
    ],
)
def test_micro_batches_with_shared_prefixes_and_chunked_logits_give_the_plain_gradients(
    params, tuning, remat, size, mesh
):
    assert_plain_gradients(DECODER, params, tuning, remat, size, mesh)


def assert_plain_gradients(decoder, params, tuning, remat, size, mesh):
    network = network_of(
        decoder, tuning, remat, worth_compiling=1, attention_block=24, logits_per_chunk=25 * VOCAB
    )
    engine, mesh = Engine(network), make_mesh(*mesh)

    def loss(params, hidden, sequences, weights):
        scores = engine.log_probs(params, hidden["one"], sequences, vocab_size=VOCAB, temperature=1)
        total = jnp.sum(scores[0].sum((1, 2)) * weights)
        return total, total

    differentiate = functools.partial(
        engine.value_and_grad,
        loss,
        trunks=lambda params: {"one": params},
        schedule=Schedule(size, len(ROWS), usual_width=64),
        wanted=WANTED,
        sums=jnp.zeros(()),
    )
    with jax.set_mesh(mesh):
        placed = jax.device_put(params, weight_shardings(mesh, params))
        found = jax.device_get(jax.jit(differentiate)(placed, as_batch(ROWS), WEIGHTS))
    expected = plain_loss_and_gradients(decoder, params)
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-3)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(found[1]))


@pytest.mark.parametrize("tuning", TUNINGS)
def test_float32_is_multiplied_at_full_precision(tuning):
    matrix = jnp.ones((4, 4))
    lowered = jax.jit(lambda x: TUNINGS[tuning].products(x, x, x.dtype)).lower(matrix)
    assert "HIGHEST" in lowered.as_text()


def test_padded_vocabulary_ids_get_no_mass_and_no_gradient(params):
    hidden = np.random.default_rng(0).normal(size=(3, TINY.width)).astype(np.float32)
    known = 33

    def entropy(table):
        log_probs = next_token_log_probs(hidden @ table.T, known, 0.7)
        return log_prob_and_entropy(log_probs, jnp.zeros(3, int))[1].sum(), jnp.exp(log_probs)

    table = np.asarray(params["embedding"])
    (total, probs), gradient = jax.jit(jax.value_and_grad(entropy, has_aux=True))(table)
    expected = np.exp(hidden @ table[:known].T / 0.7)
    expected /= expected.sum(-1, keepdims=True)
    np.testing.assert_allclose(probs, np.pad(expected, [(0, 0), (0, 7)]), rtol=1e-4)
    np.testing.assert_allclose(total, -np.sum(expected * np.log(expected)), rtol=1e-4)
    assert np.isfinite(gradient).all() and not np.any(np.asarray(gradient)[known:])
