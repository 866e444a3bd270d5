"""The supervised loss and its gradient, against transformers."""

import functools

import jax
import numpy as np
import pytest

import ragen_jax
from ragen_jax.build import build_engine
from ragen_jax.engine.batching import MicroBatchSize
from ragen_jax.mesh import make_mesh
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.huggingface import load_params, read_architecture
from ragen_jax.rollout.sequences import Scorer
from ragen_jax.training.supervised.examples import Example
from ragen_jax.training.supervised.learning import Imitator, Packer, supervised_optimizer

pytestmark = pytest.mark.full

VOCABULARY = 64


def examples_with(shared):
    """Of unequal lengths, each with a few taught spans."""
    rng, found = np.random.default_rng(0), []
    for length in (150, 9, 70, 33, 20, 101, 12):
        ids = np.concatenate([np.arange(shared), rng.integers(VOCABULARY, size=length)])
        taught = np.arange(-shared, length) // 4 % 3 == 1
        taught[: shared + 1] = False
        found.append(Example(ids.astype(np.int32), taught))
    return found


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A model's folder, and a function to the loss of transformers and a folder of its gradient."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))

    @functools.cache
    def theirs(shared):
        model, examples = LlamaForCausalLM.from_pretrained(folder), examples_with(shared)
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        ids = pad([torch.tensor(x.ids).long() for x in examples])
        taught = pad([torch.tensor(x.taught) for x in examples])
        (loss := model(ids, labels=torch.where(taught, ids, -100)).loss).backward()
        for weight in model.parameters():
            weight.data = weight.grad
        model.save_pretrained(gradient := tmp_path_factory.mktemp("gradient"))
        return loss.item(), gradient

    return folder, theirs


@pytest.mark.parametrize(
    ("micro_batch", "devices", "shared"),
    [
        (MicroBatchSize(0, 1), (1, 1, 1), 11),
        (MicroBatchSize(0, 3), (1, 1, 1), 0),
        (MicroBatchSize(0, 8), (1, 1, 1), 11),
        (MicroBatchSize(200), (1, 2, 2), 11),
    ],
)
def test_loss_and_gradient_equal_those_of_transformers(reference, micro_batch, devices, shared):
    (folder, theirs), mesh, examples = reference, make_mesh(*devices), examples_with(shared)
    architecture, (expected_loss, gradient) = read_architecture(folder), theirs(shared)
    params, expected = (
        load_params(x, Decoder(architecture), mesh, np.float32) for x in (folder, gradient)
    )
    engine, pack = (
        build_engine(ragen_jax.load_config("bandit"), architecture, mesh),
        Packer(examples, 8),
    )
    optimizer, batch = supervised_optimizer(1, 1.0), pack(examples)
    imitator = Imitator(Scorer(engine, VOCABULARY, 1.0), optimizer, micro_batch, pack.usual_width)
    with jax.set_mesh(mesh):
        loss, found = jax.jit(imitator.loss_and_gradients)({"actor": params}, {}, batch)
        total = jax.jit(imitator.total_loss)(optimizer.initial_state(params, None, 0), {}, batch)
    assert batch.prefixes.length == [shared]
    mean = total / sum(x.taught.sum() for x in examples)
    assert [loss, mean] == pytest.approx([expected_loss] * 2, rel=1e-5)
    for ours, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.abs(ours - other).max() < 1e-4 * np.abs(other).max()
