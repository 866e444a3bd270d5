"""Times steps that save the default sample of episodes, and steps that save none, in turns.

A step is timed as training times it: the program, fetching its report, and writing a file. Both
start from the same state, and so play the same episodes. The last line printed is JSON.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax

import ragen_jax
from ragen_jax.learner.samples import SAMPLE
from ragen_jax.runs.folder import RunFolder
from ragen_jax.sharding import fetched
from ragen_jax.training import start
from ragen_jax.training.compiling import make_step
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.samples import SampleWriter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--group_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()
    settings = {"warm_start.steps": 60, "diagnostics.collapse_every": 0}
    settings |= {"train.groups": flags.groups, "train.group_size": flags.group_size}
    experiment = build_experiment(ragen_jax.load_config("sokoban", settings))
    state, frozen = start.new_state(experiment, start.initial_actor(experiment))
    inputs, usual, programs = (frozen, experiment.codec, jax.random.key(0)), experiment.step, {}
    for name, count in {"on": usual.diagnostics.saved_groups, "off": 0}.items():
        config = replace(usual, diagnostics=replace(usual.diagnostics, saved_groups=count))
        programs[name] = make_step(config, experiment.mesh, state).lower(state, *inputs).compile()

    seconds = {"on": [], "off": []}
    with tempfile.TemporaryDirectory() as scratch:
        writer = SampleWriter(experiment, folder := RunFolder(scratch), 0)
        for step in range(1 + flags.steps):
            before = jax.device_get(state)
            for name in sorted(programs, reverse=step % 2):
                placed = jax.device_put(before, programs[name].input_shardings[0][0])
                began = time.perf_counter()
                state, report = programs[name](placed, *inputs)
                if name == "on":
                    writer.write()
                    writer.hold(step, fetched(report)[SAMPLE])
                fetched(report)
                seconds[name].append(time.perf_counter() - began)
        size = statistics.mean(file.stat().st_size for file in folder.sample_files().values())
    result = {f"{name}_ms": 1000 * statistics.mean(x[1:]) for name, x in seconds.items()}
    result |= {"added": result["on_ms"] / result["off_ms"] - 1, "kB_a_step": size / 1000}
    gaps = [on - off for on, off in zip(*seconds.values(), strict=True)][1:]
    result["standard_error"] = 1000 * statistics.stdev(gaps) / len(gaps) ** 0.5 / result["off_ms"]
    print(json.dumps({name: round(value, 4) for name, value in result.items()}))


if __name__ == "__main__":
    main()
