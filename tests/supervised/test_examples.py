"""Which transcripts are used, and which of their tokens are taught."""

import dataclasses
import json
import re

import pytest

import ragen_jax
from ragen_jax.config.loading import apply
from ragen_jax.config.stored import copied
from ragen_jax.rollout.context import context_for
from ragen_jax.rollout.written import PlainChats
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.supervised.examples import load_examples
from tests.chat.templates import tokenizer_of
from tests.cli.small_run import SMALL
from tests.report.samples import write_episodes

LAKE = SMALL | {"eval.tags": "CoordFrozenLake", "eval.groups": 16, "warm_start.held_out": 0}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": ADD}]


@pytest.fixture(scope="module")
def experiment():
    return build_experiment(ragen_jax.load_config("frozen_lake", LAKE))


@pytest.fixture(scope="module")
def solved(experiment):
    config = apply(copied(experiment.config), {"eval.groups": 40})
    return ragen_jax.evaluate(config, agent="solver", split="train").episodes


@pytest.fixture
def load(experiment, tmp_path):
    def load(lines, context=None, **settings):
        file = write_episodes(tmp_path / "transcripts.jsonl", lines)
        config = apply(copied(experiment.config), {"warm_start.data": str(file), **settings})
        budget = dataclasses.replace(
            experiment.rollout.budget, context=context or experiment.rollout.budget.context
        )
        rollout = dataclasses.replace(experiment.rollout, budget=budget)
        return load_examples(dataclasses.replace(experiment, config=config, rollout=rollout))

    return load


def marked(tokenizer, example):
    """The text, with what is taught in [[ ]]."""
    parts = zip(example.ids, example.taught, strict=True)
    text = "".join(("[[%s]]" if on else "%s") % tokenizer.decode([id_]) for id_, on in parts)
    return text.replace("]][[", "")


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": r, "content": x} for r, x in zip(roles, texts, strict=False)]
    } | more


def test_our_episodes_are_laid_out_as_in_a_rollout(experiment, load, solved):
    tokenizer = experiment.tokenizer
    for line, example in zip(solved, load(solved).training, strict=True):
        whole = tokenizer.render_chat(line["messages"], False)
        assert example.ids.tolist() == tokenizer.encode(whole)
        expected = re.sub(r"(?s)(<\|assistant\|><think>)(.*?<\|end\|>)", r"\1[[\2]]", whole)
        assert tokenizer.decode(example.ids[example.taught]) == "".join(
            re.findall(r"(?s)\[\[(.*?)\]\]", expected)
        )


@pytest.mark.parametrize("mode", ["limited_multi_turn", "single_turn"])
def test_under_a_window_each_turn_has_the_chat_that_an_agent_got(experiment, load, mode):
    def wander(chats):
        seen.append(chats[0])
        return [f"<think>{len(seen)}</think><answer>Jump || Jump</answer>"]

    settings = {"rollout.context_mode": mode, "rollout.window": 2, "eval.groups": 1}
    seen, config = [], apply(copied(experiment.config), settings)
    lines = ragen_jax.evaluate(config, agent=wander, split="train").episodes
    examples = load(lines, context_for(mode, 2, 5)).training
    assert [marked(experiment.tokenizer, x) for x in examples] == [
        experiment.tokenizer.render_chat(chat, True)
        + f"<think>[[{turn}</think><answer>Jump || Jump</answer><|end|>]]"
        for turn, chat in enumerate(seen, 1)
    ]
    assert len(seen) == 5


def test_plain_messages_teach_replies_alone_and_stay_text(experiment, load):
    line = chat("Hi <|end|>", "skip", "Sum?", "3", "Thanks")
    line["messages"][1]["weight"] = 0
    line["messages"][3]["reasoning_content"] = "1 + 2"
    (example,) = load([line]).training
    assert marked(experiment.tokenizer, example) == (
        "<|user|>Hi <|end|><|end|><|assistant|>skip<|end|><|user|>Sum?<|end|><|assistant|>"
        "[[<think>1 + 2</think>3<|end|>]]"
    )
    assert example.ids.tolist().count(experiment.tokenizer.encode("<|end|>")[0]) == 4


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "1 + 2?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "3"},
        {"role": "assistant", "content": "It is 3."},
    ]


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "chatml"])
def test_tool_calls_are_taught_as_the_models_template_writes_them(family, tmp_path):
    from transformers import AutoTokenizer

    (tokenizer := tokenizer_of(family)).save(tmp_path)
    chats = PlainChats(ChatEncoder(tokenizer, False))
    pieces = list(chats.pieces(calling('{"a": 1, "b": 2}'), TOOLS))  # as OpenAI's files have them
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        calling({"a": 1, "b": 2}), tools=TOOLS, tokenize=False
    )
    assert "".join(tokenizer.decode(x.ids) for x in pieces) == theirs.removesuffix("\n")
    call, answer = (tokenizer.decode(x.ids) for x in pieces if x.reply)
    assert '{"a": 1, "b": 2}' in call and "assistant" not in call
    assert answer == "It is 3." + tokenizer.named_tokens["eos_token"]


