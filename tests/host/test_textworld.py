"""Generated games, compiled by Inform 7 and played by the real interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.envs.host.store import store_folder
from ragen_jax.envs.host.textworld.env import NOT_LISTED, TextWorld
from ragen_jax.envs.host.textworld.generation import FAMILIES, Generator
from ragen_jax.errors import InputError
from tests.cli.small_run import ROOT, assert_refused
from tests.host.helpers import act, games

pytestmark = pytest.mark.filterwarnings("ignore:Game .* is not fully supported")

HUNT = {"family": "treasure_hunter", "options": "--level 3"}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def solve(env):
    """The rest of the return, and the verdict."""
    total = 0
    for _ in range(50):
        _, reward, done, info = env.step(env.solver_action())
        total += reward
        if done:
            return total, info["success"]
    raise AssertionError("the solver does not end")


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_the_walkthrough_wins_in_the_episode_loop(family):
    logic = Generator(family, "").story(0).with_suffix(".json")
    walkthrough = json.loads(logic.read_text())["metadata"]["walkthrough"]
    with games(TextWorld, [0, 0], family=family) as batch:
        total = sum(act(batch, command, command)[0].reward for command in walkthrough[:-1])
        total += act(batch, walkthrough[-1], "look")[0].reward
        assert [(x.done, x.success) for x in batch.episodes] == [(True, True), (False, False)]
    assert total == pytest.approx(1)


@pytest.mark.full
def test_the_solver_wins_the_presets_games_and_waiting_does_not():
    config = ragen_jax.load_config("textworld:qwen2.5-1.5b", {"envs.TextWorld.val_games": 2})
    metrics = ragen_jax.evaluate(config, agent="solver").metrics
    assert metrics["TextWorld/success"] == metrics["TextWorld/action_is_effective"] == 1
    assert metrics["TextWorld/distinct_levels"] == 2

    def wait(chats):
        return ["<think></think><answer>look</answer>"] * len(chats)

    metrics = ragen_jax.evaluate(config, agent=wait).metrics
    assert (metrics["TextWorld/success"], metrics["TextWorld/num_actions"]) == (0, 40)


@pytest.mark.full
def test_the_solver_finds_its_way_back_and_a_mistake_loses():
    env = TextWorld()
    env.reset(0)
    for command in ("open fridge", "take carrot from fridge", "go south", "drop carrot"):
        assert env.step(command)[3]["action_is_effective"]
    rest, won = solve(env)
    assert won and 0 < rest < 1  # the carrot has been paid for

    env.reset(0)
    *_, (shown, reward, done, info) = map(
        env.step, ("open fridge", "take carrot from fridge", "eat carrot")
    )
    assert "You lost" in shown and (reward, done, info["success"]) == (0, True, False)
    assert env.solver_action() == ""


@pytest.mark.full
def test_only_a_listed_command_reaches_the_interpreter():
    with games(TextWorld, [0], **HUNT) as batch:
        (episode,) = batch.episodes
        task = episode.observation.split("\n")[0]
        for answer in ("save", "go south. take passkey", "\\é" * 200):
            (turn,) = act(batch, answer)
            assert (turn.reward, turn.penalty, turn.effective) == (0, 0, False)
            assert episode.observation.startswith(f"{task}\n{NOT_LISTED}\n\nAdmissible actions: [")
        assert act(batch, "Go South")[0].effective and episode.num_actions == 4
        assert not re.search(r">|\d/\d", episode.observation)
        assert act(batch, "take passkey")[0].reward == 1
    assert not list(Path().iterdir())


@pytest.mark.full
def test_the_splits_differ_and_a_game_is_compiled_once():
    train, val = (TextWorld(**HUNT, games=2, val_games=1, split=x) for x in ("train", "val"))
    with games(TextWorld, [1] * 3, group_size=3, **HUNT) as batch:  # all at once
        assert not any(episode.failure for episode in batch.episodes)
    made = {x: x.stat().st_mtime_ns for x in store_folder().glob("TextWorld-*/game.z8")}
    starts = [train.reset(0), train.reset(1), val.reset(0)]
    assert len(set(starts)) == 3 and starts[1] == batch.episodes[0].observation
    assert [train.reset(2), val.load("train/1"), train.load("val/0")] == starts
    assert made == {x: x.stat().st_mtime_ns for x in store_folder().glob("TextWorld-*/game.z8")}
    with pytest.raises(InputError, match="as in train/0"):
        train.load("test/1")


@pytest.mark.full
def test_the_simple_family_validates_on_foods_that_training_never_has():
    env, held_out = TextWorld("simple"), "grilled (garlic|kiwi|carrot)"
    assert not re.search(held_out, env.load("train/0"))
    assert re.search(held_out, env.load("val/0"))
    assert solve(env) == (pytest.approx(1), True)


@pytest.mark.full
def test_another_machine_makes_the_same_game():
    program = "from ragen_jax.envs.host.textworld.env import TextWorld; print(TextWorld().reset(0))"
    own = {"PYTHONHASHSEED": "7", "RAGEN_JAX_DATA_CACHE": "cache", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | own)
    assert printed.decode().strip() == TextWorld().reset(0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--levle 3", r"usage: treasure_hunter --level"),
        ("--level 99", r"no game of the family treasure_hunter .* '--level 99'"),
        ("--level '3", "No closing quotation"),
    ],
)
def test_options_that_give_no_game(options, words):
    with pytest.raises(InputError, match=words):
        TextWorld("treasure_hunter", options)


@pytest.mark.parametrize(
    ("setting", "words"), [("family=cookin", "one of cooking"), ("val_games=0", "from 1 to")]
)
def test_bad_settings(setting, words, capsys):
    status = main(["config", "--config=textworld", f"--config.envs.TextWorld.{setting}"])
    assert_refused(status, capsys, setting.split("=")[0], words)


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "textworld.challenges", None)
    with pytest.raises(InputError, match=r"pip install 'ragen-jax\[textworld\]'"):
        TextWorld()
