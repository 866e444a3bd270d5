"""How a windowed training step grows with the turns of its episodes.

The built-in model plays 2048 with random weights, and the benchmark decides when each episode
ends. Further arguments are settings, such as `algorithm.estimator=gigpo` or `builtin.width=256`.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from workload import timed

from ragen_jax.config.choosing import with_settings
from ragen_jax.config.validation import validate
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.training import start
from ragen_jax.training.compiling import make_step, place_inputs
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.memory import compiled_bytes

SETTINGS = {
    "rollout.max_actions_per_turn": 1,
    "rollout.context_mode": "single_turn",
    "rollout.window": 4,
    "rollout.max_reply": 8,
    "rollout.max_context": 512,
    "warm_start.steps": 0,
    "warm_start.episodes": 32,
    "train.groups": 4,
    "train.group_size": 4,
    "train.minibatch": 32,
    "algorithm.estimator": "gae",
    "filter.value": 1.0,
    "filter.skip_tied_batch": False,  # every reply of random weights is invalid
    "diagnostics.collapse_every": 0,
}
SHORT = 5  # turns of an episode that ends early


class Case(NamedTuple):
    name: str
    max_turns: int
    ending: float = 0.0  # the share of the episodes that end early


@dataclasses.dataclass(frozen=True)
class Timed(DeviceVectorEnv):
    """Each row ends after its own number of turns."""

    lengths: tuple[int, ...] = ()

    def step(self, episodes, reply, keys):
        episodes, result = super().step(episodes, reply, keys)
        over = episodes.num_turns >= jnp.array(self.lengths)
        return episodes._replace(done=episodes.done | over), result


class Prepared:
    """One case's step, compiled without the cache."""

    def __init__(self, case: Case, changes: dict) -> None:
        changes = SETTINGS | {"rollout.max_turns": case.max_turns} | changes
        validate(config := with_settings("game_2048", changes).config)
        experiment = build_experiment(config)
        envs, mesh = experiment.rollout.envs, experiment.mesh
        early = np.random.default_rng(0).permutation(envs.rows) < case.ending * envs.rows
        lengths = np.where(early, SHORT, case.max_turns)
        envs = Timed(**vars(envs), lengths=tuple(lengths.tolist()))
        rollout = dataclasses.replace(experiment.rollout, envs=envs)
        self.state, frozen = start.new_state(experiment, start.initial_actor(experiment))
        self.inputs = frozen, *place_inputs(experiment.codec, 0, mesh)
        step = make_step(dataclasses.replace(experiment.step, rollout=rollout), mesh, self.state)
        jax.clear_caches()
        began = time.process_time()
        self.compiled = step.lower(self.state, *self.inputs).compile()
        self.compiling, self.turns = time.process_time() - began, int(lengths.sum())

    def run(self) -> float:
        seconds, (self.state, report) = timed(self.compiled, self.state, *self.inputs)
        figures = report["train"]
        played = round(float(figures["sampled_tokens"] / figures["reply_tokens"]))
        if played != self.turns or figures["skipped"] or not figures["updates"]:
            sys.exit(f"The step played {played} turns of {self.turns}, or did not train.")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--turns", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--ending", type=float, nargs="*", default=[0.75, 1.0])
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    changes, most = dict(x.split("=", 1) for x in flags.settings), flags.turns[1]
    cases = [Case(f"{turns} turns", turns) for turns in flags.turns]
    cases += [Case(f"{most}, and {x:.0%} end after {SHORT}", most, x) for x in flags.ending]
    steps = [Prepared(case, changes) for case in cases]
    # In turns, so that a machine whose speed drifts treats all cases alike.
    runs = [[step.run() for step in steps] for _ in range(flags.repeats)]
    seconds = [statistics.median(own) for own in zip(*runs, strict=True)]
    print("| episodes | turns played | seconds a step | planned MB | CPU seconds compiling |")
    print("| --- " * 5 + "|")
    for case, step, own in zip(cases, steps, seconds, strict=True):
        memory = (compiled_bytes(step.compiled) or 0) / 1e6
        print(f"| {case.name} | {step.turns:,} | {own:.2f} | {memory:.0f} | {step.compiling:.0f} |")
    print(f"{most} turns take {seconds[1] / seconds[0]:.1f} times as long as {flags.turns[0]}.")


if __name__ == "__main__":
    main()
