"""`score` and `play`."""

import io
import json
import re
from pathlib import Path

import pytest

from ragen_jax.cli.main import main
from tests.cli.small_run import ROOT, assert_refused

LEVEL = "######\n#@ $.#\n######"


def reply(answer):
    return f"<think>so</think><answer>{answer}</answer>"


def score(lines, *flags, config="sokoban", **saving):
    text = "".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines)
    Path("in.jsonl").write_text(text, **saving)
    return main(["score", f"--config={config}:qwen2.5-3b", "--input=in.jsonl", *flags])


def scored(capsys, *positional, **named):
    assert score(*positional, **named) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def test_rewards_worked_by_hand(capsys):
    lines = [
        {"id": "a", "level": LEVEL, "responses": [reply("Right"), reply("right"), reply("Left")]},
        {"seed": 1, "responses": []},
        "",
        {"level": LEVEL, "responses": ["Right", "so</think><answer>Jump || Right</answer>"]},
        {"level": ["#######", "#PX_O_#", "#_√___#", "#######"], "responses": [reply("Up")] * 9},
    ]
    results = scored(capsys, lines, encoding="utf-8-sig", newline="\r\n")
    assert [(x["success"], x["total_reward"], x["rewards"]) for x in results] == [
        (True, 10.8, [-0.1, 10.9]),
        (False, 0, []),
        (False, -0.3, [-0.1, -0.2]),
        (False, -0.5, [-0.1] * 5),
    ]
    assert results[0]["id"] == "a" and results[2]["turns"][1]["actions"] == ["Right"]


def test_a_games_own_measures_are_given(capsys):
    slides = [reply(way) for way in ("Left", "Down", "Right", "Down") * 10]
    lines = [{"seed": 3, "responses": slides}, {"seed": 3, "responses": []}]
    flags = ["--config.envs.game_2048.use_log_reward=false", "--config.envs.game_2048.two_prob=1"]
    played, idle = scored(capsys, lines, *flags, config="game_2048")
    assert played["final_score"] == sum(x for x in played["rewards"] if x > 0) > 0
    assert played["max_tile"] in (8, 16, 32, 64)  # 42 tiles of 2 are all that it can have had
    assert (idle["final_score"], idle["max_tile"]) == (0, 2)


def test_a_lake_and_replies_without_reasoning():
    lines = [
        {"level": "SF\nHG", "responses": [f"<answer>{answer}</answer>"]}
        for answer in ("Right || Down", "Down || Right")
    ]
    flags = "--config.envs.CoordFrozenLake.success_rate=1", "agent_proxy.enable_think=False"
    assert score(lines, *flags, "--output=new/out.jsonl", config="frozen_lake") == 0
    results = list(map(json.loads, Path("new/out.jsonl").read_text().splitlines()))
    assert [(x["total_reward"], x["num_actions"]) for x in results] == [(1, 2), (0, 1)]


def test_upstreams_episodes_get_upstreams_rewards(capsys, reference):
    episodes = list(
        map(json.loads, (reference / "sokoban_episodes.jsonl").read_text().splitlines())
    )
    lines = [
        {"level": x["grid"], "responses": [reply(step["action"]) for step in x["steps"]]}
        for x in episodes
    ]
    flags = "--config.rollout.max_turns=99", "--config.envs.CoordSokoban.max_actions=99"
    for result, episode in zip(scored(capsys, lines, *flags), episodes, strict=True):
        assert result["rewards"] == pytest.approx([step["reward"] for step in episode["steps"]])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"seed": 1, ', ["not JSON"]),
        ("[1]", ["object"]),
        ({"seed": 1, "responses": "Up"}, ["responses", "list"]),
        ({"responses": []}, ["level or a seed"]),
        ({"seed": -1, "responses": []}, ["seed is -1"]),
        ({"level": "####\n#@$#\n####", "responses": []}, ["0 target"]),
        ({"level": "hello", "responses": []}, ["0 CoordSokoban levels"]),
        ({"seed": 1, "tag": "Lake", "responses": []}, ["Lake", "CoordSokoban"]),
    ],
)
def test_a_bad_line_is_reported_and_nothing_is_written(capsys, line, words):
    status = score([{"level": LEVEL, "responses": []}, line], "--output=out.jsonl")
    assert_refused(status, capsys, "in.jsonl, line 2", *words)
    assert not Path("out.jsonl").exists()


