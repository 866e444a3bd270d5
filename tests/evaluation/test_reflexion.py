"""ReAct and Reflexion, for a function, an API and a local model."""

import json
import re
from dataclasses import replace

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.errors import InputError
from ragen_jax.evaluation.agents import ChatAgent, evaluate_agent
from ragen_jax.evaluation.local_chats import LocalChats
from ragen_jax.evaluation.prompting import NOTES, REACT, REQUEST, REVIEWER
from ragen_jax.evaluation.reflexion import Reflexion
from ragen_jax.evaluation.session import play_agent
from ragen_jax.evaluation.text_agent import Answer
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment
from tests.evaluation.server import completion, serving, solve
from tests.evaluation.test_agents import LAKE

NOTE, IDLE = "Search for the way first.", "<think>Hm.</think><answer>Wait</answer>"
SOKOBAN = {"eval.tags": "SimpleSokoban", "eval.groups": 6, "eval.batch": 4}


def needs_its_note(chat):
    if chat[0]["content"] == REVIEWER:
        return f"<think>Let me see.</think>{NOTE}"
    return solve(chat) if NOTE in chat[0]["content"] else IDLE


def evaluated(reply, method="reflexion", preset="sokoban", settings=SOKOBAN):
    config = ragen_jax.load_config(preset, settings | {"eval.method": method})
    found = ragen_jax.evaluate(config, agent=lambda chats, **_: list(map(reply, chats)))
    return {name.partition("/")[2]: x for name, x in found.metrics.items()}, found.episodes


def by_trial(metrics):
    return [[metrics[f"{arm}@{k}"] for k in (1, 2, 3)] for arm in ("reflexion", "retries")]


def test_react_asks_for_one_action_a_turn_and_keeps_the_budget_of_actions():
    up = "<think>Up.</think><answer>Up || Up</answer>"
    (plain, _), (react, episodes) = (evaluated(lambda _: up, x) for x in ("plain", "react"))
    assert react["num_actions"] == plain["num_actions"] == react["turns"] > plain["turns"]
    assert react["success"] == plain["success"]
    system = episodes[0]["messages"][0]["content"]
    assert REACT in system and "Reply with one answer" in system


def test_an_agent_that_needs_its_reflection_wins_the_second_trial_and_no_plain_retry():
    metrics, episodes = evaluated(needs_its_note)
    assert by_trial(metrics) == [[0, 1, 1], [0, 0, 0]] and metrics["success"] == 1
    for episode in episodes:
        own, system = episode["metadata"], episode["messages"][0]["content"]
        assert (own["trials"], own["reflections"]) == (2, [NOTE])
        assert system.endswith(f"\n\n{NOTES}\nAfter attempt 1: {NOTE}")
        assert own["total_turns"] == 10 + own["num_turns"]
    assert [x["metadata"]["group_id"] for x in episodes] == list(range(6))
    assert metrics["turns"] > 10 and "tokens" not in metrics


def test_only_failures_are_retried_and_a_reflection_sees_its_own_attempt():
    records, played = [], []

    def reply(chat):
        if chat[0]["content"] == REVIEWER:
            records.append(chat[1]["content"])
            return f"note {chat[1]['content'].count('After attempt')}"
        played.append(chat[1]["content"]) if len(chat) == 2 else None
        return solve(chat) if chat[1]["content"].index("P") % 2 else IDLE

    metrics, episodes = evaluated(reply, settings=SOKOBAN | {"eval.trials": 5})
    lost = [x for x in episodes if not x["metadata"]["success"]]
    assert 0 < len(lost) < 6 and len(played) == 6 + 2 * 4 * len(lost)
    assert by_trial(metrics) == [[(6 - len(lost)) / 6] * 3] * 2
    for episode in lost:
        own = [x for x in records if f"Task:\n{episode['messages'][1]['content']}" in x]
        assert len(own) == 4 and own[0].count(f"You:\n{IDLE}\n\nResult:") == 10
        assert own[0].endswith(REQUEST)
        notes = re.findall(r"After attempt (\d): note (\d)", episode["messages"][0]["content"])
        assert notes == [("2", "1"), ("3", "2"), ("4", "3")]


