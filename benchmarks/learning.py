"""Trains a config from scratch for each seed, and reports success, wall time and peak memory.

    python benchmarks/learning.py --config=configs/sokoban.py --seeds 23 24 25

Other flags go to launch/train.py. The last line printed is JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TRAIN = Path(__file__).resolve().parents[1] / "launch" / "train.py"


def train(flags: list[str], workdir: Path, seed: int) -> dict[str, float]:
    """A seed picks the weights, the training levels and the validation levels."""
    if workdir.exists():
        sys.exit(f"{workdir} exists, and a resumed run cannot be timed. Choose another --output.")
    seeds = [f"--config.seed.train={seed}", f"--config.seed.val={1000 + seed}"]
    start = time.perf_counter()
    cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # compiling is part of the time
    command = [sys.executable, TRAIN, *flags, *seeds, f"--workdir={workdir}"]
    process = subprocess.Popen(command, env=cold)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Training with seed {seed} failed.")
    minutes = (time.perf_counter() - start) / 60
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    first, *steps = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    result = {"minutes": minutes, "peak_gb": peak_bytes / 1e9}
    result["cpu_minutes"] = (usage.ru_utime + usage.ru_stime) / 60
    for alarm in ("echo_trap", "template_collapse"):
        result[f"{alarm}_steps"] = sum(step[f"alarm/{alarm}"] for step in steps)
    for tag in (name.split("/")[1] for name in first if name.endswith("/success")):
        result[f"{tag}/valid_before"] = first[f"val/{tag}/action_is_valid"]
        result[f"{tag}/before"] = first[f"val/{tag}/success"]
        result[f"{tag}/after"] = steps[-1][f"val/{tag}/success"]
        if (score := f"val/{tag}/final_score") in first:
            result |= {f"{tag}/score_before": first[score], f"{tag}/score_after": steps[-1][score]}
    return {name: round(value, 4) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[23, 24, 25])
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    own, flags = parser.parse_known_args()
    runs = {seed: train(flags, own.output / f"seed-{seed}", seed) for seed in own.seeds}
    names = runs[own.seeds[0]]
    mean = {name: round(statistics.mean(run[name] for run in runs.values()), 4) for name in names}
    print(json.dumps({"mean": mean, "seeds": runs}))


if __name__ == "__main__":
    main()
