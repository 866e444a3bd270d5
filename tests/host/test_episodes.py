import gc
import math
import os
import subprocess
import sys
import zlib

import gymnasium
import psutil
import pytest

from examples.lake import Lake
from ragen_jax.envs.host.environment import HostEnvironment, logging_failures
from ragen_jax.envs.host.gym import Gymnasium
from ragen_jax.envs.host.processes import MostlyFailing, closing_servers
from ragen_jax.errors import InputError
from ragen_jax.training import sweep
from tests.cli.small_run import ROOT
from tests.host.games import Owner, Puppet, Refereed, Strict, Upstream
from tests.host.helpers import act, assert_none_left, games

WITH_ROOT = os.environ | {"PYTHONPATH": str(ROOT)}


def test_a_failure_ends_only_its_episode(tmp_path):
    answers = "pay 1 || raise boom", "hang", "crash", "pay nan", "pay 2", *["pay 2"] * 7
    log = tmp_path / "failures.log"
    with (
        logging_failures(log),
        pytest.warns(UserWarning, match="An episode of Puppet failed"),
        games(Puppet, range(12), folder=str(tmp_path), time_limit=3.0, bad_reset=4) as batch,
    ):
        turns = act(batch, *answers)
        hung = set(map(int, (tmp_path / "pids").read_text().split()))
        assert_none_left(lambda process: process.pid in hung)
        later = act(batch, *["pay 3"] * 12)
    assert [turn.reward for turn in turns] == [1, 0, 0, 0, 0, *[2] * 7]
    assert [turn.reward for turn in later] == [0] * 5 + [3] * 7
    causes = "ValueError: boom", "time_limit of 3 s", "status -9", "reward nan", "no such start"
    for cause, message in zip(causes, batch.messages, strict=False):
        assert "The environment failed." in message and cause in log.read_text()
    assert "raise ValueError(rest)" in log.read_text() and not any(x.penalty for x in turns)


def test_mostly_failing_stops_with_the_cause():
    cause = r"3 of the last 4 .* ValueError: boom .*games\.py, line"
    with pytest.raises(MostlyFailing, match=cause), games(Puppet, range(4)) as batch:
        act(batch, "raise boom", "raise boom", "crash", "wait")


@pytest.mark.parametrize("workers", [40, 0])
def test_calls_that_wait_hold_up_no_others(tmp_path, workers):
    with games(Puppet, range(40), folder=str(tmp_path), workers=workers) as batch:
        assert all(turn.valid for turn in act(batch, *["meet 40"] * 40))
    assert not any(episode.failed for episode in batch.episodes)


def test_a_number_of_workers_is_a_limit(tmp_path):
    with games(Puppet, range(3), folder=str(tmp_path), workers=1, time_limit=0.5) as batch:
        act(batch, "meet 2", "meet 2", "meet 2")
    assert [episode.failed for episode in batch.episodes] == [True, False, False]


def test_numbers_in_info_are_metrics():
    info = '{"steps": 3, "near": true, "name": "x", "success": true, "far": NaN, "all": [1]}'
    with games(Puppet, [0]) as batch:
        act(batch, f"info {info}")
    assert batch.episodes[0].info == {"info/steps": 3, "info/near": 1}


def test_finish_sees_the_whole_episode_and_an_invalid_step_can_be_shown():
    with games(Refereed, [0, 0]) as batch:
        act(batch, "foul", "info {}")
        assert "A foul." in batch.messages[0]
        act(batch, "wait", "wait")
    found = [(x.ending.reward, x.success, x.info["info/last"]) for x in batch.episodes]
    assert found == [(6, True, len("<answer>wait</answer>")), (4, False, 24)]


def test_long_observations_are_cut_between_characters():
    with games(Puppet, [0], max_observation=101) as batch:
        act(batch, "long")
    assert batch.messages == [f"Reward: 0.0\n{'é' * 42}\n[cut: too long]\nActions left: 9"]
    assert batch.episodes[0].measures["cut_observations"] == 1


def test_an_invalid_step_keeps_its_reward_and_its_end():
    with games(Puppet, [0, 0]) as batch:
        turns = act(batch, "foul || pay 5", "forfeit || pay 5")
    assert [turn[:3] for turn in turns] == [(4, -0.1, False), (-1, -0.1, False)]
    assert [x.num_actions for x in batch.episodes] == [1, 0] and "A foul" in batch.messages[1]


@pytest.mark.parametrize(
    ("info", "success"),
    [
        ("{}", math.nan),
        ('{"won": false}', 0),
        ('{"won": true}', 1),
        ('{"is_success": 1.0}', 1),
        ('{"success": null}', math.nan),
    ],
)
def test_success_is_the_environments_verdict_whatever_the_reward(info, success):
    with games(Puppet, [0]) as batch:
        assert act(batch, f"info {info}")[0].reward == 1
    assert batch.episodes[0].measures["success"] == pytest.approx(success, nan_ok=True)


