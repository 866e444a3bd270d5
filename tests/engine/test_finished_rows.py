"""Under a window, rows that are over leave the batch, and the rest get the same tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.engine.context import ContextSize
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.network import Network
from ragen_jax.engine.sampler import Sampling
from ragen_jax.mesh import make_mesh
from ragen_jax.sharding import weight_shardings
from ragen_jax.text.span import resize, stack_rows, take, to_list
from tests.engine.networks import network_of
from tests.engine.test_passes import DECODER, NEVER_STOPS, largest_gap, params, random_rows

__all__ = ["params"]

ROWS, CHUNK, SYSTEM = 32, 4, [[3, 1, 4], [1, 5, 9, 2, 6]]


def one_turn(params, tuning, prompts, caps, mesh=(1, 1, 1)):
    engine = Engine(network_of(DECODER, tuning, pass_tokens=1))
    mesh, size = make_mesh(*mesh), ContextSize(6, 40, 40, CHUNK, rewinds=True)

    @jax.jit
    def play(params):
        inputs = stack_rows(SYSTEM), jnp.array([0, 1, 1, 0]), stack_rows([[7]] * 4)
        context, _ = engine.open_context(params, *inputs, group_size=ROWS // 4, size=size)
        weights = engine.prepare(params)
        return engine.generate(
            weights,
            engine.prefill(weights, context, resize(stack_rows(prompts), 24)),
            codec=jax.tree.map(jnp.asarray, NEVER_STOPS),
            keys=jax.random.split(jax.random.key(0), ROWS),
            max_new_tokens=jnp.array(caps),
            max_reply=12,
            sampling=Sampling(),
        )[1]

    with jax.set_mesh(mesh):
        return jax.device_get(play(jax.device_put(params, weight_shardings(mesh, params))))


@pytest.mark.parametrize("tuning", ["cpu", "accelerator"])
@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_the_tokens_are_those_of_one_plain_pass(params, tuning, mesh):
    random = np.random.default_rng(0)
    live = random.random(ROWS) < 0.6
    prompts = random_rows(0, live * random.integers(1, 24, ROWS))
    caps = live * random.choice([1, 3, 12], ROWS, p=[0.5, 0.35, 0.15])
    reply, rows = one_turn(params, tuning, prompts, caps, mesh), np.flatnonzero(live)
    assert reply.tokens.length.tolist() == caps.tolist() and caps.max() == 12
    ids = [
        [*SYSTEM[int(8 <= x < 24)], 7, *prompts[x], *to_list(take(reply.tokens, x))] for x in rows
    ]
    sampled = [range(len(own) - caps[x], len(own)) for own, x in zip(ids, rows, strict=True)]
    log_probs = [reply.log_probs[x, : caps[x]] for x in rows]
    assert largest_gap(params, ids, sampled, log_probs, None) < 1e-4


@pytest.mark.parametrize(("tuning", "decoded"), [("cpu", 16), ("accelerator", 4)])
def test_only_the_rows_that_go_on_are_run(params, tuning, decoded, monkeypatch):
    shapes, embed = [], Network.embed

    def counted(self, weights, ids, start):
        jax.debug.callback(lambda: shapes.append(ids.shape))
        return embed(self, weights, ids, start)

    monkeypatch.setattr(Network, "embed", counted)
    live = np.isin(np.arange(ROWS), [0, 9, 10, 31])
    one_turn(params, tuning, random_rows(0, live * 20), live * 6)
    jax.effects_barrier()
    assert shapes[1:] == [(4, CHUNK)] * 5 + [(decoded, 1)] * 6  # after the system prefixes