def test_a_seed_picks_among_the_levels_of_a_file(capsys):
    Path("two.xsb").write_text(f"{LEVEL}\n\n#####\n#@$.#\n#####")
    lines = [{"seed": seed, "level": " ", "responses": [reply("Right")]} for seed in (4, 5)]
    results = scored(capsys, lines, "--config.eval.levels=two.xsb")
    assert [x["total_reward"] for x in results] == [-0.1, 10.9]


def test_an_empty_level_is_the_seeds_task(capsys):
    rows = [{"question": f"Say {n}.", "answer": f"#### {n}"} for n in range(20)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = [{"seed": 5, "responses": [reply(n)]} for n in range(20)]
    lines += [line | {"level": ""} for line in lines]
    results = scored(capsys, lines, "--config.envs.MetamathQA.data=data.jsonl", config="metamathqa")
    assert results[:20] == results[20:] and sum(x["success"] for x in results) == 2


def test_success_is_null_without_a_verdict_and_own_figures_are_given(capsys):
    own = f"--config.envs.Mine.type={ROOT}/tests/host/games.py:Strict", "--config.eval.tags=Mine"
    (result,) = scored(capsys, [{"seed": 0, "responses": [reply("go")]}], *own)
    assert (result["success"], result["total_reward"]) == (None, 1)
    question = "Which river does Belano Town lie on?"
    lines = [{"level": question, "responses": [reply("finish[Some River]")]}]
    (result,) = scored(capsys, lines, config="search")
    assert (result["success"], result["exact_match"]) == (True, 0)


def test_an_input_is_never_overwritten_and_another_file_only_if_asked(capsys):
    lines, levels = [{"seed": 0, "responses": []}], "--config.eval.levels=mine.xsb"
    Path("mine.xsb").write_text(LEVEL)
    Path("link").symlink_to("mine.xsb")
    for name in ("in.jsonl", "mine.xsb", "link"):
        assert_refused(score(lines, levels, f"--output={name}", "--overwrite"), capsys, "an input")
    assert_refused(score(lines, "--output=mine.xsb"), capsys, "exists", "--overwrite")
    assert Path("mine.xsb").read_text() == LEVEL
    assert score(lines, "--output=mine.xsb", "--overwrite") == 0


@pytest.mark.parametrize(
    ("source", "left"),
    [("--config=sokoban", ["4", "2", "0"]), ("--config-name=_2_sokoban", ["10", "9", "9"])],
)
def test_the_agent_is_told_the_actions_that_it_can_still_take(source, left, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("left\nnothing\n"))
    Path("one.xsb").write_text(LEVEL)
    assert main(["play", source, "--levels=one.xsb", "--config.rollout.max_turns=2"]) == 0
    assert re.findall(r"Actions left: (\d+)", capsys.readouterr().out) == left


def test_a_person_plays_with_the_models_prompt(capsys, monkeypatch):
    Path("two.xsb").write_text(f"{LEVEL}\n\n{LEVEL}")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"sideways\nright\n{reply('Right')}\n"))
    assert main(["play", "--config=sokoban:qwen2.5-3b", "--levels=two.xsb"]) == 0
    printed = capsys.readouterr().out
    story = "3x6 board", "#P_XO#", "reply was invalid", "#__P√#", "success, reward 10.70", "level 2"
    places = list(map(printed.index, story))
    assert places == sorted(places)
