"""`eval --api`, through the official client and a server on the loopback address."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from tests.cli.small_run import ROOT, assert_refused
from tests.evaluation.server import completion, serving, solver

KEY = "sk-a-key-that-no-file-may-hold"
SMALL = ["--config.eval.groups=24", "--config.output.append_timestamp=false"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def command(server, *more, config="--config=sokoban"):
    return ["eval", config, f"--api={server.url}", "--api_model=mine", *SMALL, *more]


def saved():
    lines = Path("results/eval/val_rollouts.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def outcomes(lines):
    """A shortest solution has a fixed length, whichever one is found."""
    each = (line["metadata"] for line in lines)
    return [(x["start"], x["success"], x["success"] and x["num_actions"]) for x in each]


@pytest.fixture(scope="module")
def solvers():
    config = ragen_jax.load_config("sokoban", {"eval.groups": 24})
    found = outcomes(ragen_jax.evaluate(config, agent="solver").episodes)
    assert sum(success for _, success, _ in found) > 20 and len({x[2] for x in found}) > 3
    return found


def test_a_server_that_solves_scores_as_the_solver_does(solvers, capsys):
    def slowly(request, number):
        time.sleep(0.02)
        return solver(request, number)

    with serving(slowly) as server:
        more = "--config.api.concurrency=3", "--config.output.save_pkl_backup=true"
        assert main(command(server, *more)) == 0
    lines = saved()
    assert outcomes(lines) == solvers
    turns, out = [x["metadata"]["num_turns"] for x in lines], capsys.readouterr().out
    assert len(server.requests) == sum(turns) and server.most_open == 3
    assert [x["metadata"]["completion_tokens"] for x in lines] == [7 * n for n in turns]
    assert f"{100 * sum(turns):,} prompt tokens" in out and "95% interval" in out
    assert {(x["model"], x["key"]) for x in server.requests} == {("mine", f"Bearer {KEY}")}
    assert main(["report", "results/eval"]) == 0
    files = [x for x in Path().rglob("*") if x.is_file()]
    assert {x.suffix for x in files} == {".jsonl", ".pkl", ".html"}
    assert not any(KEY.encode() in x.read_bytes() for x in files) and KEY not in out


def test_it_still_does_when_one_request_in_five_fails(solvers):
    def flaky(request, number):
        return solver(request, number) if number % 5 else (500 if number % 10 else 429, {})

    with serving(flaky) as server:
        assert main(command(server)) == 0
    assert outcomes(saved()) == solvers
    assert len(server.requests) > 1.2 * sum(x["metadata"]["num_turns"] for x in saved())


def test_a_killed_evaluation_resumes_and_pays_for_no_reply_twice(solvers):
    stuck, released = threading.Semaphore(0), threading.Event()

    def hanging(request, number):
        if number > 30 and not released.is_set():
            stuck.release()
            released.wait(120)
        return solver(request, number)

    with serving(hanging) as server:
        arguments = command(server, "--config.api.concurrency=4")
        with subprocess.Popen([sys.executable, ROOT / "launch/eval.py", *arguments[1:]]) as first:
            waited = all(stuck.acquire(timeout=120) for _ in range(4))
            first.kill()
        released.set()
        assert waited and not any(KEY in x.read_text() for x in Path("results/eval").iterdir())
        assert main(command(server)) == 0
    assert outcomes(saved()) == solvers
    assert len(server.requests) == 4 + sum(x["metadata"]["num_turns"] for x in saved())
    assert [x.name for x in Path("results/eval").iterdir()] == ["val_rollouts.jsonl"]


def test_a_failed_request_is_no_loss_and_is_all_that_is_asked_again(solvers, capsys):
    def failing(request, number):
        return (400, {"error": f"no, {KEY}"}) if number in (2, 3) else solver(request, number)

    with serving(failing) as server:
        assert main(command(server)) == 0
        pairs, out = list(zip(outcomes(saved()), solvers, strict=True)), capsys.readouterr().out
        assert [ours[1] for ours, theirs in pairs if ours != theirs] == [None, None]
        rate = sum(theirs[1] for ours, theirs in pairs if ours == theirs) / 22
        assert f"CoordSokoban/success: {rate:.4f}" in out and "request_failed: 0.0833" in out
        assert "2 request(s) failed" in out and KEY not in out
        assert main(command(server)) == 0
    assert outcomes(saved()) == solvers
    assert len(server.requests) == 2 + sum(x["metadata"]["num_turns"] for x in saved())


def test_a_cut_reply_is_a_format_error_and_is_not_asked_for_again():
    with serving(lambda *_: completion("<think>a</think><answer>Up</answer>", "length")) as server:
        assert main(command(server)) == 0
    for metadata in (line["metadata"] for line in saved()):
        assert metadata["cut_replies"] == 5 and metadata["success"] is False
        assert {(x["valid"], x["penalty"] < 0) for x in metadata["turns"]} == {(False, True)}
    assert len(server.requests) == 24 * 5


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, {"error": f"bad key {KEY}"}, ["OPENAI_API_KEY is refused"]),
        (404, {"error": "no such model"}, ["no such model"]),
        (500, {}, ["500"]),
        (*completion("", "content_filter"), ["content_filter"]),
        (200, {"choices": []}, ["no chat completion"]),
    ],
)
def test_an_endpoint_that_never_answers_is_an_error(capsys, status, body, words):
    with serving(lambda *_: (status, body)) as server:
        assert_refused(main(command(server, "--config.api.retries=1")), capsys, *words)
    assert not list(Path().rglob("*.jsonl"))


def test_tools_are_offered_and_each_result_names_its_call():
    def calling(request, number):
        if (last := request["messages"][-1])["role"] == "tool":
            return completion(last["content"])
        *_, colour, _, _, owner = last["content"].removesuffix(".").split()
        (tool,) = (x["function"] for x in request["tools"])
        arguments = json.dumps({"owner": owner, "colour": colour, "detail": "code"})
        call = {"id": f"c{number}", "function": {"name": tool["name"], "arguments": arguments}}
        return completion({"role": "assistant", "content": None, "tool_calls": [call]})

    with serving(calling) as server:
        assert main(command(server, config="--config=lockers")) == 0
    assert all(x["metadata"]["success"] and x["metadata"]["tools/calls"] == 1 for x in saved())
    *_, call, result = server.requests[-1]["messages"]
    assert (
        result["tool_call_id"] == call["tool_calls"][0]["id"] and result["tool_call_id"][0] == "c"
    )


def test_upstreams_config_for_an_api(capsys):
    with serving(solver) as server:
        arguments = ["eval", "--config-name=evaluate_api_llm", f"--api={server.url}", *SMALL]
        assert main([*arguments, "model_config.model_name=deepseek-v3"]) == 0
    sent = {(x["model"], x["temperature"], x["max_tokens"]) for x in server.requests}
    assert sent == {("deepseek-chat", 0, 512)} and "success: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api=http://127.0.0.1:1/v1"], ["--api_model"]),
        ([f"--api=http://me:{KEY}@127.0.0.1:1/v1", "--api_model=x"], ["without a password"]),
        (["--agent=solver", "--collapse"], ["local model"]),
        ([f'--config.api.options={{"api_key": "{KEY}"}}'], ["api.options", "credential"]),
        (['--config.api.options={"stream": true}'], ["api.options"]),
    ],
)
def test_bad_flags_are_refused(capsys, flags, words):
    status = main(["eval", "--config=sokoban", *flags])
    error = capsys.readouterr().err
    assert status == 2 and all(word in error for word in words) and KEY not in error, error