def test_a_retry_has_luck_of_its_own_which_both_arms_share():
    down = "<think>On.</think><answer>Down</answer>"
    settings = {"eval.groups": 64, "envs.CoordFrozenLake.success_rate": 0.34}
    reflexion, retries = by_trial(
        evaluated(lambda _: down, "reflexion", "frozen_lake", settings)[0]
    )
    assert reflexion == retries and retries[0] < retries[2]


def test_a_failure_after_the_first_trial_loses_that_trial_and_leaves_no_episode_out():
    def reply(chat):
        if chat[0]["content"] == REVIEWER:
            return NOTE if len(chat[1]["content"]) % 2 else None
        return None if NOTE in chat[0]["content"] else IDLE

    metrics, episodes = evaluated(reply)
    assert (metrics["request_failed"], metrics["disturbed"]) == (0, 1)
    assert by_trial(metrics) == [[0] * 3] * 2
    assert {x["metadata"]["success"] for x in episodes} == {False}


def test_episodes_without_a_verdict_are_in_no_rate_whatever_their_chunk(tmp_path):
    rows = [{"prompt": f"Say {n}.", "n": n} for n in range(40)]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    code = "def paid(n, **_): return [0.0] * len(n)\n"
    (tmp_path / "mine.py").write_text(code + "def odd(n, **_): return [x % 2 or None for x in n]")
    own = {"data": str(file), "reward": f"{tmp_path}/mine.py:paid,{tmp_path}/mine.py:odd"}
    settings = {f"envs.Mine.{name}": x for name, x in (own | {"success": "odd"}).items()}
    metrics, episodes = evaluated(str, "reflexion", "questions", settings | {"eval.batch": 1})
    assert {x["metadata"]["success"] for x in episodes} == {True, None}
    assert by_trial(metrics) == [[1] * 3] * 2


def test_a_function_is_offered_no_tools_for_a_reflection():
    offered = set()

    def agent(chats, tools):
        offered.add((chats[0][0]["content"] == REVIEWER, len(tools)))
        return ["0"] * len(chats)

    config = ragen_jax.load_config("lockers", {"eval.groups": 2, "eval.method": "reflexion"})
    ragen_jax.evaluate(config, agent=agent)
    assert offered == {(False, 1), (True, 0)}


@pytest.mark.parametrize(("room", "shown"), [(3, [10, 5, 2]), (-1, [10, 5, 2, 1, 0])])
def test_a_record_that_has_no_room_loses_its_oldest_turns(room, shown):
    config, counts = ragen_jax.load_config("sokoban", SOKOBAN | {"eval.groups": 1}), []
    config.eval.method, config.eval.trials = "reflexion", 2

    def answer(prompts, envs):
        if prompts[0].max_tokens:
            counts.append(prompts[0].chat[1]["content"].count("You:\n"))
            return [Answer(NOTE) if counts[-1] <= room else Answer("", no_room=True)]
        return [Answer(needs_its_note(prompts[0].chat))]

    (result,) = play_agent(config, ChatAgent("", answer), "val")
    assert counts == shown
    assert result.metrics["success"] == 1 - result.metrics["no_room_to_reflect"] == (room > 0)


