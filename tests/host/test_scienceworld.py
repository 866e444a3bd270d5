"""ScienceWorld's rules and splits, on the real simulator."""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.envs.host.scienceworld.env import ScienceWorld
from ragen_jax.errors import InputError
from tests.cli.small_run import assert_refused, records

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Java is missing")
# Of seven topics. The others' gold paths take longer to find and play.
TASKS = "1-2,2-1,3-1,3-3,4-1,4-2,4-3,6-1,6-2,7-1,7-3,8-2"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def env():
    with contextlib.closing(ScienceWorld(jvms=1)) as made:
        yield made


@pytest.fixture(scope="module")
def stock():
    """The package's own wrapper, with a JVM to itself."""
    from scienceworld import ScienceWorldEnv

    with pytest.MonkeyPatch.context() as patch:  # without these it differs from itself
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2")
        made = ScienceWorldEnv()
    yield made
    made.close()
    made.close = lambda: None  # its finalizer would call it again


@needs_java
@pytest.mark.full
def test_gold_paths_score_100_through_the_episode_loop():
    own = {"envs.ScienceWorld.tasks": TASKS, "envs.ScienceWorld.val_variations": 1}
    own |= {"envs.ScienceWorld.jvms": 1}
    config = ragen_jax.load_config("scienceworld:qwen2.5-1.5b", own)
    metrics, episodes = ragen_jax.evaluate(config, agent="solver")
    assert len({episode["messages"][1]["content"] for episode in episodes}) == 12
    assert metrics["ScienceWorld/score"] == 100 and metrics["ScienceWorld/success"] == 1
    assert metrics["ScienceWorld/env_failed"] == 0
    assert metrics["ScienceWorld/reward"] == pytest.approx(1)


@needs_java
@pytest.mark.full
def test_an_episode_is_as_the_packages_wrapper_plays_it(env, stock):
    stock.load("chemistry-mix-paint-secondary-color", 20, "", generateGoldPath=True)
    first = stock.reset()[0]
    assert env.load("6-2 20") == f"{stock.get_task_description()}\n{first}"
    paid, done = 0.0, False
    for action in stock.get_gold_action_sequence():
        env.random_action(random.Random(0))  # neither question may disturb the world
        assert env.solver_action() == action
        text, _, completed, info = stock.step(action)
        shown, reward, done, ours = env.step(action)
        paid += reward
        assert shown.endswith(f"\n{text}") and done == completed
        assert ours["score"] == info["score"] == round(100 * paid)
        if done:
            break
    assert done and ours["success"]


@needs_java
@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "part", "most"),
    [
        ({"val_variations": 1}, "train", None),
        ({"split": "val", "train_variations": 1}, "dev", None),
        ({"split": "val", "val_split": "test", "val_variations": 6}, "test", 6),
    ],
)
def test_the_splits_are_the_packages(stock, settings, part, most):
    expected = []
    for task in ("boil", "power-component"):
        stock.load(task)
        expected += [(task, n) for n in getattr(stock, f"get_variations_{part}")()[:most]]
    with contextlib.closing(ScienceWorld("boil, 3-1, 1-1", jvms=1, **settings)) as made:
        assert sorted(made.variations) == expected != made.variations
        assert made.task_count == len(expected)
        stock.load(*made.variations[2])
        assert made.reset(made.task_count + 2).endswith(stock.reset()[0])


@needs_java
def test_a_wrong_focus_loses_the_score_and_nonsense_is_invalid(env):
    env.load("find-plant 0")
    steps = [env.step(env.solver_action()) for _ in range(2)]
    gained = steps[-1][3]["score"]
    assert 0 < gained < 100 and sum(step[1] for step in steps) == pytest.approx(gained / 100)

    shown, reward, done, info = env.step("sing\nloudly é")
    assert "No known action" in shown and "Your task is" in shown
    assert (reward, done, info["action_is_valid"]) == (0, False, False)
    assert env.solver_action() == ""

    _, reward, done, info = env.step("focus on air")
    assert (reward, done) == (-gained / 100, True)
    assert info == {"success": False, "action_is_valid": True, "score": 0, "best_score": gained}


