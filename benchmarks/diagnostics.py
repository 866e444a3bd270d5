"""Times the built-in Sokoban preset's steps with the collapse diagnostics and without, in turns.

Compiling is timed too, and counted once for the preset's number of steps. The warm start and the
evaluations are left out, which overstates the share. The last line printed is JSON.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax

from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.learner.measures import DiagnosticsConfig
from ragen_jax.training import start
from ragen_jax.training.compiling import make_step
from ragen_jax.training.experiment import build_experiment

PERIODS = 4
RUN = {"train.groups": 16, "train.group_size": 8, "train.steps": 480}


def main() -> None:
    # Enough of a warm start for the replies to hold reasoning.
    settings = {"warm_start.steps": 60} | RUN
    experiment = build_experiment(apply(load_python_config("sokoban")[0], settings))
    state, frozen = start.new_state(experiment, start.initial_actor(experiment))
    inputs, mesh = (frozen, experiment.codec, jax.random.key(0)), experiment.mesh
    programs, compiling = {}, {}
    # The first pays for the tracing that both share.
    for name, diagnostics in {"on": experiment.diagnostics, "off": DiagnosticsConfig()}.items():
        began = time.perf_counter()
        step = make_step(replace(experiment.step, diagnostics=diagnostics), mesh, state)
        programs[name] = step.lower(state, *inputs).compile()
        compiling[name] = time.perf_counter() - began

    steps, seconds = PERIODS * experiment.diagnostics.collapse_every, {"on": 0.0, "off": 0.0}
    for index in range(1 + steps):
        before = jax.device_get(state)
        for name, program in programs.items():
            placed = jax.device_put(before, program.input_shardings[0][0])
            began = time.perf_counter()
            state, _ = jax.block_until_ready(program(placed, *inputs))
            seconds[name] += (time.perf_counter() - began) / steps * (index > 0)
    run = {
        name: compiling[name] + experiment.config.train.steps * seconds[name] for name in seconds
    }
    result = {"added_to_a_run": run["on"] / run["off"] - 1}
    result |= {f"step_{name}": value for name, value in seconds.items()}
    result |= {f"compile_{name}": value for name, value in compiling.items()}
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
