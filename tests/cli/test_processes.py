"""What only separate processes can show: several hosts, other device counts, a second start."""

import os
import shutil
import socket
import subprocess
import sys

import chex
import pytest

from tests.cli.small_run import ROOT, arguments, checkpoint, records

pytestmark = pytest.mark.full

BRIEF = {"train.steps": 2, "train.save_every": 1, "diagnostics.collapse_every": 0, "mesh.fsdp": -1}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts train.py on that many devices, with the default place for compiled programs."""
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    inherited |= {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")), "JAX_LOG_COMPILES": "1"}
    started = []

    def start(devices, workdir, changes=(), flags=(), config="bandit"):
        _, *rest = arguments(workdir, BRIEF | dict(changes), config, flags)
        log = tmp_path_factory.mktemp("log") / "output"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, ROOT / "launch/train.py", *rest],
                env=inherited | {"JAX_NUM_CPU_DEVICES": str(devices)},
                stdout=output,
                stderr=output,
            )
        started.append(process)

        def finish():
            assert process.wait(timeout=900) == 0, log.read_text()[-3000:]
            return log.read_text()

        return finish

    yield start
    for process in started:
        process.kill()


def assert_same_training(workdir, expected):
    for ours, theirs in zip(records(workdir), records(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert records(workdir)[-1]["train/grad_norm"] > 0
    chex.assert_trees_all_close(checkpoint(workdir, 2), checkpoint(expected, 2), atol=1e-4)


ON_HOST = {
    "envs.Mine.data": ROOT / "examples/rows.jsonl",
    "envs.Mine.reward": ROOT / "examples/mine.py:brief",
    "envs.Mine.tools": ROOT / "examples/mine.py:multiply",
    "eval.tags": "Mine",
    "algorithm.estimator": "gae",
    "rollout.max_context": 256,
    "warm_start.steps": 12,  # so few that the replies, and so the rewards, differ
}


@pytest.mark.parametrize(("config", "own"), [("bandit", {}), ("questions", ON_HOST)])
def test_two_processes_train_as_one(start, tmp_path, config, own):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        common = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    mesh = {"mesh.data": 2} | own
    hosts = [
        start(2, tmp_path / "two", mesh, [*common, f"--process_id={i}"], config) for i in (0, 1)
    ]
    printed = [finish() for finish in hosts]
    start(4, tmp_path / "one", mesh, config=config)()
    assert ["Devices: 4 x cpu" in text for text in printed] == [True, False]
    # Many small programs that wait behind the update can deadlock the processes.
    assert "jit(gather)" not in printed[0].partition("jit(learn)")[2]
    assert ("jit(learn)" in printed[0]) == bool(own)
    assert len(list((tmp_path / "two/tensorboard").iterdir())) == 1
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_eight_devices_resume_on_fewer_and_a_second_start_compiles_no_step(start, tmp_path):
    start(8, tmp_path / "eight")()
    printed = []
    for index, devices in enumerate([2, 1, 1]):
        workdir = shutil.copytree(tmp_path / "eight", tmp_path / str(index))
        shutil.rmtree(workdir / "checkpoints/2")
        printed.append(start(devices, workdir)())
        assert f"Devices: {devices} x cpu" in printed[-1] and "from step 1" in printed[-1]
        assert_same_training(workdir, tmp_path / "eight")
    hits = ["compilation cache hit for 'jit_train_step'" in text for text in printed]
    assert hits == [False, False, True]