@needs_java
@pytest.mark.full
def test_score_takes_a_level(capsys):
    moves = "look around", "focus on air"
    replies = [f"<think></think><answer>{move}</answer>" for move in moves]
    Path("in.jsonl").write_text(json.dumps({"level": "find-plant 0", "responses": replies}))
    flags = "--config=scienceworld", "--config.envs.ScienceWorld.jvms=1"
    assert main(["score", *flags, "--input=in.jsonl"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["num_turns"], result["score"], result["success"]) == (2, 0, False)


@needs_java
def test_random_actions_vary_and_are_understood(env):
    env.load("boil 0")
    actions = {env.random_action(random.Random(seed)) for seed in range(12)}
    assert len(actions) > 8 and not any("OBJ" in action for action in actions)
    assert sum(env.step(action)[3]["action_is_valid"] for action in sorted(actions)) > 4


@needs_java
@pytest.mark.parametrize(
    ("level", "complaint"),
    [("boil", "a task and a number"), ("boyl 1", "mean 'boil'"), ("boil 30", "0 to 29")],
)
def test_bad_levels(env, level, complaint):
    with pytest.raises(InputError, match=complaint):
        env.load(level)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tasks": "boil,meld"}, "mean 'melt'"),
        ({"simplifications": "opendoors"}, "mean 'openDoors'"),
        ({"simplifications": "easy,openDoors"}, "easy must stand alone"),
        ({"simplifications": "noElectricalAction"}, "power-component cannot be solved"),
        ({"val_split": "train"}, "dev or test"),
        ({"val_variations": -1}, "val_variations is -1"),
        ({"jvms": -1}, "jvms is -1"),
    ],
)
def test_bad_settings(settings, complaint, capsys):
    flags = [f"--config.envs.ScienceWorld.{name}={value}" for name, value in settings.items()]
    status = main(["eval", "--config=scienceworld", "--agent=solver", *flags])
    assert_refused(status, capsys, complaint)


def test_what_is_missing_is_named(capsys, monkeypatch, tmp_path):
    command = ["eval", "--config=scienceworld", "--agent=solver"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    assert_refused(main(command), capsys, "none on the PATH", "apt install default-jre-headless")

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert_refused(main(command), capsys, "none in JAVA_HOME")
    Path("bin").mkdir()
    Path("bin/java").write_text("#!/bin/sh\necho 'No runtime present' >&2; exit 1")
    Path("bin/java").chmod(0o755)
    assert_refused(main(command), capsys, "Java does not start (No runtime present)", "apt install")

    monkeypatch.setitem(sys.modules, "scienceworld.constants", None)
    with pytest.raises(InputError, match=r"ragen-jax\[scienceworld\]"):
        ScienceWorld()


@needs_java
@pytest.mark.full
def test_smollm2_makes_an_update():
    own = {"train.steps": 1, "train.groups": 1, "train.group_size": 8, "train.eval_first": False}
    own |= {"rollout.max_turns": 2, "rollout.max_reply": 12, "rollout.window": 1}
    own |= {"rollout.max_context": 640, "train.minibatch": 16, "eval.groups": 1, "lora.rank": 4}
    own |= {"envs.ScienceWorld.tasks": "find-plant", "envs.ScienceWorld.jvms": 1}
    # Without the entropy bonus, only a difference in rewards gives a gradient.
    own |= {"algorithm.entropy_coef": 0, "diagnostics.collapse_every": 0, "mesh.fsdp": 1}
    flags = [f"--config.{name}={value}" for name, value in own.items()]
    assert main(["train", "--config=scienceworld:smollm2-135m", "--workdir=run", *flags]) == 0
    step = records(Path("run"))[-1]
    assert step["train/grad_norm"] > 0 and step["train/reward_std"] > 0
    assert step["train/env_failed"] == step["train/too_long"] == 0
    assert step["train/updates"] == 1 and step["train/skipped"] == 0
