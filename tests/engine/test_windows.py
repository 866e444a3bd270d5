"""Layers that differ in their window and their RoPE, on every path, against the plain decoder."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.engine.batching import MicroBatchSize
from ragen_jax.engine.context import ContextSize
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.platform import TUNINGS
from ragen_jax.engine.sampler import Sampling
from ragen_jax.models import lora
from ragen_jax.models.decoder import Decoder
from ragen_jax.sharding import placed_like
from ragen_jax.text.span import stack_rows, take, to_list
from ragen_jax.training.compiling import make_step
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import state_shapes
from tests.engine import test_passes as passes
from tests.engine.networks import network_of, random_like
from tests.text.gemma import gemma_like

# The window is shorter than a prefix, a chunk or a block, so that it ends inside each of them.
SHAPE = replace(
    passes.TINY,
    layers=3,
    activation="gelu_tanh",
    qk_norm=True,
    sandwich_norms=True,
    norm_offset=1.0,
    scaled_embedding=True,
    query_scalar=100,
    rope_stretch=4.0,
    window=5,
    sliding_layers=(0, 2),
    sliding_rope_theta=50.0,
    unrotated_layers=(2,),
)
DECODER = Decoder(SHAPE, lora_scale=0.5)


@pytest.fixture(scope="module")
def params():
    base = DECODER.param_shapes()
    adapters = lora.initial_adapters(base, 2, ["key", "out"], jax.random.key(0))
    return random_like(lora.attach(base, adapters))


@pytest.mark.parametrize(("tuning", "mesh"), [("cpu", (1, 1, 1)), ("accelerator", (1, 2, 2))])
def test_decoding_equals_one_plain_pass(params, monkeypatch, tuning, mesh):
    monkeypatch.setattr("ragen_jax.engine.unrolled._SHORTEST", 8)
    monkeypatch.setattr("ragen_jax.engine.unrolled._LENGTH_STEP", 8)
    engine = Engine(network_of(DECODER, tuning, cache_block=16, worth_compiling=1))
    found = passes.converse(engine, params, mesh)
    assert passes.largest_gap(params, *found, decoder=DECODER) < 1e-4
    wider = Decoder(replace(SHAPE, window=6), lora_scale=0.5)
    assert passes.largest_gap(params, *found, decoder=wider) > 1e-2


@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_rewound_context_and_a_batch_that_shrinks_around_one_prefix(params, tuning):
    engine = Engine(network_of(DECODER, tuning, worth_compiling=1))
    system, first, *prompts = passes.random_rows(0, [6, 7, 2, 1, 9, 3])
    lengths = np.array([12, 1, 1, 8])

    @jax.jit
    def reply_after_rewinding(params):
        inputs = stack_rows([system]), jnp.zeros(1, int), stack_rows([first])
        size, weights = ContextSize(12, 40, 40, 4), engine.prepare(params)
        context, _ = engine.open_context(params, *inputs, group_size=4, size=size)
        context = engine.prefill(weights, context, stack_rows([first] * 4))
        context = context.rewound(jnp.array([len(system)]), jnp.array([x[0] for x in prompts]))
        return engine.generate(
            weights,
            engine.prefill(weights, context, stack_rows([x[1:] for x in prompts])),
            codec=jax.tree.map(jnp.asarray, passes.NEVER_STOPS),
            keys=jax.random.split(jax.random.key(0), 4),
            max_new_tokens=jnp.array(lengths),
            max_reply=12,
            sampling=Sampling(),
        )[1]

    reply = jax.device_get(reply_after_rewinding(params))
    ids = [system + prompts[row] + to_list(take(reply.tokens, row)) for row in range(4)]
    sampled = [range(len(x) - count, len(x)) for x, count in zip(ids, lengths, strict=True)]
    log_probs = [x[:count] for x, count in zip(reply.log_probs, lengths, strict=True)]
    assert passes.largest_gap(params, ids, sampled, log_probs, None, decoder=DECODER) < 1e-4


@pytest.mark.parametrize(
    ("tuning", "remat", "mesh"), [("cpu", "none", (1, 1, 1)), ("accelerator", "full", (1, 2, 2))]
)
def test_the_update_gives_the_plain_gradients(params, tuning, remat, mesh):
    passes.assert_plain_gradients(DECODER, params, tuning, remat, MicroBatchSize(256), mesh)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_with_gemmas_tokenizer_lowers_for_accelerators(platform):
    tokenizer = gemma_like(["Choose the arm with the higher reward."])
    settings = {"model.tuning": "accelerator", "eval.tags": "Bandit", "mesh.tensor": 2}
    config = apply(load_python_config("bandit:gemma-3-1b")[0], settings)
    experiment = build_experiment(config, (replace(SHAPE, vocab_size=tokenizer.size), tokenizer))
    state, frozen = placed_like(experiment.mesh, state_shapes(experiment))
    step = make_step(experiment.step, experiment.mesh, state)
    arguments = state, frozen, experiment.codec, jax.random.key(0)
    exported = jax.export.export(step, platforms=[platform])(*arguments)
    assert exported.nr_devices == 4 and "callback" not in exported.mlir_module()


def test_continuations_are_scored_as_in_one_plain_pass(params):
    prompt, *continuations = passes.random_rows(0, [17, 9, 2, 6])

    @jax.jit
    def score(params):
        engine = Engine(network_of(DECODER))
        scorer = engine.continuation_scorer(params, vocab_size=passes.VOCAB, temperature=1, chunk=4)
        return scorer(stack_rows([prompt]), stack_rows(continuations))

    ids = [prompt + x for x in continuations]
    scored = [range(len(prompt), len(x)) for x in ids]
    found = [x[: len(at)] for x, at in zip(np.asarray(score(params)), scored, strict=True)]
    assert passes.largest_gap(params, ids, scored, found, None, decoder=DECODER) < 1e-4
