"""Work is spent on real tokens only, and stays on its device."""

import math
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from ragen_jax.learner.flops import forward_flops
from ragen_jax.mesh import make_mesh
from ragen_jax.rollout.model_agent import ModelAgent
from ragen_jax.rollout.policy import roll_out
from ragen_jax.sharding import weight_shardings
from tests.engine.networks import retuned
from tests.training.plain import whole_ids


def collectives_while_sampling(program):
    """The number of elements in each."""
    found = re.findall(
        r"= (.*) (?:all-\S+|collective-\S+|reduce-scatter)\(.*/sample/while", program
    )
    shapes = [shape for result in found for shape in re.findall(r"\[([\d,]*)\]", result)]
    return [math.prod(int(size) for size in shape.split(",") if size) for shape in shapes]


@pytest.mark.parametrize(
    ("tuning", "shrink_by", "gathers"),
    [("cpu", (2, 8), True), ("cpu", (), False), ("accelerator", (), True)],
    ids=["shrinking", "left-split", "unrolled"],
)
def test_a_mesh_changes_no_token_and_decoding_moves_only_counts(
    experiment, actor, played, tuning, shrink_by, gathers
):
    engine = retuned(experiment.rollout.engine, tuning, shrink_by=shrink_by, worth_compiling=1)
    rollout = replace(experiment.rollout, engine=replace(engine, gathers_weights=gathers))
    mesh = make_mesh(2, 2)
    inputs = jax.device_put(actor, weight_shardings(mesh, actor)), experiment.codec
    inputs = ModelAgent(rollout, *inputs), jax.random.key(0)
    with jax.set_mesh(mesh):
        program = jax.jit(roll_out).lower(*inputs).compile()
    compacted = program(*inputs)
    np.testing.assert_array_equal(compacted.dialogue.replies.data, played.dialogue.replies.data)
    np.testing.assert_allclose(compacted.turns.log_probs, played.turns.log_probs, atol=1e-4)
    assert (max(collectives_while_sampling(program.as_text())) == 1) == gathers


def test_flops_equal_a_count_token_by_token(experiment, actor, played):
    shape, budget = experiment.rollout.engine.decoder.architecture, experiment.rollout.budget
    weights = sum(x["kernel"].size for x in actor["layers"].values() if "kernel" in x)
    seen = set()
    for episode in range(4):
        ids, sampled = whole_ids(played, episode)
        seen |= {(episode if at >= sampled[0] - 1 else None, at) for at in range(len(ids))}
    attention = 4 * shape.layers * shape.heads * shape.head_dim
    layers, head = forward_flops(shape, budget, played.dialogue, 4)
    assert layers[0] == pytest.approx(sum(2 * weights + attention * (at + 1) for _, at in seen))
    sliding = replace(shape, window=5, sliding_layers=tuple(range(shape.layers)))
    within = sum(2 * weights + attention * min(at + 1, 5) for _, at in seen)
    assert forward_flops(sliding, budget, played.dialogue, 4)[0][0] == pytest.approx(within, 1e-5)
    assert head[0] == 2 * actor["unembedding"].size * played.dialogue.replies.length[:4].sum()
