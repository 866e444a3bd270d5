"""A function in the model's place gets the model's chats, and its results."""

import jax
import pytest

import ragen_jax
from ragen_jax.evaluation.episodes import as_json_lines, row_of
from ragen_jax.evaluation.evaluator import evaluate
from ragen_jax.text.span import to_list
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment
from tests.cli.small_run import SMALL

LAKE = SMALL | {"eval.tags": "CoordFrozenLake", "builtin.width": 32, "warm_start.steps": 120}


@pytest.mark.full
@pytest.mark.parametrize(
    ("mode", "window"), [("full", -1), ("limited_multi_turn", 2), ("single_turn", 2)]
)
def test_a_function_that_repeats_the_models_replies_reads_and_scores_as_it_did(mode, window):
    settings = {"rollout.context_mode": mode, "rollout.window": window}
    experiment = build_experiment(config := ragen_jax.load_config("frozen_lake", LAKE | settings))
    (result,) = evaluate(experiment.evaluators, start.initial_actor(experiment))
    lines, tokenizer = list(as_json_lines(result.episodes, range(8))), experiment.tokenizer
    system, prompts, replies = jax.device_get(result.trajectories.dialogue)
    turns = iter(range(99))

    def repeat(chats):
        turn = next(turns)
        rows = [at for at, x in enumerate(result.episodes) if len(x.turns) > turn]
        for row, chat in zip(rows, chats, strict=True):
            earlier = [(x, t) for t in range(turn * (mode == "full")) for x in (prompts, replies)]
            parts = [row_of(row_of(x, row), t) for x, t in [*earlier, (prompts, turn)]]
            read = "".join(tokenizer.decode(to_list(x)) for x in [row_of(system, row), *parts])
            assert tokenizer.render_chat(chat, True) + "<think>" == read
        return [result.episodes[row].turns[turn]["llm_raw_response"] for row in rows]

    again = ragen_jax.evaluate(config, agent=repeat)
    assert next(turns) > 3 and any(x["metadata"]["num_actions"] for x in lines)
    for ours, theirs in zip(again.episodes, lines, strict=True):
        assert ours["messages"] == theirs["messages"]
        same = theirs["metadata"].keys() - {"entropy", "n_tokens", "cut_replies"}
        assert all(ours["metadata"][name] == theirs["metadata"][name] for name in same)
    lacking = [x for x in result.metrics if f"CoordFrozenLake/{x}" not in again.metrics]
    assert lacking == ["tokens"]


def test_the_splits_share_no_level():
    config = ragen_jax.load_config("sokoban", {"eval.groups": 200})
    val, train = (
        {
            x["metadata"]["start"]
            for x in ragen_jax.evaluate(config, agent="random", split=x).episodes
        }
        for x in ("val", "train")
    )
    assert len(val) > 150 and len(train) > 150 and not val & train


def test_none_leaves_an_episode_out():
    def first_only(chats):
        return ["<think>a</think><answer>Phoenix</answer>", *[None] * (len(chats) - 1)]

    config = ragen_jax.load_config("bandit", {"eval.groups": 4, "eval.tags": "Bandit"})
    metrics, episodes = ragen_jax.evaluate(config, agent=first_only)
    assert metrics["Bandit/request_failed"] == 0.75
    assert metrics["Bandit/reward"] == episodes[0]["metadata"]["total_reward"]


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (lambda chats: "Up", "list of as many"),
        (lambda chats: [1] * len(chats), "must be text"),
        ("solvr", "Did you mean 'solver'"),
    ],
)
def test_a_bad_agent_is_refused(agent, words):
    with pytest.raises(ragen_jax.InputError, match=words):
        ragen_jax.evaluate(ragen_jax.load_config("bandit", {"eval.groups": 4}), agent=agent)
