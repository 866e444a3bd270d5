"""The type `questions`, played with written replies. All rewards are worked by hand."""

import dataclasses
import functools
import json
import subprocess
from pathlib import Path

import jax
import pytest

import ragen_jax
from ragen_jax import user_code
from ragen_jax.build import build_envs, with_groups
from ragen_jax.config.loading import flatten
from ragen_jax.config.stored import from_stored, make_playable
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.envs.host.questions.builtin import REWARDS
from ragen_jax.envs.levels import Drawing
from ragen_jax.evaluation.episodes import Episode
from ragen_jax.evaluation.metrics import summarize
from ragen_jax.evaluation.replay import replay
from ragen_jax.text.messages import unpack, write_call
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.sources import find_digests
from tests.chat import mine

MINE = Path(__file__).with_name("mine.py")
ROWS = [
    {"id": n, "prompt": [{"role": "user", "content": f"{n} + 1?"}], "answer": n + 1}
    for n in range(12)
]


@pytest.fixture(autouse=True)
def _closing():
    with closing_servers():
        yield


def configured(rows=ROWS, more=(), **settings):
    own = {f"envs.Mine.{name}": x for name, x in ({"data": rows} | settings).items()}
    return ragen_jax.load_config("questions", own | dict(more))


def play(config, *episodes, by_id=True):
    """Episode n has the row with the id n. It also gives each turn's messages."""
    envs, seen = build_envs(config, "eval"), []

    def answer(turn, messages):
        seen.append(messages)
        return [next(iter(replies[turn:]), None) for replies in episodes]

    levels = [Drawing("", 0, [str(n)]) if by_id else None for n in range(len(episodes))]
    return replay(envs, envs.specs[0], range(len(episodes)), levels, answer), seen


def total(episode):
    return sum(turn["reward"] + turn["penalty"] for turn in episode.turns)


def test_what_goes_wrong_in_a_call_is_its_result():
    tools = f"{MINE}:add,{MINE}:nap,{MINE}:meet,{MINE}:retry,{MINE}:block"
    config = configured(reward=f"{MINE}:said_answer", tools=tools, tool_seconds=0.5)
    calls = [
        write_call("add", {"a": 0, "b": 1}) + write_call("add", {"a": 1, "b": 1}),
        "<tool_call>add(1, 1)</tool_call>",
        write_call("subtract", {}),
        write_call("add", {"a": "3", "b": 1}),
        write_call("nap", {"seconds": 600}),
        write_call("meet", {"count": 2}) * 2,
        write_call("meet", {"count": 2}),
        write_call("retry", {"times": 3}),
        write_call("block", {}),
        write_call("nap", {"seconds": 0}).replace("arguments", "parameters"),
    ]
    played, (_, results) = play(config, *([x, str(n + 1)] for n, x in enumerate(calls)))
    assert results[0] == "add returned: 1\nadd returned: 2" and results[5].count("met") == 2
    causes = {1: "one JSON object", 2: "only add, nap", 3: "concatenate", 4: "0.5 s", 6: "0.5 s"}
    assert all("'error'" in results[row] and cause in results[row] for row, cause in causes.items())
    counted = [{k[6:]: x for k, x in one.ending.items() if "tools/" in k and x} for one in played]
    kinds = [
        None,
        "malformed",
        "unknown",
        "errors",
        "timeouts",
        None,
        *["timeouts"] * 3,
        "malformed",
    ]
    assert counted == [{"calls": 1, kind: 1} if kind else {"calls": 2} for kind in kinds]
    assert list(map(total, played)) == [1] * 10
    assert [x.turns[0]["valid"] for x in played] == [kind != "malformed" for kind in kinds]


def test_a_result_that_no_reply_follows_is_not_the_answer():
    config = configured(reward=mine.said_answer, tools=mine.add, more={"rollout.max_turns": 2})
    calls = [write_call("add", {"a": n, "b": 1}) for n in range(2)]
    played, _ = play(config, [calls[0]] * 3, [calls[1]])
    assert [(total(x), x.ending["tools/calls"]) for x in played] == [(0, 1), (0, 1)]


def test_several_rewards_see_the_whole_batch():
    rows = [row | ({"bonus": 4} if row["id"] == 1 else {}) for row in ROWS]
    rewards = ["exact_match", mine.place_in_batch, mine.only_with_bonus]
    config = configured(rows, reward=rewards, reward_weights=[2, 0.5, -1])
    played, _ = play(config, ["1"], ["<think>1</think> 2."], ["2"])
    assert list(map(total, played)) == [2, 2 + 0.5 - 4, 1]
    assert [x.ending["success"] for x in played] == [True, True, False]
    assert [x.ending.get("rewards/only_with_bonus") for x in played] == [None, 4, None]
    assert (played[2].ending["info/size"], played[2].ending["extra/asked"]) == (3, "2 + 1?")


