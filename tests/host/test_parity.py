"""The Python lake of examples/ against the one on the device."""

import random
from pathlib import Path

import jax
import numpy as np
import pytest

from examples.lake import Lake
from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.order import Place, task_numbers
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.rollout.policy import generate_stage, roll_out
from ragen_jax.step import step_keys
from ragen_jax.training.compiling import make_host_step, make_step, place_inputs
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import initial_actor, new_state
from tests.envs.helpers import make_env, replayed
from tests.training.conftest import SETTINGS

pytestmark = pytest.mark.full

LAKE = f"{Path(__file__).parents[2]}/examples/lake.py:Lake"
DEVICE = SETTINGS | {
    "train.tags": "FrozenLake",
    "eval.tags": "FrozenLake",
    "envs.FrozenLake.success_rate": 1.0,
    "diagnostics.collapse_every": 0,
    "rollout.split": "seed",  # the two sides hash a map differently
}
STRATA = {
    "strata.enabled": True,
    "strata.strategies": 2,
    "strata.oversample": 2,
    "strata.max_strategy": 12,
    "strata.max_judgment": 6,
    "algorithm.estimator": "grpo",
    "mesh.data": 2,
    "mesh.tensor": 2,
}
WINDOW = {"rollout.context_mode": "single_turn", "rollout.window": 2}


def build(settings, model=None):
    return build_experiment(apply(load_python_config("frozen_lake")[0], settings), model)


@pytest.fixture(scope="module")
def taught():
    experiment = build(DEVICE)
    model = experiment.rollout.engine.decoder.architecture, experiment.tokenizer
    return model, jax.device_get(initial_actor(experiment))


def both(model, actor, changes, key, place=None):
    """Each side's experiment and episodes, on the maps that the device draws."""
    device = build(DEVICE | changes, model)
    ours = jax.jit(roll_out)(device.method.agent(device.rollout, actor, device.codec), key)
    boards = [
        bytes(x).decode().replace("\n", "")[:16]
        for x in np.asarray(ours.turns.messages.data[::4, 0])
    ]
    python = DEVICE | changes | {"envs.Mine.type": LAKE, "train.tags": "Mine"}
    first = int(task_numbers(place, 0, 4, 0)[0]) if place else int(jax.random.bits(key)) >> 2
    other = build(python | {"envs.Mine.maps": " ".join(np.roll(boards, first % 4))}, model)
    with jax.set_mesh(other.mesh):
        theirs = roll_out(other.method.agent(other.rollout, actor, other.codec), key)
    return (device, other), jax.device_get((ours, theirs._replace(info=None)))


def spans(span):
    return [
        row[:length].tolist()
        for row, length in zip(
            span.data.reshape(span.length.size, -1), span.length.ravel(), strict=True
        )
    ]


@pytest.mark.parametrize("changes", [{}, STRATA, WINDOW], ids=["full", "strata", "window"])
def test_the_same_tokens_and_rewards(taught, changes, caplog):
    with jax.log_compiles():
        _, (ours, theirs) = both(*taught, changes, jax.random.key(3))
    compiled = f"Finished XLA compilation of jit({generate_stage.__name__})"
    assert caplog.text.count(compiled) == 1  # for all turns

    def texts(played):
        extras = [x.tokens for x in played.extras or () if x]
        return list(
            map(spans, [*played.dialogue, played.turns.actions, played.last_messages, *extras])
        )

    assert texts(ours) == texts(theirs)
    for name in ("rewards", "penalties", "valid", "effective", "think_lengths"):
        np.testing.assert_array_equal(getattr(ours.turns, name), getattr(theirs.turns, name))
    np.testing.assert_array_equal(ours.success, theirs.success)
    np.testing.assert_allclose(ours.turns.log_probs, theirs.turns.log_probs, atol=1e-4)
    if not changes:
        assert ours.success.any() and not ours.success.all()


@pytest.mark.parametrize("drawn", ["P_O_\n____\n_G__\nO___", "PG__\nO___\n____\n____"])
def test_the_same_rules_on_scrambled_replies(drawn):
    rng, rules = random.Random(0), EpisodeConfig(max_turns=3)
    pieces = ["Up", "down", "RIGHT", "Right", " ", "\n", "||", "||", "é", "</think>", "</answer>"]

    def reply():
        noise = "".join(rng.choices(pieces, k=rng.randrange(6)))
        if rng.random() < 0.5:  # two actions, of which the first may end the episode
            noise = " || ".join(rng.choices(["Right", "Down", "Foo"], k=2))
        return rng.choice(["a</think> <answer>", "</think><answer>", noise]) + noise + "</answer>"

    lake = make_env("FrozenLake", success_rate=1.0, max_actions=3)
    levels = lake.read_levels(list(lake.find_levels(drawn, "test")))
    python = HostEnvironment(Lake, "val", {"maps": drawn.replace("\n", ""), "max_actions": 3})
    spec = EnvSpec("Lake", lake, 1).with_levels(levels, True)
    episodes = [[reply() for _ in range(3)] for _ in range(96)]
    for turns in (1, 2, 3):  # so that each turn's message is some episode's last
        given = [replies[:turns] for replies in episodes]
        ours = replayed(spec, rules, given)
        assert ours == replayed(EnvSpec("Lake", python, 1), rules, given, [None] * 96)
    assert {"invalid" in episode.last_message for episode in ours} == {True, False}


def test_the_same_gradients(taught):
    """One step leaves Adam's first moment at a tenth of the gradient."""
    key = step_keys(jax.random.key(5), 0)[0]
    moments = []
    for experiment, make in zip(
        both(*taught, {}, key, Place(jax.random.key(5), 0))[0],
        (make_step, make_host_step),
        strict=True,
    ):
        state, frozen = new_state(experiment, taught[1])
        step = make(experiment.step, experiment.mesh, state)
        state, report = step(state, frozen, *place_inputs(experiment.codec, 5, experiment.mesh))
        found = [
            x
            for path, x in jax.tree.leaves_with_path(state.moments)
            if ".mu" in jax.tree_util.keystr(path)
        ]
        moments.append(np.concatenate([np.ravel(x) for x in found]))
        assert report["train"]["grad_norm"] > 0.01
    assert np.linalg.norm(moments[0] - moments[1]) < 1e-4 * np.linalg.norm(moments[0])
