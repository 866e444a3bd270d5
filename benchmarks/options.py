"""Trains FrozenLake with each objective and context mode, and prints a table of the gains.

Other flags go to launch/train.py.
"""

import argparse
from pathlib import Path

from learning import train

PRESET = Path(__file__).resolve().parents[1] / "configs" / "frozen_lake.py"
STEPS = 100
OPTIONS = {
    "ppo": [],
    "grpo": ["algorithm.estimator=grpo"],
    "dr_grpo": ["algorithm.estimator=dr_grpo"],
    "gigpo": ["algorithm.estimator=gigpo"],
    "limited_multi_turn": [
        "rollout.context_mode=limited_multi_turn",
        "rollout.window=2",
        "rollout.max_context=80",
    ],
    "single_turn": ["rollout.context_mode=single_turn", "rollout.max_context=56"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument("--seed", type=int, default=21)
    parser.add_argument("--output", type=Path, default=Path("runs/options"))
    own, flags = parser.parse_known_args()
    rows = []
    for name in own.options:
        settings = [f"--config.{setting}" for setting in (f"train.steps={STEPS}", *OPTIONS[name])]
        run = train([f"--config={PRESET}", *settings, *flags], own.output / name, own.seed)
        valid, before, after = (
            run[f"CoordFrozenLake/{x}"] for x in ("valid_before", "before", "after")
        )
        rows.append(f"| `{name}` | {valid:.1%} | {before:.1%} | {after:.1%} |")
    print("| option | valid before RL | before | after |", "| --- " * 4 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