def test_a_text_prompt_has_a_text_completion():
    rows = [{"id": n, "question": f"Say {n}."} for n in range(9)]

    def reward(prompts, completions, question):
        assert prompts == question
        return [len(x) + len(y) / 100 for x, y in zip(prompts, completions, strict=True)]

    config = configured(rows, reward=reward, prompt_column="question", tools=mine.add)
    (episode,), _ = play(config, ["<think>a</think> b "])
    assert total(episode) == 6.19 and episode.ending["success"] is None


def starts(config, section, groups=8):
    """The first messages of each group's two episodes."""
    envs = with_groups(dataclasses.replace(build_envs(config, section), group_size=2), groups)
    with envs.reset(jax.random.key(0))[0] as batch:
        assert not any(x.failure for x in batch.episodes)
        return {json.dumps(unpack(x)[0]) for x in batch.messages}


def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


@pytest.mark.parametrize("has_val_data", [False, True])
def test_a_task_may_be_in_the_system_prompt(has_val_data):
    rows = [{"id": 1, "prompt": chat(f"Passage {n}", "Sum it up."), "answer": n} for n in range(30)]
    config = configured(rows, reward="exact_match", val_data=rows[:5] if has_val_data else "")
    trained, validated = starts(config, "train", 30), starts(config, "eval", 30)
    assert len(trained | validated) == 30 and not trained & validated and len(validated) < 15


@pytest.mark.parametrize("more", [{}, {"environment_factory": f"{MINE}:Counter"}])
def test_a_question_is_on_one_side_whatever_its_id_or_system_prompt(more):
    rows = [
        {"id": n, "prompt": chat("Be brief." * (n % 3), f"Why {n % 10}?"), "answer": 1, "target": 1}
        for n in range(30)
    ]
    config = configured(rows, reward="exact_match", **more)
    trained, validated = (
        {json.loads(x)[-1]["content"] for x in starts(config, side, 30)}
        for side in ("train", "eval")
    )
    assert len(trained | validated) == 10 and not trained & validated


def test_an_environment_with_its_own_generators_and_placeholder_rows():
    config = configured([{"prompt": "Play. "}] * 3, environment_factory=f"{MINE}:Dice")
    with pytest.warns(UserWarning, match="repeat another"):
        assert not build_envs(config, "eval").specs[0].count
    shown = [json.loads(x)[0]["content"].split() for x in starts(config, "eval")]
    assert [len(set(column)) for column in zip(*shown, strict=True)] == [1, 8, 8]


def test_success_is_of_the_rows_that_its_function_applies_to():
    rows = [row | ({"answer": None, "bonus": 1} if row["id"] == 1 else {}) for row in ROWS]
    config = configured(rows, reward=["exact_match", mine.only_with_bonus])
    played, _ = play(config, ["1"], ["2"], ["2"])
    assert [x.ending["success"] for x in played] == [True, None, False]
    common = dict.fromkeys(("num_actions", "cut_replies", "truncated", "split_fallback"), 0)
    episodes = [
        Episode([{}], x.ending | common | {"start": at, "total_reward": total(x)}, at)
        for at, x in enumerate(played)
    ]
    found = summarize(episodes)
    assert (found["success"], found["pass@1"], found["reward"]) == (0.5, 0.5, 2 / 3)


def test_an_environment_factory():
    rows = [row | {"target": 5 + row["id"]} for row in ROWS]
    own = {"environment_factory": f"{MINE}:Counter", "success": "Counter"}
    config = configured(rows, reward=f"{MINE}:count_reached", **own)
    up = [write_call("increase", {"by": by}) for by in (2, 3)]
    played, seen = play(config, [*up, "Done."], [*up, "Done."])
    assert seen[0] == ["0 + 1? Count to 5.", "1 + 1? Count to 6."] and seen[2][1].endswith(": 5")
    assert [(total(x), x.ending["success"]) for x in played] == [(1.05, True), (0.05, False)]
    (preamble,) = build_envs(config, "eval").preambles
    assert [tool["function"]["name"] for tool in preamble.tools] == ["increase"]

    _, seen = play(configured("", **own), ["No."], ["No."], by_id=False)
    assert seen[0][0].startswith(" Count to ") and seen[0][0] != seen[0][1]


