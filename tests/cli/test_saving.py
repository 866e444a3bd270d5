"""What a run saves and when, and what may change when it goes on."""

import json
import shutil
import statistics
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import pytest

import ragen_jax
from ragen_jax.cli import train as command
from ragen_jax.learner import samples
from ragen_jax.runs.checkpoints import saved_steps
from ragen_jax.training import loop, start, stopping
from ragen_jax.training.experiment import build_experiment
from tests.cli.small_run import ROOT, SMALL, assert_refused, checkpoint, records, train
from tests.host.helpers import TINY

EVERY = {"train.save_every": 1, "train.keep": -1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert train(workdir, EVERY) == 0
    return workdir


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def sample(workdir, step):
    lines = (workdir / f"rollouts/train/{step}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_each_step_saves_two_whole_groups(finished):
    for step in (1, 2, 3, 4):
        facts = [line["metadata"] for line in sample(finished, step)]
        assert (
            len(facts) == 16 and len({(x["step"], x["group_id"], x["start"]) for x in facts}) == 2
        )
        assert facts[0]["step"] == step


@pytest.mark.parametrize(("kept", "chosen"), [(0, 0), (1, 1), (5, 2), (9, 2), (10, 3)])
def test_kept_and_dropped_groups_are_chosen_in_turns(kept, chosen):
    mask, seen = jnp.ones((10, 2, 1, 1), bool), set()
    batch = SimpleNamespace(mask=mask, returns=jnp.zeros((10, 2)))
    selection = SimpleNamespace(kept=jnp.arange(10) < kept)
    targets = SimpleNamespace(mask=mask, advantages=jnp.zeros(mask.shape))
    for seed in range(30):
        samples.choose(3, batch, selection, targets, jax.random.key(seed), report := {})
        rows = report[samples.SAMPLE].rows.tolist()
        assert len(set(rows)) == 6 and sum(row // 2 < kept for row in rows) == 2 * chosen
        seen.update(rows)
    assert len(seen) == 20


@pytest.mark.full
def test_all_episodes_of_a_step_give_its_metrics_and_advantages(finished, tmp_path):
    changes = {"train.save_groups": -1, "algorithm.estimator": "dr_grpo", "train.steps": 1}
    assert train(tmp_path, changes | {"filter.value": 0.5}) == 0
    lines, metrics = sample(tmp_path, 1), records(tmp_path)[1]
    facts = [line["metadata"] for line in lines]
    assert statistics.mean(x["total_reward"] for x in facts) == pytest.approx(
        metrics["train/reward"]
    )
    groups = [facts[at : at + 8] for at in range(0, 32, 8)]
    groups.sort(key=lambda group: -statistics.stdev(x["shaped_reward"] for x in group))
    assert [group[0]["kept"] for group in groups] == [True, True, False, False]
    assert all((x["advantage"] is None) != x["kept"] for x in facts)
    for group in groups[:2]:
        mean = statistics.mean(x["shaped_reward"] for x in group)
        expected = [x["shaped_reward"] - mean for x in group]
        assert [x["advantage"] for x in group] == pytest.approx(expected, abs=1e-4) and any(
            expected
        )
        assert [x["turns"][0]["advantage"] for x in group] == [x["advantage"] for x in group]
    chosen = sample(finished, 1)  # the same episodes, since the estimator comes after them
    ids = {x["metadata"]["group_id"] for x in chosen}
    own = [x["messages"] for x in lines if x["metadata"]["group_id"] in ids]
    assert [x["messages"] for x in chosen] == own


def test_a_resume_drops_the_episodes_of_steps_that_it_has_lost(workdir):
    for step in (3, 4):
        shutil.rmtree(workdir / f"checkpoints/{step}")
    assert train(workdir, {"train.steps": 3}) == 0
    assert sorted(x.name for x in (workdir / "rollouts/train").iterdir()) == [
        f"{n}.jsonl" for n in (1, 2, 3)
    ]


def test_a_run_starts_from_a_chosen_step_of_another(finished, tmp_path, capsys):
    start = {"model.path": finished, "train.steps": 0}
    assert train(tmp_path / "run", start | {"model.step": 2}) == 0
    (ours,), (second,), (last,) = (
        checkpoint(*x, ["actor"]) for x in ((tmp_path / "run", 0), (finished, 2), (finished, 4))
    )
    chex.assert_trees_all_equal(ours, second)
    assert (ours["embedding"] != last["embedding"]).any()
    assert json.loads((tmp_path / "run/sources.json").read_text())["model.step"] == "2"
    assert_refused(train(tmp_path / "a", start | {"model.step": 9}), capsys, "0, 1, 2, 3, 4")
    folder = {"model.path": tmp_path, "model.step": 2}
    assert_refused(train(tmp_path / "b", folder), capsys, "no run folder")


def test_a_presets_warm_start_does_not_undo_the_run_that_it_starts_from(finished):
    settings = SMALL | {"model.path": finished, "rollout.max_context": 256}
    experiment = build_experiment(ragen_jax.load_config("bandit:smollm2-135m", settings))
    assert experiment.config.warm_start.actions == "naive"
    (last,) = checkpoint(finished, 4, ["actor"])
    chex.assert_trees_all_equal(jax.device_get(start.initial_actor(experiment)), last)


def test_checkpoints_go_only_when_a_resume_asks_for_that(workdir):
    assert train(workdir, {"train.steps": 5}) == 0
    assert saved_steps(workdir / "checkpoints") == [0, 1, 2, 3, 4, 5]
    assert train(workdir, {"train.steps": 6, "train.keep": 1}) == 0
    rates = {x["step"]: x["val/Bandit/success"] for x in records(workdir) if "eval/set" in x}
    best = max(rates, key=lambda step: (rates[step], step))
    assert saved_steps(workdir / "checkpoints") == sorted({best, 6})


@pytest.mark.full
def test_a_resume_changes_the_rates_on_request_and_records_it(workdir):
    usual = records(workdir)[-1]["train/learning_rate"]
    stopped = {"optimizer.actor_rate": 0, "optimizer.schedule": "constant"}
    assert train(workdir, EVERY | stopped | {"train.steps": 5}) == 0
    assert train(workdir, {"train.steps": 6, "train.save_every": 1}) == 0
    assert usual > 0 and [x["train/learning_rate"] for x in records(workdir)[5:]] == [0, 0]
    chex.assert_trees_all_equal(*(checkpoint(workdir, step, ["actor"]) for step in (4, 6)))
    first, second = map(json.loads, (workdir / "changes.jsonl").read_text().splitlines())
    assert first["step"] == 4 and first["changed"].keys() == {*stopped, "train.steps"}
    assert first["changed"]["optimizer.actor_rate"]["to"] == 0
    assert second == {"step": 5, "changed": {"train.steps": {"from": 5, "to": 6}}}


def test_the_clock_saves_and_stops_a_run(finished, tmp_path, monkeypatch, capsys):
    class Time:
        """Each step takes ten minutes, and nothing else takes any."""

        now = 0

        def monotonic(self):
            return self.now

    def slowly(*inputs, read=loop._read_report):
        clock.now += 600
        return read(*inputs)

    monkeypatch.setattr(stopping, "time", clock := Time())
    monkeypatch.setattr(command, "time", clock)
    monkeypatch.setattr(loop, "_read_report", slowly)
    limits = {"train.save_every": 0, "train.save_minutes": 15, "train.max_minutes": 42}
    assert train(tmp_path, limits) == 0
    assert "saved at step 3, in time for train.max_minutes" in capsys.readouterr().out
    assert saved_steps(tmp_path / "checkpoints") == [0, 2, 3]
    assert train(tmp_path, limits) == 0
    chex.assert_trees_all_equal(checkpoint(tmp_path, 4), checkpoint(finished, 4))


@pytest.mark.full
def test_a_policy_loads_without_its_environments_data(tmp_path):
    rows, code = (shutil.copy(ROOT / "examples" / x, tmp_path) for x in ("rows.jsonl", "mine.py"))
    own = {"envs.Mine.data": rows, "envs.Mine.reward": f"{code}:brief", "rollout.max_context": 256}
    brief = TINY | {"warm_start.steps": 0, "train.steps": 0}
    ragen_jax.train(ragen_jax.load_config("questions", brief | own), tmp_path / "run")
    asked = [{"role": "user", "content": "2 x 3?"}]
    before = ragen_jax.load_policy(tmp_path / "run").log_probs(asked, "6")
    for name in ("rows.jsonl", "mine.py"):
        (tmp_path / name).unlink()
    assert (ragen_jax.load_policy(tmp_path / "run").log_probs(asked, "6") == before).all()
    ragen_jax.export(tmp_path / "run", tmp_path / "model")
