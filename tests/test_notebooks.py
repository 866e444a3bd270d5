"""The install cell, and each notebook with a cell that makes it small after its parameters."""

import json
import os
import shutil
import subprocess
import sys
import types

import pytest

from tests.cli.small_run import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SMALL = {
    "builtin.layers": 1,
    "builtin.width": 16,
    "warm_start.steps": 4,
    "warm_start.episodes": 8,
    "rollout.max_turns": 2,
    "train.groups": 4,
    "train.group_size": 4,
    "train.minibatch": 16,
    "train.steps": 2,
    "eval.groups": 8,
    "mesh.data": 1,
    "diagnostics.collapse_every": 0,
}
ONE_TURN = {"rollout.max_turns": 1, "diagnostics.collapse_every": 1}
CHANGES = {
    "2_pretrained_lora": f"CONFIG = 'sokoban'; SETTINGS = {SMALL | {'lora.rank': 2}}",
    "3_collapse": f"SETTINGS = {SMALL | ONE_TURN}",
    "6_tools": f"CONFIG = 'questions'; SETTINGS = {SMALL}",
}


def install_cell(path):
    return "".join(json.loads(path.read_text())["cells"][1]["source"])


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """Runs the install cell among packages that exist in name only, and gives what pip got."""

    def put(versions):
        for name, version in versions.items():
            (folder := tmp_path / f"{name.replace('-', '_')}.dist-info").mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (folder / "top_level.txt").write_text(name)

    def run(installed, upgrades=(), programs=(), status=0):
        asked = []

        def pip(command, **_):
            asked.extend(word for word in command[4:] if not word.startswith("-"))
            put(dict(upgrades))
            return subprocess.CompletedProcess(command, status, "", "no such repository")

        put(installed)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path), os.path.dirname(os.__file__)])
            patch.setattr(subprocess, "run", pip)
            patch.setattr(shutil, "which", programs.__contains__)
            cell = install_cell(NOTEBOOKS[0])
            exec(cell.replace('REPOSITORY = ""', 'REPOSITORY = "file:///clone"'), {})
        return asked

    return run


def test_all_notebooks_install_alike():
    assert len(set(map(install_cell, NOTEBOOKS))) == 1


@pytest.mark.parametrize(
    ("plugins", "programs", "wanted"),
    [
        ({}, [], "jax[cpu]"),
        ({}, ["nvidia-smi"], "jax[cuda12]"),
        ({"jax-cuda12-plugin": "0.7.2"}, ["nvidia-smi"], "jax[cuda12]"),
        ({"jax-cuda13-plugin": "0.7.2"}, ["nvidia-smi"], "jax[cuda13]"),
        ({"libtpu": "0.0.21"}, [], "jax[tpu]"),
    ],
)
def test_an_old_jax_may_be_upgraded_and_its_plugin_follows(runtime, plugins, programs, wanted):
    installed = {"jax": "0.7.2", "jaxlib": "0.7.2", **plugins}
    assert runtime(installed, programs=programs) == ["git+file:///clone", wanted]


def test_only_an_upgrade_of_what_is_loaded_asks_for_a_restart(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "loaded", types.ModuleType("loaded"))
    runtime({"loaded": "1", "idle": "1"}, {"idle": "2"})
    with pytest.raises(RuntimeError, match=r"Restart.*an older loaded\.$"):
        runtime({"loaded": "1", "idle": "1"}, {"loaded": "2", "idle": "2"})


def test_what_pip_says_of_a_failure_is_shown(runtime):
    with pytest.raises(RuntimeError, match="no such repository"):
        runtime({}, status=1)


@pytest.mark.full
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    (at,) = [at for at, cell in enumerate(notebook.cells) if cell.metadata.get("tags")]
    notebook.cells.insert(
        at + 1, nbformat.v4.new_code_cell(CHANGES.get(path.stem, f"SETTINGS = {SMALL}"))
    )
    client = nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    )
    client.execute(env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"})
    shown = {
        kind
        for cell in notebook.cells
        for x in cell.get("outputs", ())
        for kind in x.get("data", ())
    }
    assert "image/png" in shown or list(tmp_path.glob("exported/*/model.safetensors"))
    assert list(tmp_path.rglob("report.html"))
