"""The files and commands of docs/guide.md, at a small size."""

import re
import shlex
from pathlib import Path

import chex
import pytest
from transformers import AutoConfig

from ragen_jax.cli.main import main
from tests.cli.small_run import checkpoint, records
from tests.evaluation.server import serving, solver

GUIDE = (Path(__file__).parents[2] / "docs/guide.md").read_text()
SMALL = (
    "builtin.layers=1 builtin.width=16 warm_start.steps=0 train.steps=1 eval.groups=4 mesh.data=1"
)


@pytest.mark.full
def test_the_guides_own_environment_and_estimator_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"(?s)Save this as `(\S+)`:\n\n```python\n(.*?)```", GUIDE):
        Path(name).write_text(code)
    check, _, train, _ = (shlex.split(x) for x in re.findall(r"ragen-jax (.*doors.*)", GUIDE))
    assert main(check) == 0
    assert main([*train, *(f"--config.{x}" for x in SMALL.split())]) == 0
    assert {"custom/size", "val/Doors/success"} <= records(Path("runs/centred"))[-1].keys()


@pytest.mark.full
def test_the_guides_study_runs_from_transcripts_to_an_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    small = {"eval": "eval.groups=16", "train": f"{SMALL} warm_start.steps=20 train.groups=16"}
    section = GUIDE.partition("## 6.")[2].replace("\\\n", "")
    with serving(solver) as server:
        for line in re.findall(r"(?m)^    ragen-jax (.*)", section):
            words = shlex.split(line.replace("http://localhost:8000/v1", server.url))
            more = [f"--config.{x}" for x in small.get(words[0], "").split()]
            more += ["--config.train.steps=0"] * ("--config.train.steps=0" in words)
            assert main([*words, *more]) == 0
    imitated, improved = Path("runs/imitated").resolve(), Path("runs/improved").resolve()
    assert records(imitated)[0]["warm_start/trained_on"] > 10 and len(records(improved)) == 2
    chex.assert_trees_all_equal(*(checkpoint(x, 0, ["actor"]) for x in (imitated, improved)))
    assert capsys.readouterr().out.count("success, on 4 levels in common") == 2
    assert AutoConfig.from_pretrained("my-model").hidden_size == 16
