"""Runs that begin with a file of transcripts."""

import json
import signal

import chex
import jax
import numpy as np
import pytest

import ragen_jax
from ragen_jax.models import lora
from ragen_jax.training.supervised.loop import Imitation
from tests.cli.small_run import SMALL, assert_refused, checkpoint, records, train
from tests.report.samples import write_episodes

pytestmark = pytest.mark.full


def transcripts(file):
    """Always one name, whatever the arms are called, which nothing else would teach."""

    def low(chats):
        return [
            f"<think>{'ab' * (n % 5)}</think><answer>Phoenix</answer>" for n in range(len(chats))
        ]

    config = ragen_jax.load_config("bandit", SMALL | {"eval.groups": 60})
    return write_episodes(file, ragen_jax.evaluate(config, agent=low, split="train").episodes)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    file = transcripts(tmp_path_factory.mktemp("data") / "low.jsonl")
    return {"warm_start.data": file, "warm_start.held_out": 0.2, "train.steps": 0}


@pytest.fixture(scope="module")
def taught(tmp_path_factory, settings):
    workdir = tmp_path_factory.mktemp("run")
    assert train(workdir, settings) == 0
    return workdir


def test_without_rl_the_run_is_its_warm_start(taught):
    (record,) = records(taught)
    assert record["warm_start/held_out_loss"] < 0.2 * record["warm_start/held_out_loss_before"]
    assert record["warm_start/trained_on"] + record["warm_start/held_out"] == 60
    steps = [json.loads(x) for x in (taught / "warm_start.jsonl").read_text().splitlines()]
    assert [x["step"] for x in steps if "held_out_loss" in x] == list(range(0, 61, 6))
    assert max(x["learning_rate"] for x in steps[1:]) == pytest.approx(0.03)
    played = ragen_jax.evaluate(taught, {"eval.temperature": 0}).episodes
    assert all(x["messages"][2]["content"].endswith("<answer>Phoenix</answer>") for x in played)


def test_a_stopped_warm_start_resumes_to_the_same_weights(
    taught, settings, tmp_path, monkeypatch, capsys
):
    batch, asked = Imitation._batch, []

    def interrupting(self, done):
        asked.append(done)
        if done == 24:
            signal.raise_signal(signal.SIGTERM)
        return batch(self, done)

    monkeypatch.setattr(Imitation, "_batch", interrupting)
    run = tmp_path / "run"
    assert train(run, settings) == 130
    assert "Stopped and saved in the warm start" in capsys.readouterr().out
    (other := tmp_path / "other.jsonl").write_text(settings["warm_start.data"].read_text() * 2)
    assert_refused(train(run, settings | {"warm_start.data": other}), capsys, "something else")
    assert train(run, settings) == 0 and asked == list(range(60))
    chex.assert_trees_all_equal(checkpoint(run, 0), checkpoint(taught, 0))
    assert records(run) == records(taught)
    assert (run / "warm_start.jsonl").read_text() == (taught / "warm_start.jsonl").read_text()
    assert sorted(x.name for x in (run / "checkpoints").iterdir()) == ["0", "frozen"]


def test_a_mesh_trains_as_one_device_does(settings, tmp_path):
    brief = settings | {"warm_start.steps": 3, "warm_start.episodes": 5}
    assert train(tmp_path / "one", brief) == 0
    assert train(tmp_path / "four", brief | {"mesh.data": 2, "mesh.fsdp": 2}) == 0
    ((one,), (four,)) = (records(tmp_path / name) for name in ("one", "four"))
    for name in ("warm_start/loss", "warm_start/held_out_loss"):
        assert four[name] == pytest.approx(one[name], rel=1e-4)


def test_under_lora_the_base_stays_and_rl_goes_on_from_the_adapters(taught, tmp_path):
    def high(chats):
        return ["<think>ab</think><answer>Dragon</answer>"] * len(chats)

    lines = ragen_jax.evaluate(taught, agent=high, split="train").episodes
    file, run = write_episodes(tmp_path / "high.jsonl", lines), tmp_path / "run"
    changes = {"model.path": taught, "warm_start.data": file, "lora.rank": 4, "train.steps": 0}
    changes |= {"lora.alpha": 4, "warm_start.learning_rate": 0.01}
    assert train(run, changes) == 0
    file.unlink()
    assert train(run, changes | {"train.steps": 1}) == 0
    base, reference = checkpoint(run, "frozen", ["."])[0].values()
    (before,), (adapters,) = checkpoint(taught, 0, ["actor"]), checkpoint(run, 0, ["actor"])
    chex.assert_trees_all_equal(base, jax.tree.map(lambda x: x.astype(lora.BASE_DTYPE), before))
    chex.assert_trees_all_equal(reference, adapters)
    assert all(np.abs(x["lora_b"]).max() > 0 for x in adapters["layers"].values())
    assert abs(records(run)[1]["train/kl"]) < 1e-3
    *asked, reply = lines[0]["messages"]
    untaught, adapted = (
        ragen_jax.load_policy(x, step=0).log_probs(asked, reply["content"]).sum()
        for x in (taught, run)
    )
    assert adapted > untaught + 2
