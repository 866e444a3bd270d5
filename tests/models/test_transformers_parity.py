import json

import jax
import numpy as np
import pytest

from ragen_jax.engine.engine import Engine
from ragen_jax.engine.forward import forward
from ragen_jax.engine.platform import TUNINGS
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.heads import output_head
from ragen_jax.models.huggingface import load_params, locate_model, read_architecture
from ragen_jax.models.huggingface.families import FAMILIES, WRAPPERS
from ragen_jax.text.span import stack_rows
from tests.engine import test_passes as passes
from tests.engine.networks import network_of, plain_logits
from tests.models.checkpoints import SMALL, WINDOW, save_random, their_logits

pytestmark = pytest.mark.full

IDS = np.random.default_rng(0).integers(96, size=(2, 80)).tolist()


def largest_logit_difference(folder, ids, mesh):
    expected = their_logits(folder, ids)
    decoder = Decoder(read_architecture(folder))
    params = load_params(folder, decoder, mesh)
    network = network_of(decoder)

    @jax.jit
    def plainly_and_by_the_engine(params, tokens):
        hidden = forward(network, params, tokens).hidden
        return plain_logits(decoder, params, tokens.data), network.logits(
            output_head(params), hidden
        )

    with jax.set_mesh(mesh):
        return np.abs(
            np.asarray(plainly_and_by_the_engine(params, stack_rows(ids))) - expected
        ).max()


def test_real_smollm2():
    from transformers import AutoTokenizer

    folder = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "The box is at (2, 3).\n#_PXO#\nWhich way do you push?"}]
    encoded = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=True)
    difference = largest_logit_difference(folder, [encoded["input_ids"]], make_mesh(1))
    assert difference < 1e-3


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied-in-shards"])
@pytest.mark.parametrize("model_type", [*FAMILIES, *WRAPPERS])
def test_random_checkpoint(tmp_path, model_type, tied):
    save_random(tmp_path, model_type, tied=tied, shard="1GB" if tied else "20KB")
    assert (tmp_path / "model.safetensors").exists() == tied
    mesh = make_mesh(1) if tied else make_mesh(1, 2, 2)
    assert largest_logit_difference(tmp_path, IDS, mesh) < 1e-3


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("model_type", ["gemma3_text", "smollm3"])
def test_decoding_beyond_the_window(tmp_path, model_type, tuning):
    save_random(tmp_path, model_type, vocab_size=passes.VOCAB)
    decoder = Decoder(read_architecture(tmp_path))
    engine = Engine(network_of(decoder, tuning, cache_block=16, worth_compiling=1))
    params = jax.device_get(load_params(tmp_path, decoder, make_mesh(1)))
    ids, sampled, log_probs, _ = passes.converse(engine, params)
    assert min(map(max, sampled)) > 2 * WINDOW == 2 * decoder.architecture.window
    expected = np.asarray(jax.nn.log_softmax(their_logits(tmp_path, stack_rows(ids).data)))
    for row, at in enumerate(map(np.array, sampled)):
        theirs = expected[row, at - 1, np.array(ids[row])[at]]
        np.testing.assert_allclose(log_probs[row], theirs, atol=1e-3)


OLD_GEMMA = {
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
OLD_SMOLLM3 = {"use_sliding_window": True, "sliding_window": WINDOW, "no_rope_layer_interval": 2}


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gemma3", OLD_GEMMA),
        ("gemma3_text", {}),
        ("gemma3_text", OLD_GEMMA | {"rope_theta": 300.0, "rope_local_base_freq": 20.0}),
        ("smollm3", {}),
        ("smollm3", OLD_SMOLLM3),
    ],
)
def test_a_config_of_transformers_4_that_leaves_out_its_defaults(tmp_path, model_type, fields):
    save_random(tmp_path, model_type)
    config = json.loads((file := tmp_path / "config.json").read_text())
    saved = config.get("text_config", config)
    kept = {*SMALL, "vocab_size", "head_dim", "model_type"}
    text = {name: x for name, x in saved.items() if name in kept} | fields
    file.write_text(json.dumps(text if saved is config else config | {"text_config": text}))
    assert largest_logit_difference(tmp_path, IDS, make_mesh(1)) < 1e-3
