"""Tiny fixed runs, whose numbers were recorded with release 4d6820c.

A number changes only with a correction, in a commit that says why. To record a run again:

    python -m tests.pinned.runs NAME
"""

import functools
import json
import sys
import zlib
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ragen_jax.algos.filters import filter_groups
from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.learner.batches import estimate_advantages, score
from ragen_jax.learner.state import actor_of
from ragen_jax.models.architecture import Architecture
from ragen_jax.rollout.policy import roll_out
from ragen_jax.step import learn
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import new_state

HERE = Path(__file__).parent
SETTINGS = {
    "rollout.max_turns": 3,
    "rollout.actions_left": "budget",
    "rollout.max_reply": 14,
    "rollout.max_context": 400,
    "train.groups": 4,
    "train.group_size": 4,
    "train.temperature": 0.8,
    "train.minibatch": 16,
    "train.micro_batch": 4,
    "eval.tags": "Bandit",
    "eval.groups": 1,
    "algorithm.entropy_coef": 0.01,
    "filter.value": 0.75,
    "optimizer.max_grad_norm": 1e9,
    "diagnostics.collapse_every": 0,
    "mesh.data": 1,
}
GRPO = {"algorithm.estimator": "grpo"}
WINDOW = {"rollout.window": 2, "train.minibatch": 48}  # all turns, so that there is one update
RUNS = {
    "gae": {"algorithm.gamma": 0.99},
    "separate_critic": {
        "algorithm.critic": "separate",
        "algorithm.kl_coef": 0.1,
        "algorithm.kl_in": "reward",
    },
    "bi_level_gae": {"algorithm.estimator": "bi_level_gae"},
    "grpo": GRPO | {"algorithm.kl_coef": 0.1},
    "dr_grpo": {"algorithm.estimator": "dr_grpo"},
    "rloo": {"algorithm.estimator": "rloo"},
    "gigpo": {"algorithm.estimator": "gigpo"},
    "limited_multi_turn": WINDOW | {"rollout.context_mode": "limited_multi_turn"},
    "single_turn": GRPO | WINDOW | {"rollout.context_mode": "single_turn"},
    "lora": GRPO | {"lora.rank": 4, "lora.alpha": 2, "lora.targets": "query,value,out,up"},
    "strata": GRPO
    | {
        "strata.enabled": True,
        "strata.strategies": 2,
        "strata.oversample": 2,
        "strata.min_std": 0,  # as the release had it
        "strata.max_strategy": 18,
        "strata.max_judgment": 8,
    },
    "host": GRPO
    | {"envs.Mine.type": f"{HERE.parents[1]}/examples/lake.py:Lake", "train.tags": "Mine"},
}
_DIRECTIONS = 4  # a gradient is kept as its norm, and its products with this many random ones

_roll_out = jax.jit(roll_out)


@functools.cache
def model():
    """A half-taught model, stored because a warm start differs from one CPU to the next."""
    shape = Architecture(**json.loads((HERE / "model/architecture.json").read_text()))
    with np.load(HERE / "model/weights.npz") as stored:
        weights = {name: x.astype(np.float32) for name, x in stored.items()}
    return shape, Tokenizer.load(HERE / "model"), unflatten_dict(weights, sep="/")


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def nudged(tree):
    """So that adapters, the value head and the KL are not zero."""
    flat = flatten_dict(tree, sep="/")
    return unflatten_dict({k: x + 0.02 * noise(k, x.shape) for k, x in flat.items()}, sep="/")


def measure(name, changes=()):
    shape, tokenizer, weights = model()
    config = apply(load_python_config("frozen_lake")[0], SETTINGS | RUNS[name] | dict(changes))
    experiment = build_experiment(config, (shape, tokenizer))
    state, frozen = new_state(experiment, weights)
    state = state._replace(trainable=nudged(jax.device_get(state.trainable)))
    agent = experiment.method.agent(experiment.rollout, actor_of(state, frozen), experiment.codec)
    with jax.set_mesh(experiment.mesh):
        play = roll_out if experiment.rollout.envs.on_host else _roll_out
        played = play(agent, jax.random.key(7))
        advantages, gradients = jax.device_get(
            _learn(experiment.step, state, frozen, played._replace(info=None))
        )
    played = jax.device_get(played)
    texts = [*played.dialogue, *(x.tokens for x in played.extras or () if x)]
    return {
        "tokens": [text.data[np.asarray(text.mask)].tolist() for text in texts],
        "lengths": [text.length.ravel().tolist() for text in texts],
        "log_probs": rounded(played.turns.log_probs.sum(-1)),
        "rewards": rounded(played.turns.rewards + played.turns.penalties),
        "advantages": [rounded(values[mask]) for values, mask in advantages],
        "gradients": {
            name: rounded(
                [np.linalg.norm(x), *noise(name, (_DIRECTIONS, x.size)) @ x.ravel()],
            )
            for name, x in flatten_dict(gradients, sep="/").items()
        },
    }


@functools.partial(jax.jit, static_argnums=0)
def _learn(config, state, frozen, played):
    batch = score(config.learner, played, {})
    selection = filter_groups(config.learner.filter, batch, jax.random.key(0), {})
    parts = config.method.sub_batches(config.learner, played, batch, selection, {})
    targets = [estimate_advantages(x, state, frozen, {}) for x in parts]
    advantages = [(x.advantages, x.mask) for x in targets]
    # One update leaves Adam's first moment at a tenth of the gradient.
    moments = learn(config, state, frozen, played, jax.random.key(0))[0].moments
    return advantages, {name: jax.tree.map(lambda x: 10 * x, moments[name].mu) for name in moments}


def rounded(values):
    return [float(f"{x:.6g}") for x in np.ravel(values)]


def recorded(name):
    return HERE / "numbers" / f"{name}.json"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        lines = [f'"{key}": {json.dumps(value)}' for key, value in measure(name).items()]
        recorded(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