def test_the_best_path_along_the_cliff_is_a_success():
    settings = {"arguments": '{"render_mode": "ansi"}', "actions": "Up,Right,Down,Left"}
    with games(Gymnasium, [0], id="CliffWalking-v1", max_actions=20, **settings) as batch:
        rewards = [act(batch, x)[0].reward for x in ("Up", *["Right"] * 11, "Down")]
    assert sum(rewards) == -13 and batch.episodes[0].measures["success"] == 1


@pytest.mark.parametrize(
    ("kind", "settings", "answer", "valid"),
    [
        (Lake, {"maps": "PG" + "_" * 14}, "Right || Foo", False),
        (Lake, {"maps": "PG" + "_" * 14}, "Right || Left", True),
        (Upstream, {}, "Up || Foo", False),
        (Upstream, {}, "Up || Down", True),
        (Strict, {}, "a || b", True),
        (Strict, {"raises": True}, "a || b", True),
    ],
)
def test_an_action_after_the_end_is_checked_and_not_played(kind, settings, answer, valid):
    with games(kind, [2], **settings) as batch:
        (turn,), (episode,) = act(batch, answer), batch.episodes
    assert (turn.valid, turn.actions, episode.num_actions) == (valid, answer.split()[0], 1)
    assert turn.reward > 0 and not episode.failed


@pytest.mark.parametrize("name", ["random", "secrets", "socket"])
def test_a_file_in_the_current_folder_does_not_hide_the_library(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text("open('ran', 'w'); raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with games(Gymnasium, [0], id="FrozenLake-v1", arguments='{"render_mode": "ansi"}') as batch:
        assert not batch.episodes[0].failed
    for start in (["-m", "ragen_jax"], ["-P", "-c", sweep._PROGRAM]):
        subprocess.run([sys.executable, *start, "--help"], env=WITH_ROOT, check=True)
    assert not (tmp_path / "ran").exists()


def test_a_group_shares_its_start_but_not_its_luck():
    def luck():
        with games(Puppet, [7] * 3, group_size=3) as batch:
            assert set(batch.messages) == {"Start 7\nActions left: 10"}
            act(batch, *["luck"] * 3)
        return batch.messages

    assert len(set(first := luck())) == 3 and luck() == first


def test_levels_are_split_by_content():
    for split in ("train", "val"):
        with games(Lake, range(24), split=split) as batch:
            held_out = {zlib.crc32(x.observation.encode()) % 5 == 0 for x in batch.episodes}
        assert held_out == {split == "val"} and len(set(batch.messages)) > 20


def test_upstreams_interface():
    with games(Upstream, [1]) as batch:
        assert batch.episodes[0].env.notation == "Actions: Up, Down"
        (turn,) = act(batch, "sideways || UP")
        assert turn[:4] == (0.5, -0.1, False, False) and "Height 2" in batch.messages[0]
        act(batch, "Up || Up")
    assert batch.episodes[0].num_actions == 2 and not batch.episodes[0].success


def test_gymnasium_against_itself():
    arguments = '{"render_mode": "ansi", "is_slippery": false}'
    names, path = ["Left", "Down", "Right", "Up"], [1, 1, 2, 2, 1, 2]
    theirs = gymnasium.make("FrozenLake-v1", is_slippery=False)
    theirs.reset(seed=0)
    with games(
        Gymnasium, [0], id="FrozenLake-v1", arguments=arguments, actions=",".join(names)
    ) as batch:
        assert batch.messages[0].startswith("[S]FFF\nFHFH")
        for action in path:
            state, reward, done, *_ = theirs.step(action)
            assert act(batch, names[action])[0].reward == reward and batch.episodes[0].done == done
            assert "".join(batch.episodes[0].observation.split()[-4:]).index("[") == state
    assert batch.episodes[0].success


def test_the_server_ends_with_its_environment():
    before = set(psutil.Process().children())
    env = HostEnvironment(Puppet, "train", {})
    (server,) = set(psutil.Process().children()) - before
    del env
    gc.collect()
    assert not server.is_running()


def test_a_class_keeps_its_defaults_and_what_it_started_ends_with_it(tmp_path):
    with closing_servers(), games(Owner, [0], split="train", folder=str(tmp_path)) as batch:
        assert batch.messages == ["Guess the word.\nActions left: 50"]
        assert act(batch, "stop a child")[0].reward == 4  # resets, and not 64
    assert (tmp_path / "closed").exists()
    assert_none_left(lambda process: process.pid == int((tmp_path / "pid").read_text()))


def test_bad_settings():
    with pytest.raises(InputError, match="time_limit is nan"):
        HostEnvironment(Puppet, "train", {"time_limit": float("nan")})
    with pytest.raises(InputError, match=r"Gymnasium: .*NoSuchGame"):
        HostEnvironment(Gymnasium, "train", {"id": "NoSuchGame-v0"})
