"""The chat format through rollouts, training, evaluation and the report."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from transformers import AutoTokenizer

import ragen_jax
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.rollout.context import context_for
from ragen_jax.rollout.trajectories import Transcripts
from ragen_jax.text.codec import build_chat_codec
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.format import as_text
from ragen_jax.text.messages import Preamble, pack, parsed
from ragen_jax.text.span import take, to_list
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.warm_start import tokenize
from tests.chat.templates import tokenizer_of
from tests.host.helpers import TINY

SMALL = TINY | {"builtin.width": 32, "warm_start.steps": 80, "warm_start.learning_rate": 0.02}


@pytest.mark.parametrize(
    ("mode", "window", "last_prompt"),
    [
        ("full", -1, "{end}{tool}D{ask}"),
        ("limited_multi_turn", 2, "\nA{ask}b{end}{tool}C{ask}c{end}{tool}D{ask}"),
        ("single_turn", -1, "\nA{ask}c{end}{tool}D{ask}"),
    ],
)
def test_a_window_keeps_the_task_and_each_result_with_its_call(mode, window, last_prompt):
    tokenizer = tokenizer_of("chatml")
    codec = build_chat_codec(ChatEncoder(tokenizer, False), [Preamble()])
    said = [pack([{"role": "user", "content": "A"}], Preamble())]
    said += [pack([{"role": "tool", "content": x}]) for x in "BCD"]
    messages, written = (jax.tree.map(lambda x: x[None], as_text(x, 90)) for x in (said, "abcd"))
    context = context_for(mode, window, 4, is_chat=True)
    prompts = context.prompts(codec, messages, codec.encode_replies(written), written)
    parts = {"tool": "\n<|im_start|>tool\n", "ask": "<|im_end|>\n<|im_start|>assistant\n"}
    expected = last_prompt.format(end="<|im_end|>" * (mode != "full"), **parts)
    assert tokenizer.decode(to_list(take(take(prompts, 0), 3))) == expected


def test_a_game_in_jax_is_a_plain_chat():
    settings = {"rollout.format": "chat", "envs.CoordFrozenLake.custom_instruction": "Go."}
    experiment = build_experiment(ragen_jax.load_config("frozen_lake", TINY | settings))
    plan = start.warm_start_config(experiment)
    plan = replace(plan, budget=replace(plan.budget, reply=20))
    shown: Transcripts = plan.method.demonstrate(plan.envs, jax.random.key(0), 0)
    ((_, (system, prompts, replies)),) = tokenize(plan, experiment.codec, shown)
    first, reply, action = (take(take(x, 0), 0) for x in (prompts, replies, shown.actions))
    system, first, reply = (
        experiment.tokenizer.decode(to_list(x)) for x in (take(system, 0), first, reply)
    )
    assert system == "<|system|>Go.<|end|><|user|>" and first.endswith(")<|end|><|assistant|>")
    action = bytes(to_list(action)).decode()
    assert action in ("Up", "Down", "Left", "Right")
    assert reply.startswith("<think>goal ") and reply.endswith(f";</think>{action}<|end|>")


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"diagnostics.collapse_every": 1, "algorithm.estimator": "gigpo"},
        {"rollout.context_mode": "single_turn", "algorithm.estimator": "gae"},
    ],
    ids=["full", "window"],
)
def test_a_run_with_a_tool(tmp_path, settings):
    run = tmp_path / "run"
    *_, last = ragen_jax.train(ragen_jax.load_config("lockers", SMALL | settings), run)
    assert last["train/tools/calls"] > 0.5 and last["train/log_prob_gap"] < 1e-4
    assert last["train/rewards/right_locker"] == last["train/success"] == last["train/reward"]
    assert 0 < last["time/env_share"] < 1 and last["val/Lockers/tools/calls"] > 0.5
    assert ("collapse_first_turn_sample/mi_estimate" in last) == (
        "diagnostics.collapse_every" in settings
    )

    lines = map(json.loads, (run / "rollouts/latest.jsonl").read_text().splitlines())
    line = next(x for x in lines if "tool_calls" in parsed(x["messages"][1]["content"]))
    assert [x["role"] for x in line["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert "find_locker" in line["metadata"]["turns"][0]["actions"][0]
    assert "find_locker returned: " in (run / "report.html").read_text()

    policy, (asked, call, result, _) = ragen_jax.load_policy(run), line["messages"]
    ids = AutoTokenizer.from_pretrained(run / "tokenizer").apply_chat_template(
        [asked, call, result], tools=line["tools"], add_generation_prompt=True
    )["input_ids"]
    assert policy.encode([asked, call, result], tools=line["tools"]) == ids
    assert policy.act([asked], tools=line["tools"]).startswith("<tool_call>")


@pytest.mark.full
@closing_servers()
def test_only_sampled_tokens_are_trained_on_whatever_the_system_prompt():
    rows = [
        {"prompt": [{"role": "system", "content": f"Rule {n}."}][: n % 2], "answer": "1"}
        for n in range(40)
    ]
    for n, row in enumerate(rows):
        row["prompt"].append({"role": "user", "content": f"Add {n} and 1."})

    def add(a: int) -> int:
        """Adds 1.

        Args:
            a: A number.
        """
        return a + 1

    def call(messages, rng):
        return "1" if messages[-1]["role"] == "tool" else {"name": "add", "arguments": {"a": 7}}

    own = {"data": rows, "reward": "exact_match", "tools": add, "demonstrate": call}
    settings = {f"envs.Mine.{name}": x for name, x in own.items()} | {"rollout.max_context": 256}
    experiment = build_experiment(ragen_jax.load_config("questions", SMALL | settings))
    (evaluator,), tokenizer = experiment.evaluators, experiment.tokenizer
    played = evaluator.play(start.initial_actor(experiment))
    (preamble,), answered = evaluator.rollout.envs.preambles, np.flatnonzero(played.played[:, 1])
    assert preamble.system is None and len(answered) > 2
    for row in answered:
        system, prompts, replies = (take(x, row) for x in played.dialogue)
        first, result, written, answer = (
            tokenizer.decode(to_list(take(x, turn))) for x in (prompts, replies) for turn in (0, 1)
        )
        opening = tokenizer.decode(to_list(system)) + first
        prompt = next(x["prompt"] for x in rows if x["prompt"][-1]["content"] in opening)
        assert opening == tokenizer.render_chat(prompt, True, tools=list(preamble.tools))
        assert result.startswith("\n### tool\n") and result.endswith("<|end|>\n### assistant\n")
        assert "###" not in written + answer
