"""Compares StraTA, its two ablations and GRPO at equal episodes.

As a pretrained model would be, a warm start is shared by all seeds: one for GRPO, and one for the
other three. The same command resumes. Other flags go to launch/train.py. The last line printed is
JSON.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from learning import TRAIN

import ragen_jax

METHODS = {
    "strata": [],
    "no_diversity": ["--config.strata.diversity=false"],
    "no_judgment": ["--config.strata.judgment=false"],
    "grpo": ["--config.strata.enabled=false"],
}


def train(workdir: Path, flags: list[str]) -> None:
    if (workdir / "report.html").exists():  # it has finished
        return
    if subprocess.run([sys.executable, TRAIN, *flags, f"--workdir={workdir}"]).returncode:
        sys.exit(f"Training {workdir} failed.")


def measure(workdir: Path, target: float) -> dict[str, float | None]:
    settings = json.loads((workdir / "config.json").read_text())["train"]
    records = list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))
    name = next(name for name in records[0] if name.endswith("/success"))
    reached = [record["step"] for record in records if record.get(name, 0) >= target]
    return {
        "before": records[0][name],
        "after": records[-1][name],
        "episodes_to_target": reached[0] * settings["groups"] * settings["group_size"]
        if reached
        else None,
        "seconds_a_step": round(statistics.median(x["time/step"] for x in records[1:]), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default="strata_large_lake")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--target", type=float, default=0.3, help="a validation success rate")
    parser.add_argument("--output", type=Path, default=Path("runs/strata"))
    own, flags = parser.parse_known_args()
    results: dict[str, dict[int, dict]] = {method: {} for method in own.methods}
    common = [f"--config={own.config}", "--config.diagnostics.collapse_every=0", *flags]
    for seed in own.seeds:
        seeds = [f"--config.seed.train={seed}", f"--config.seed.val={1000 + seed}"]
        for method in own.methods:
            kind = "grpo" if method == "grpo" else "strata"
            start = (own.output / "starts" / kind).resolve()
            train(
                start, [*common, *METHODS[kind], "--config.seed.train=1", "--config.train.steps=0"]
            )
            workdir = own.output / "runs" / f"{method}-{seed}"
            train(workdir, [*common, *seeds, *METHODS[method], f"--config.model.path={start}"])
            results[method][seed] = measure(workdir, own.target)
    # Only now, since JAX in this process would hold a GPU's memory against the runs.
    for seed, figures in results.get("strata", {}).items():
        run = own.output / "runs" / f"strata-{seed}"
        metrics = ragen_jax.evaluate(run, {"eval.swap_strategies": True}).metrics
        (figures["swapped"],) = (x for name, x in metrics.items() if name.endswith("/success"))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
