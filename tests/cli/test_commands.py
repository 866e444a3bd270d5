"""The commands as a user runs them, on a very small Bandit run."""

import json
import logging
import re
import shutil
import signal
import subprocess
import sys

import chex
import jax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ragen_jax.cli.main import main
from ragen_jax.diagnostics.information import REGIMES
from ragen_jax.training import console
from tests.cli.small_run import ROOT, assert_refused, checkpoint, contents, records, train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run folder, what the run printed, and the names of the programs that it compiled."""
    workdir, compiled, printed = tmp_path_factory.mktemp("run") / "my run", [], []
    handler = logging.Handler()
    handler.emit = lambda record: compiled.extend(
        re.findall(r"Finished XLA compilation of jit\((\w+)\)", record.getMessage())
    )
    with pytest.MonkeyPatch.context() as patch, jax.log_compiles():
        patch.setattr(logging.getLogger("jax"), "handlers", [handler])
        patch.setattr(sys.stdout, "write", printed.append)
        assert train(workdir) == 0
    return workdir, "".join(printed), compiled


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_the_step_and_the_evaluation_compile_once(finished):
    assert finished[2].count("train_step") == finished[2].count("_play") == 1


def test_a_run_tells_its_story(finished):
    story = "Devices: 1 x cpu.*Random policy on Bandit.*agent  | <think>.*before RL.*after 4 steps"
    assert re.search(story.replace("|", r"\|"), finished[1], re.DOTALL)
    assert f"eval '--workdir={finished[0]}'" in finished[1].replace("eval.py", "eval")


def test_metrics_reach_both_logs(workdir):
    steps = records(workdir)
    assert [step["step"] for step in steps] == [0, 1, 2, 3, 4]
    assert [step["step"] for step in steps if "val/Bandit/success" in step] == [0, 4]
    assert all(step["train/grad_norm"] > 0 for step in steps[1:])
    events = EventAccumulator(str(workdir / "tensorboard")).Reload()
    for name in ("train/reward", "train/loss"):
        logged = [event.value for event in events.Scalars(name)]
        assert logged == pytest.approx([step[name] for step in steps[1:]])

    def texts(name):
        return {x.step: x.tensor_proto.string_val[0].decode() for x in events.Tensors(name)}

    regime = "collapse_first_turn_sample/regime"
    assert texts(regime) == {x["step"]: f"    {x[regime]}" for x in steps if regime in x}
    samples = texts("val/Bandit/reasonings")
    first = json.loads((workdir / "rollouts/latest.jsonl").read_text().splitlines()[0])
    assert list(samples) == [0, 4] and first["messages"][2]["content"] in samples[4]


def test_a_stopped_and_resumed_run_equals_an_unbroken_one(finished, tmp_path, monkeypatch):
    def interrupt(progress, step, metrics, monitor):
        if step == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(console.Progress, "show", interrupt)
    assert train(tmp_path) == 130
    assert records(tmp_path)[-1]["step"] == 2
    with (tmp_path / "metrics.jsonl").open("a") as log:  # as a kill after the save leaves it
        log.write('{"step": 3, "train/loss": 1}\n{"step": 4, "tra')
    assert train(tmp_path) == 0
    assert records(tmp_path) == records(finished[0])
    chex.assert_trees_all_equal(checkpoint(tmp_path, 4), checkpoint(finished[0], 4))


def test_diagnostics_are_logged_when_due(workdir):
    measured = [step for step in records(workdir) if "collapse_trajectory_sample/regime" in step]
    assert [step["step"] for step in measured] == [1, 2, 4]
    assert all(step["collapse_trajectory_sample/regime"] in REGIMES for step in measured)


def test_an_early_stop_evaluates_saves_and_holds(tmp_path, capsys):
    # An untaught model writes nothing valid, so every reward ties and no group is kept.
    changes = {"warm_start.steps": 0, "early_stop.empty_steps": 2, "algorithm.estimator": "rloo"}
    for times_said in (1, 0):
        assert train(tmp_path, changes) == 0
        printed = capsys.readouterr().out
        assert "saved at step 2: no group was kept for 2 steps" in printed
        assert printed.count("so nothing was learnt") == times_said
    last = records(tmp_path)[-1]
    assert last["step"] == 2 and "val/Bandit/success" in last and None not in last.values()
    assert last["collapse_first_turn_sample/empty_share"] == 1
    first, second = (checkpoint(tmp_path, step, ["actor"]) for step in (0, 2))
    chex.assert_trees_all_equal(first, second)


def test_a_profile_is_saved(workdir):
    assert train(workdir, {"train.steps": 5}, flags=["--profile"]) == 0
    (trace,) = workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert all(stage in trace.read_bytes() for stage in (b"/rollout/", b"/sample/", b"/update/"))
    last = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["time/tokens_per_second"] * last["time/step"] == pytest.approx(last["train/tokens"])


def test_a_dry_run_shows_the_run_and_writes_nothing(tmp_path, capsys):
    assert train(tmp_path / "run", {"mesh.fsdp": 2}, flags=["--dry_run"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"<think>\[\[.+</answer>\]\]\n", printed) and "Worst case: " in printed
    assert re.search(r"layers/up/kernel +\(1, 16, 128\) +\(1, 8, 128\)", printed)
    assert "KV cache" in printed and "The compiled step takes" in printed
    assert not any(tmp_path.iterdir())


def test_lora_trains_only_adapters_and_the_value_head(tmp_path, capsys):
    changes = {"lora.rank": 2, "lora.targets": "value,up", "train.steps": 1}
    assert train(tmp_path, changes) == 0
    frozen = contents(tmp_path / "checkpoints/frozen")
    assert train(tmp_path, changes | {"train.steps": 2}) == 0
    assert frozen == contents(tmp_path / "checkpoints/frozen")
    before, after = (checkpoint(tmp_path, step, ["actor", "critic"]) for step in (0, 2))
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), before, after)
    adapter, head = {"lora_a": True, "lora_b": True}, {"weights": True, "offset": True}
    assert changed == [{"layers": {"value": adapter, "up": adapter}}, {"head": head}]
    assert 0 <= records(tmp_path)[1]["train/kl"] < records(tmp_path)[2]["train/kl"]

    capsys.readouterr()
    assert main(["eval", f"--workdir={tmp_path}", "--config.mesh.fsdp=1"]) == 0
    reward = records(tmp_path)[-1]["val/Bandit/reward"]
    assert f"Bandit/reward: {reward:.4f}" in capsys.readouterr().out


def test_a_finished_run_is_left_alone(workdir):
    before = contents(workdir)
    assert train(workdir) == 0
    assert contents(workdir) == before


def test_eval_repeats_the_runs_last_validation(workdir, capsys):
    assert main(["eval", f"--workdir={workdir}", "--config.mesh.fsdp=2"]) == 0
    printed = dict(re.findall(r"(Bandit/\S+): (\S+)", capsys.readouterr().out))
    assert {"Bandit/success", "Bandit/num_actions", "Bandit/pass@1"} <= set(printed)
    for name, value in printed.items():
        assert float(value) == pytest.approx(records(workdir)[-1][f"val/{name}"], abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train.stepz": 1}, ["train.stepz", "train.steps"]),
        ({"train.steps": "many"}, ["train.steps", "many", "whole number"]),
        ({"optimizer.actor_rate": "nan"}, ["optimizer.actor_rate", "nan"]),
        ({"train.tags": "Bandid"}, ["Bandid", "Bandit"]),
        ({"envs.Bandit.risky_probability": 2}, ["risky_probability", "from 0 to 1"]),
        ({"model.path": "./no/such/model"}, ["no/such/model"]),
        ({"mesh.data": 3}, ["train.minibatch", "3 devices"]),
        ({"mesh.data": 8}, ["mesh.data=8", "4 cpu"]),
        ({"mesh.tensor": 2}, ["mesh.tensor", "1 KV heads"]),
        ({"recipe": "starpo-s"}, ["recipe", "starpo_s"]),
        ({"rollout.window": 2}, ["rollout.window=2", "context_mode=full", "do not combine"]),
        ({"algorithm.grounding_coef": 0.1}, ["grounding_coef", "checks reasoning"]),
        ({"lora.targets": "query,q_proj"}, ["lora.targets", "q_proj", "gate"]),
        ({"model.remat": "true"}, ["model.remat", "none", "full"]),
        ({"mesh.data": 3, "train.minibatch": 6}, ["train.groups", "now 32", "3 devices"]),
        ({"rollout.max_context": 12}, ["rollout.max_context=12", "first turn"]),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(tmp_path, capsys, changes, words):
    assert_refused(train(tmp_path / "run", changes), capsys, *words)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "words"),
    [("bandit:qwen2.5-05b", ["variant", "qwen2.5-0.5b"]), ("sokobn", ["sokobn", "sokoban"])],
)
def test_an_unknown_config_is_refused(tmp_path, capsys, config, words):
    assert_refused(train(tmp_path, config=config), capsys, *words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--devices=2"], ["--devices", "--dry_run"]),
        (["--dry_run", "--devices=0"], ["--devices is 0"]),
        (["--target=h100"], ["--target", "--dry_run"]),
        (["--hlo=step.hlo"], ["--hlo", "--dry_run"]),
        (["--dry_run", "--hlo=."], ["--hlo", "not a plain file"]),
        (["--dry_run", "--target=h200x"], ["--target", "h100"]),
        (["--processes=2"], ["--coordinator"]),
        (["--coordinator=localhost", "--processes=2", "--process_id=0"], ["HOST:PORT"]),
        (["--coordinator=localhost:1", "--processes=2", "--process_id=2"], ["from 0 to N - 1"]),
    ],
)
def test_bad_flags_are_refused(tmp_path, capsys, flags, words):
    assert_refused(train(tmp_path, flags=flags), capsys, *words)


def test_an_unsupported_model_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert_refused(train(tmp_path / "run", {"model.path": tmp_path}), capsys, "gpt2", "llama")


@pytest.mark.parametrize(
    ("damage", "changes", "words"),
    [
        ({}, {"builtin.width": 32}, ["builtin.width was 16 and is now 32"]),
        ({"config.json": '{"format_version": 99}'}, {}, ["format_version 99", "Upgrade"]),
        ({"config.json": '{"model_type": "llama"}'}, {}, ["not from a ragen-jax run"]),
        ({"config.json": "{"}, {}, ["config.json", "JSON"]),
        ({"metrics.jsonl": "oops\n"}, {"train.steps": 5}, ["metrics.jsonl, line 1"]),
        ({f"checkpoints/{n}/actor/manifest.ocdbt": "x" for n in (0, 3, 4)}, {}, ["4", "damaged"]),
        ({"checkpoints/4/format/metadata": '{"format_version": 3}'}, {}, ["Upgrade"]),
        ({}, {"train.online_k": 5}, ["multiply train.groups by k"]),
    ],
)
def test_an_incompatible_run_folder_is_left_as_it_is(workdir, capsys, damage, changes, words):
    for name, text in damage.items():
        (workdir / name).write_text(text)
    before = contents(workdir)
    assert_refused(train(workdir, changes), capsys, *words)
    assert contents(workdir) == before


@pytest.mark.parametrize(
    ("script", "flag"), [("train.py", "--config=nothing"), ("eval.py", "--workdir=nothing")]
)
def test_launch_scripts_run_from_anywhere(tmp_path, script, flag):
    command = [sys.executable, ROOT / "launch" / script, flag]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: ") and "nothing" in result.stderr
