"""Say whether two agents differ on the same levels: runs, rollout files or a sweep's cases."""

import argparse
import json
import math

from ragen_jax.errors import visible
from ragen_jax.files import check_output, user_path, write_text


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares this command's flags."""
    sides = "a run, a rollout file, or for several seeds a folder of them or a quoted pattern"
    parser.add_argument("a", metavar="A", help=f"the baseline: {sides}")
    parser.add_argument("b", metavar="B", help="what is compared with it, named in the same way")
    parser.add_argument(
        "--sweep", type=user_path, metavar="DIR", help="a sweep's output. A and B are then cases"
    )
    parser.add_argument(
        "--output", type=user_path, metavar="FILE", help="write all figures and levels as JSON"
    )
    parser.add_argument("--overwrite", action="store_true", help="if the output exists")


def run(flags: argparse.Namespace) -> int:
    """Runs the command, and gives its exit status."""
    from ragen_jax.report.comparison import compare_sides, comparison_lines
    from ragen_jax.report.sides import read_side, runs_of_case

    names = flags.a, flags.b
    a, b = (read_side(runs_of_case(flags.sweep, x) if flags.sweep else [x]) for x in names)
    if flags.output:
        check_output(flags.output, [seed.path for seed in (*a, *b)], flags.overwrite)
    found = compare_sides(a, b)
    print(visible("\n".join(comparison_lines(a, b, found))))
    if flags.output:
        # JSON has no infinity, which is the bound that one level gives.
        tags = [
            {k: None if x in (-math.inf, math.inf) else x for k, x in one._asdict().items()}
            for one in found
        ]
        content = {"a": [x.source for x in a], "b": [x.source for x in b], "tags": tags}
        write_text(flags.output, json.dumps(content, indent=2) + "\n")
    return 0
