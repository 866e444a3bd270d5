"""Times the update with a quarter of the groups kept, against keeping all.

Both run on one batch of the built-in Sokoban preset. The last line printed is JSON.
"""

import dataclasses
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax

from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.learner.measures import DiagnosticsConfig
from ragen_jax.step import learn, play
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment

REPEATS = 15


def main() -> None:
    # Enough of a warm start for rewards to differ; the time does not depend on the policy.
    settings = {"warm_start.steps": 60, "train.groups": 16, "train.group_size": 8}
    experiment = build_experiment(apply(load_python_config("sokoban")[0], settings))
    state, frozen = start.new_state(experiment, start.initial_actor(experiment))
    config = dataclasses.replace(experiment.step, diagnostics=DiagnosticsConfig())
    seed, compiled = jax.random.key(0), jax.jit(learn, static_argnums=0)
    trajectories = jax.jit(play, static_argnums=0)(config, state, frozen, experiment.codec, seed)

    seconds: dict[float, list[float]] = {1.0: [], 0.25: []}
    for _ in range(1 + REPEATS):  # the first round compiles
        for share, times in seconds.items():
            kept = dataclasses.replace(experiment.learner.filter, value=share)
            learner = dataclasses.replace(experiment.learner, filter=kept)
            began = time.perf_counter()
            inputs = dataclasses.replace(config, learner=learner), state, frozen, trajectories, seed
            metrics = jax.block_until_ready(compiled(*inputs))[1]["train"]
            times.append(time.perf_counter() - began)
            if metrics["kept_groups"] != share:
                sys.exit(f"{metrics['kept_groups']} of the groups were kept, and not {share}.")
    whole, quarter = (statistics.median(times[1:]) for times in seconds.values())
    result = {"time_share": quarter / whole, "all_seconds": whole, "quarter_seconds": quarter}
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
