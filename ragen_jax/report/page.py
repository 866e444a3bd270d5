"""Puts data, style and scripts together as one HTML file that loads nothing else."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from ragen_jax.diagnostics.information import HIGH_ENTROPY, HIGH_INFORMATION
from ragen_jax.files import write_text
from ragen_jax.report.curves import gather_curves
from ragen_jax.report.episodes import gather_episodes
from ragen_jax.report.sources import find_sources, validations_of

MARK = b"<title>ragen-jax"  # tells a report from another page
_SCRIPTS = (
    "elements.js",
    "plot.js",
    "curves.js",
    "boards.js",
    "browser.js",
    "groups.js",
    "reasoning.js",
)


def write_report(paths: Sequence[Path], output: Path) -> None:
    """One HTML file for these runs and rollout files."""
    runs, rollouts = find_sources(paths)
    data = {
        "runs": gather_curves(runs),
        "thresholds": {"entropy": HIGH_ENTROPY, "information": HIGH_INFORMATION},
        "validations": validations_of(runs, list(rollouts)),
        **gather_episodes(rollouts),
    }
    script = "\n".join(map(_asset, _SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    write_text(output, page)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