@pytest.mark.full
def test_python_runs_in_the_sandbox(tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    programs = ["print(6 * 7)", f"print(open({str(secret)!r}).read())", "while True: pass"]
    config = configured(reward="exact_match", tools="python", tool_seconds=3)
    _, (_, results) = play(config, *([write_call("python", {"code": x}), ""] for x in programs))
    assert results[0] == "python returned: 42" and "FileNotFoundError" in results[1]
    assert "'error'" in results[2]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward": mine.too_few}, r"too_few returned 15 reward\(s\) for 16"),
        ({"reward": mine.one_number}, "one_number returned 1.0, and not a list"),
        ({"reward": mine.words}, "words gave '1'"),
        ({"reward": mine.needs_solution}, "`solution`, and no row has that column.*answer, id"),
        ({"tools": mine.without_hints}, "without_hints needs a type hint"),
        ({"tools": [mine.add, f"{MINE}:add"]}, "two tools are named add"),
        ({"reward": "exact"}, "reward is 'exact', but must be FILE.py:FUNCTION"),
        ({"reward_weights": "1,2"}, "a number for each of the 1 rewards"),
        ({"success": "other"}, "Unknown reward function in the setting success"),
        ({"data": [{"question": "Why?"}]}, "line 1: the field prompt is missing.*has question"),
        ({"data": [{"prompt": [{"role": "assistant", "content": "Hi"}]}]}, "has the roles assis"),
        ({"data": [{"prompt": "Hi", "tags": {1}}]}, "Row 0 of the data cannot be used"),
        ({"data": {"prompt": ["Hi"]}}, "is a dict, but must be a list with a dict a row"),
        ({"data": [x | {"answer": None} for x in ROWS]}, "No reward function applies to any"),
        ({"data": [x | {"answer": {"text": "a"}} for x in ROWS]}, "answer must be text or a list"),
        ({"more": {"model.chat_template": str(MINE)}}, "mine.py, which cannot be used"),
        ({"more": {"rollout.format": "ragen"}}, "must be auto or chat"),
    ],
)
def test_bad_input_is_named_at_start_up(settings, cause):
    with pytest.raises(ragen_jax.InputError, match=cause):
        ragen_jax.config.validation.validate(config := configured(**{"reward": "maths"} | settings))
        build_experiment(config)


@pytest.mark.parametrize(
    ("name", "label", "right", "wrong"),
    [
        ("exact_match", "New York", [" new  york.", "So <answer>New York</answer>"], ["York", ""]),
        ("exact_match", ["US", "USA"], ["usa"], ["<answer>UK</answer><answer>US</answer>"]),
        ("exact_match", "Cafe\u0301", ["Caf\xe9"], ["Cafe"]),
        ("multiple_choice", "B", ["B) Vitamin C", "B. The U.S."], ["B) x C) y", "B) or C", "C. B"]),
        ("maths", "Half. #### 0.5", ["\\boxed{1/2}", "<think>3</think>0.5"], ["0.5 or 2"]),
        ("multiple_choice", "B", ["b", "(B) Rome", "A is wrong. Answer: B"], ["A or B", "Be"]),
        ("multiple_choice", 0, ["A", "I think A.", "\\boxed{A}"], ["A dog: C", "<think>A"]),
    ],
)
def test_built_in_rewards(name, label, right, wrong):
    replies = [*right, *wrong, write_call("say", {"it": label})]
    expected = [1] * len(right) + [0] * (len(wrong) + 1)
    assert REWARDS[name](replies, [label] * len(replies)) == expected
    assert REWARDS[name](right[:1], [None]) == [None]


def test_a_function_that_no_file_holds_is_never_taken_for_another(monkeypatch):
    stored = flatten(configured(reward=functools.partial(mine.only_with_bonus, bonus=[1])))
    monkeypatch.setattr(user_code, "GIVEN", {})  # as in another process
    with pytest.raises(ragen_jax.InputError, match="only_with_bonus was passed by a program"):
        build_envs(from_stored(stored), "eval")


def test_an_episode_that_no_reward_applies_to_is_left_out():
    rows = [row | {"bonus": row["id"] or None} for row in ROWS]
    played, _ = play(configured(rows, reward=mine.only_with_bonus), ["1"], ["2"])
    assert [x.ending.get("error") for x in played] == ["no reward function applies", None]


def test_a_stored_run_knows_its_code(tmp_path):
    def digests(code, name):
        (file := tmp_path / name).write_text(code)
        return find_digests(flatten(configured(reward=f"{file}:said_answer")))["envs.Mine.reward"]

    code = MINE.read_text()
    assert digests(code, "a.py") == digests(f"# Moved.\n{code}", "b.py")
    assert digests(code, "a.py") != digests(code.replace("== str(y)", "!= str(y)"), "c.py")
    settings = json.loads(json.dumps(flatten(configured(reward=f"maths,{tmp_path}/a.py:words"))))
    make_playable(from_stored(settings), tmp_path / "elsewhere", ())
    with pytest.raises(ragen_jax.InputError, match="came with the run"):
        make_playable(from_stored(settings), tmp_path, ())


@pytest.mark.parametrize(
    "reference",
    [
        "subprocess:getoutput",
        f"{subprocess.__file__}:run",
        "posix:system",
        "numpy:load",
        "ragen_jax.user_code:load",
    ],
)
def test_a_stored_run_cannot_choose_a_librarys_function(reference, tmp_path):
    config = from_stored(flatten(configured(reward=reference)))
    make_playable(config, tmp_path, ["envs.Mine.reward"])
    with pytest.raises(ragen_jax.InputError, match="If you trust the run"):
        make_playable(config, tmp_path, ())
    make_playable(from_stored(flatten(ragen_jax.load_config("lockers"))), tmp_path, ())