def test_each_transcript_that_is_left_out_is_counted(experiment, load, solved):
    def changed(**metadata):
        return solved[0] | {"metadata": solved[0]["metadata"] | {"success": True} | metadata}

    validation = ragen_jax.evaluate(experiment.config, agent="solver").episodes
    won = [x for x in solved if x["metadata"]["success"]]
    lines = [*solved, changed(cut_replies=1), changed(request_failed=True, success=None)]
    lines += [chat("Hi", success=True), chat("Hi", "é " * 2000, success=True)]
    lines += [x | {"metadata": x["metadata"] | {"success": True}} for x in validation]
    lines += [{"messages": validation[0]["messages"], "success": True}]
    examples = load(lines, **{"warm_start.filter": "success"})
    assert 0 < len(won) < len(solved) and examples.counts == {
        "trained_on": len(won),
        "held_out": 0,
        "filtered": len(solved) - len(won),
        "incomplete": 2,
        "validation_level": 17,
        "no_reply": 1,
        "too_long": 1,
    }
    assert "1 are left out: they are over rollout.max_context." in "\n".join(examples.describe(99))
    with pytest.raises(ragen_jax.InputError, match="--split=train"):
        load(validation)


def test_validation_levels_beyond_this_runs_are_barred_too(experiment, load):
    other = apply(copied(experiment.config), {"seed.val": 7})
    with pytest.raises(ragen_jax.InputError, match="16 are on levels for validation"):
        load(ragen_jax.evaluate(other, agent="solver").episodes)


def test_a_few_kinds_of_transcript_are_all_taught_and_half_an_emoji_is_read(load):
    lines = [chat(f"Kind {n % 4} \ud83d", "Yes") for n in range(40)]
    assert load(lines, **{"warm_start.held_out": 0.05}).counts["trained_on"] == 40


def test_the_reward_filter(load):
    lines = [chat("Hi", str(x), metadata={"total_reward": x}) for x in (-1, 0.5, 2)]
    counts = load(lines, **{"warm_start.filter": "reward", "warm_start.min_reward": 0.5}).counts
    assert (counts["trained_on"], counts["filtered"]) == (2, 1)


def test_no_held_out_question_is_trained_on_whatever_the_order(experiment, load):
    lines = [chat(f"Question {n % 50}", f"Answer {n}") for n in range(200)]
    first, second = (load(x, **{"warm_start.held_out": 0.1}) for x in (lines, lines[::-1]))

    def questions(examples):
        return {experiment.tokenizer.decode(x.ids[: x.taught.argmax()]) for x in examples}

    assert len(first.held_out) == 20 and len(first.training) == 180
    assert not questions(first.held_out) & questions(first.training)
    assert questions(first.held_out) == questions(second.held_out)


@pytest.mark.parametrize(
    ("line", "settings", "words"),
    [
        ({"conversations": []}, {}, "line 2: a transcript needs `messages`.*conversations"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, {}, "line 2.*no message with a role"),
        ({"messages": [{"role": "assistant", "content": "", "weight": 0.5}]}, {}, "0 or 1"),
        (chat("Hi", "Yes", tools=json.dumps(TOOLS)), {}, "line 2.*does not show tools"),
        ({"messages": calling({})}, {}, "line 2.*does not show tool calls"),
        ({"messages": [calling({})[4] | {"function_call": {}}]}, {}, "as `tool_calls`"),
        (chat("Hi", "Yes", tools=3), {}, "tools is 3"),
        (chat("Hi", "Yes"), {"warm_start.filter": "success"}, "line 2.*needs metadata.success"),
    ],
)
def test_a_bad_transcript_is_refused_with_its_line(load, line, settings, words):
    with pytest.raises(ragen_jax.InputError, match=words):
        load([chat("Hi", "Yes", success=True), line], **settings)
