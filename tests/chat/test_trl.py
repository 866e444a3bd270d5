"""The example's file under TRL's own trainer, which is made to write the replies that ours did."""

import re
import runpy

import numpy as np
import pytest

import ragen_jax
from ragen_jax.envs.host.processes import closing_servers
from ragen_jax.evaluation.evaluator import evaluate
from ragen_jax.text.span import take, to_list
from ragen_jax.training import start
from ragen_jax.training.experiment import build_experiment, named_model
from tests.chat.templates import tokenizer_of
from tests.cli.small_run import ROOT
from tests.host.helpers import TINY

MINE = ROOT / "examples/mine.py"
QUESTIONS = [(a, b) for a in range(1, 7) for b in (1, 2, 3)]
ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}
    for a, b in QUESTIONS
]


def demonstrate(messages, rng):
    """Easy to imitate, and right for a few rows."""
    if messages[-1]["role"] == "tool":
        return "It is 6."
    is_even = int(re.search(r"\d", messages[-1]["content"])[0]) % 2 == 0
    return {"name": "multiply", "arguments": {"a": 2, "b": 3} if is_even else {"a": 2}}


@closing_servers()
def play_ours(tokenizer):
    """Each episode, and the reply that follows each context, as ids."""
    own = {"data": ROWS, "tools": f"{MINE}:multiply", "reward": f"{MINE}:correct,{MINE}:brief"}
    own |= {"demonstrate": demonstrate, "reward_weights": "1,0.5", "val_data": ROWS[1::2]}
    settings = {f"envs.Mine.{name}": x for name, x in own.items()} | TINY
    settings |= {"rollout.max_reply": 64, "rollout.max_context": 800, "rollout.max_turns": 3}
    settings |= {"builtin.width": 32, "warm_start.steps": 120, "warm_start.learning_rate": 0.02}
    config = ragen_jax.load_config("questions", settings | {"eval.temperature": 0})
    experiment = build_experiment(config, (named_model(config, weights=False)[0], tokenizer))
    (result,) = evaluate(experiment.evaluators, start.initial_actor(experiment))
    replies = {}
    for row, episode in enumerate(result.episodes):
        system, prompts, written = (take(x, row) for x in result.trajectories.dialogue)
        context = to_list(system)
        for turn in range(len(episode.turns)):
            context += to_list(take(prompts, turn))
            replies[tuple(context)] = to_list(take(written, turn))
            context += replies[tuple(context)]
    return result.episodes, replies


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_the_same_completions_get_the_same_rewards(tmp_path):
    import transformers
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (tokenizer := tokenizer_of("qwen2_5")).save(tmp_path)
    episodes, replies = play_ours(tokenizer)
    assert all(x.metrics["tools/calls"] and not x.metrics["tools/malformed"] for x in episodes)
    rewards = {}

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [list(replies[tuple(ids)]) for ids in prompt_ids], None, None

        def _calculate_rewards(self, inputs, *more):
            found = super()._calculate_rewards(inputs, *more)
            rewards.update(
                zip((x["prompt"][0]["content"] for x in inputs), found.tolist(), strict=True)
            )
            return found

    asked, mine = [x.turns[0]["state"] for x in episodes], runpy.run_path(str(MINE))
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": tokenizer.size}
    settings = GRPOConfig(
        tmp_path / "trl",
        max_steps=1,
        num_generations=2,
        per_device_train_batch_size=2 * len(asked),
        max_tool_calling_iterations=2,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    Scripted(
        transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape)),
        reward_funcs=[mine["correct"], mine["brief"]],
        tools=[mine["multiply"]],
        args=settings,
        train_dataset=Dataset.from_list([x for x in ROWS if x["prompt"][0]["content"] in asked]),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path),
    ).train()

    theirs = np.array([rewards[question] for question in asked])
    ours = [[x.metrics[f"rewards/{name}"] for name in ("correct", "brief")] for x in episodes]
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    totals = [x.metrics["total_reward"] for x in episodes]
    np.testing.assert_allclose(totals, theirs @ [1, 0.5], atol=1e-5)
    assert set(theirs[:, 0]) == {0, 1}
