"""Evaluate the latest checkpoint of a run on validation levels."""

import argparse
from collections.abc import Mapping


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run folder")


def run(flags: argparse.Namespace, overrides: Mapping[str, str]) -> int:
    import numpy as np

    from ragen_jax.evaluation.metrics import success_by_length, summarize
    from ragen_jax.evaluation.saved_run import open_run
    from ragen_jax.runs.folder import RunFolder

    folder = RunFolder(flags.workdir)
    step, actor, evaluators = open_run(folder, overrides)
    print(f"Step {step} of {folder.path}")
    for evaluator in evaluators:
        played, group_size = evaluator.play(actor), evaluator.rollout.arena.group_size
        print(f"{evaluator.tag}: {evaluator.groups} levels x {group_size} episode(s)")
        for name, value in summarize(played, group_size).items():
            print(f"  {evaluator.tag}/{name}: {value:.4f}")
        by_length = success_by_length(np.asarray(played.success), evaluator.solution_lengths())
        if by_length:
            print("  shortest solution  episodes  success")
        for length, (episodes, success) in by_length.items():
            print(f"  {length:>17}  {episodes:>8}  {success:>7.1%}")
    return 0
