"""StraTA in the chat format, against the template's own layout of the same messages."""

import json

import jax
import numpy as np
import pytest

import ragen_jax
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.methods.strata.text import judgment_request, strategy_request
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import pack, unpack
from ragen_jax.text.span import take, to_list
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.warm_start import tokenize
from tests.chat.templates import tokenizer_of
from tests.engine.networks import plain_logits
from tests.host.helpers import TINY

STRATA = TINY | {
    "strata.enabled": True,
    "strata.strategies": 2,
    "strata.oversample": 2,
    "strata.max_strategy": 40,
    "strata.max_judgment": 8,
    "builtin.width": 32,
    "warm_start.steps": 100,
    "warm_start.learning_rate": 0.02,
    "rollout.max_turns": 3,
    "rollout.max_context": 500,
    "filter.skip_tied_batch": False,
    "train.groups": 2,
    "train.group_size": 4,
    "eval.groups": 4,
    "eval.temperature": 0,
}
WINDOW = {"rollout.context_mode": "single_turn"}
USER = "<|im_start|>user\n"


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([{"role": "user", "content": "A"}], f"\n{USER}A"),
        ([{"role": "tool", "content": "B"}], f"\n<|im_start|>tool\nB<|im_end|>\n{USER}"),
        ([], f"\n{USER}"),
    ],
)
def test_an_open_ended_turn_stops_inside_a_users_message(messages, text):
    encoder = ChatEncoder(tokenizer := tokenizer_of("chatml"), False, open_ended=True)
    assert tokenizer.decode(encoder.turn(pack(messages), 99)) == text


@pytest.fixture(scope="module", params=[{}, WINDOW], ids=["full", "window"])
def experiment(request):
    with closing_servers():
        yield build_experiment(ragen_jax.load_config("lockers", STRATA | request.param))


def rendered(experiment, messages, added):
    """By the template, with text added to the last message or in a new one."""
    last = messages.pop()["content"] if messages[-1]["role"] == "user" else ""
    chat = [*messages, {"role": "user", "content": last + added}]
    tools = list(experiment.rollout.envs.preambles[0].tools)
    return experiment.tokenizer.render_chat(chat, add_generation_prompt=True, tools=tools)


@pytest.mark.full
def test_the_model_reads_what_the_template_would_write(experiment):
    (evaluator,), actor = experiment.evaluators, start.initial_actor(experiment)
    result, tokenizer = evaluator.result(actor, 0, int), experiment.tokenizer
    played = result.trajectories
    (system, prompts, replies), (strategies, judgments) = played.dialogue, played.extras

    def text(*parts):
        return "".join(tokenizer.decode(to_list(x)) for x in parts)

    assert played.played[:, 1].any()
    for row, episode in enumerate(result.episodes):
        said = [unpack(x)[0] for x in as_strings(take(played.turns.messages, row))]
        asked = rendered(experiment, [*said[0]], strategy_request(False, True)) + "<strategy>"
        assert text(take(system, row), take(strategies.prompts, row)) == asked
        plan = f"\nFollow your strategy.\n<strategy>{episode.metrics['strategy']}</strategy>\n"
        first = text(take(system, row), take(prompts, (row, 0)))
        assert first == rendered(experiment, [*said[0]], plan)
        assert episode.history[0]["messages"][-1]["content"].endswith(plan)

        encoder, ids = ChatEncoder(tokenizer, False), to_list(take(system, row))
        ids += to_list(take(prompts, (row, 0)))
        said = [*said[1 : len(episode.turns)], episode.history[-1]["messages"]]
        said[-1] = [*said[-1], {"role": "user", "content": judgment_request(False, True)}]
        for turn, messages in enumerate(said):
            reply = to_list(take(replies, (row, turn)))
            ids += reply + [encoder.end] * (reply[-1] != encoder.end) + encoder.later(messages)
        ids += tokenizer.encode("<judgment>")
        tokens = to_list(take(judgments.tokens, (row, 0)))
        logits = plain_logits(experiment.rollout.engine.decoder, actor, np.array([ids + tokens]))
        assert tokens and logits[0, len(ids) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.full
def test_the_warm_start_teaches_the_same_layout(experiment):
    plan = start.warm_start_config(experiment)
    shown = plan.method.demonstrate(plan.envs, jax.random.key(0), 0)
    lessons = [x for _, x in jax.device_get(tokenize(plan, experiment.codec, shown))]

    def text(dialogue, row=0):
        system, *turns = (take(x, row) for x in dialogue)
        parts = [system, *(take(x, at) for at in range(len(turns[0].length)) for x in turns)]
        return "".join(experiment.tokenizer.decode(to_list(x)) for x in parts)

    said, strategy = unpack(as_strings(take(shown.messages, 0))[0])[0], shown.extras.strategies
    plan = f"\nFollow your strategy.\n<strategy>{as_strings(strategy)[0]}\n"
    opening, windowed = rendered(experiment, [*said], plan), len(lessons) == 3
    assert text(lessons[0], int(windowed)).startswith(opening)
    judged = text(lessons[-1 if windowed else 0])
    assert judged.startswith(opening) and "<|end|><|end|>" not in judged
    chat = [said[-1], {"role": "assistant", "content": "Done"}]
    asked = rendered(experiment, chat, judgment_request(False, True)).partition("Done")[2]
    assert f"{asked}<judgment>[" in judged


@pytest.mark.full
def test_it_trains_on_rows_whose_rewards_have_any_range(tmp_path, monkeypatch):
    rows = [
        {
            "prompt": [
                {"role": "system", "content": f"Be {n}."},
                {"role": "user", "content": f"Say {n}."},
            ]
        }
        for n in range(30)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text(
        "def tens(completions, **_):\n    return ([10, 20, 30, 40] * 9)[: len(completions)]"
    )
    own = {
        "envs.Mine.data": f"{tmp_path}/rows.jsonl",
        "envs.Mine.reward": f"{tmp_path}/mine.py:tens",
    }
    own |= {"warm_start.steps": 20, "train.steps": 1, "strata.max_reasoning": 4}
    _, step = ragen_jax.train(ragen_jax.load_config("questions", STRATA | own), tmp_path / "run")
    assert step["train/updates"] == 1 and step["train/grad_norm"] > 0
    assert step["train/log_prob_gap"] < 1e-4
    # A task's returns of 10, 20, 30 and 40 become quarters, which clipping would have tied.
    assert step["strata/std_within"] == pytest.approx(np.std([0.25, 0.5], ddof=1), abs=1e-5)
    assert step["strata/std_between"] == pytest.approx(np.std([0.375, 0.875], ddof=1), abs=1e-5)