def test_in_a_chat_the_notes_follow_each_rows_own_system_prompt(tmp_path):
    rows = [
        {"prompt": [{"role": "system", "content": f"Be {n}."}, {"role": "user", "content": "Go."}]}
        for n in range(20)
    ]
    (file := tmp_path / "rows.json").write_text(json.dumps([x | {"answer": "yes"} for x in rows]))
    settings = {"envs.Mine.data": str(file), "envs.Mine.reward": "exact_match", "eval.groups": 2}

    def reply(chat):
        if chat[0]["content"] == REVIEWER:
            return re.search(r"Be \d+", chat[1]["content"])[0]
        wanted = rf"(Be \d+)\.\n{re.escape(REACT)}\n\n{NOTES}\nAfter attempt 1: \1"
        return "yes" if re.fullmatch(wanted, chat[0]["content"]) else "no"

    assert by_trial(evaluated(reply, "reflexion", "questions", settings)[0]) == [[0, 1, 1], [0] * 3]
    (tmp_path / "mine.py").write_text("def one(completions, **_): return [1.0] * len(completions)")
    with pytest.raises(InputError, match="Mine gives no verdict"):
        evaluated(
            str,
            "reflexion",
            "questions",
            settings | {"envs.Mine.reward": f"{tmp_path}/mine.py:one"},
        )


def test_through_an_api_every_trial_and_reflection_counts_in_the_tokens(tmp_path, capsys):
    flags = [f"--config.{name}={x}" for name, x in SOKOBAN.items()]
    flags += ["--method=reflexion", "--api_model=m", f"--config.output.dir={tmp_path}"]

    def answer(request, _):
        if request["messages"][-1]["content"].count("You:\n") > 5:
            return 400, {"error": "The prompt is too long."}
        return completion(needs_its_note(request["messages"]))

    with serving(answer) as server:
        assert main(["eval", "--config=sokoban", f"--api={server.url}", *flags]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"plain retries\n +1 +0.0% +0.0%\n +2 +100.0% +0.0%\n", printed)
    turns, tokens = (
        float(re.search(rf"Sokoban/{x}: (.*)", printed)[1]) for x in ("turns", "tokens")
    )
    assert tokens == pytest.approx(7 * (turns + 1), abs=0.01)
    assert len(server.requests) == round(6 * (turns + 2 + 2 * 10))
    assert f"prompt_tokens: {100 * (turns + 1):.1f}"[:-2] in printed and "failed." not in printed


@pytest.mark.parametrize(
    ("preset", "flags", "cause"),
    [
        ("sokoban", ["--agent=solver"], "solver writes no reflections"),
        ("sokoban", ["--collapse"], "plain or react for the collapse measures"),
        ("sokoban", ["--config.rollout.enable_think=false"], "ReAct reasons before each action"),
        ("strata_frozen_lake", [], "StraTA has prompts of its own"),
    ],
)
def test_what_cannot_reflect_is_refused(preset, flags, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", f"--config={preset}", "--method=reflexion", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh.data": 2},
        {
            "rollout.context_mode": "limited_multi_turn",
            "rollout.window": 2,
            "model.tuning": "accelerator",
        },
    ],
)
def test_a_local_model_answers_chats_as_it_plays_a_rollout(settings):
    settings = (
        LAKE
        | {
            "eval.temperature": 0,
            "eval.batch": 4,
            "rollout.max_reply": 16,
            "rollout.max_context": 1200,
        }
        | settings
    )
    experiment = build_experiment(ragen_jax.load_config("frozen_lake", settings))
    (own,), actor = experiment.evaluators, start.initial_actor(experiment)
    parts = own.rollout, own.tokenizer, own.codec, own.mesh, actor
    agent = ChatAgent("", LocalChats(*parts, seed=0, longest_note=8).answer)
    ours = evaluate_agent(own, agent, own.rollout.budget.context, 0, int).episodes
    theirs = own.result(actor, 0, int).episodes
    assert [x.history for x in ours] == [x.history for x in theirs]
    assert max(len(x.turns) for x in ours) > 2 and any(x.metrics["num_actions"] for x in ours)

    reflected = replace(own, reflexion=Reflexion(2, 8)).result(actor, 0, int)
    assert reflected.metrics["retries@1"] == own.result(actor, 0, int).metrics["success"]
    for episode, first in zip(reflected.episodes, theirs, strict=True):
        assert episode.metrics["trials"] == 2 - first.metrics["success"]
        further = episode.metrics["n_tokens"] - first.metrics["n_tokens"]
        assert (further > len(episode.turns)) != first.metrics["success"]
