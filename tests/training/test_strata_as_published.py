"""StraTA with a sentence encoder, a window of turns, and reasoning before what it writes."""

import itertools
import json
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ragen_jax.methods.strata import agent
from ragen_jax.methods.strata.config import Judgments
from ragen_jax.methods.strata.prompts import judging_tokens
from ragen_jax.methods.strata.text import judgment_request
from ragen_jax.rollout.trajectories import Dialogue
from ragen_jax.text.span import Tokens, stack_rows, take, to_list
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import initial_actor
from tests.engine.networks import plain_logits
from tests.envs.helpers import strings
from tests.models.encoders import save_encoder
from tests.training import test_strata as plain
from tests.training.test_strata import EACH, STRATEGIES, TASKS, log_probs, play


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    changes = {
        "strata.encoder": save_encoder(tmp_path_factory.mktemp("encoder")),
        "strata.max_reasoning": 16,
        "strata.max_strategy": 24,
        "rollout.context_mode": "limited_multi_turn",
        "rollout.window": 2,
        "train.minibatch": 3 * TASKS * STRATEGIES * EACH,
        "algorithm.aggregation": "seq-mean-token-sum",
    }
    return build_experiment(plain.configured(changes))


@pytest.fixture(scope="module")
def actor(experiment):
    return jax.device_get(initial_actor(experiment))


@pytest.fixture(scope="module")
def played(experiment, actor):
    return play(experiment, actor, experiment.rollout)


def written(experiment, played):
    """Each reasoning and its strategy, as two turns after the plain opening."""
    strategies = jax.tree.map(lambda x: x[::EACH], played.extras.strategies)

    def both(name):
        parts = (getattr(x, name) for x in (strategies.reasoning, strategies))
        rows = [to_list(take(x, row)) for x in parts for row in range(TASKS * STRATEGIES)]
        return jax.tree.map(lambda x: np.stack(np.split(x, 2), 1), stack_rows(rows))

    opening = take(experiment.codec.system_prefixes, np.zeros(TASKS * STRATEGIES, int))
    return played._replace(dialogue=Dialogue(opening, both("prompts"), both("tokens")))


def test_a_strategy_follows_its_reasoning_and_episodes_see_only_the_strategy(
    experiment, actor, played
):
    own, decode = played.extras.strategies, experiment.tokenizer.decode
    sampled = [
        np.asarray(x.log_probs)[row, : x.tokens.length[row]]
        for row in range(0, 24, EACH)
        for x in (own.reasoning, own)
    ]
    whole = log_probs(experiment, actor, written(experiment, played), range(6))
    np.testing.assert_allclose(whole, np.concatenate(sampled), atol=1e-4)
    assert own.valid.mean() > 0.5, strings(experiment.codec.decode(own.tokens))
    for row in np.flatnonzero(own.valid):
        parts = own.reasoning.prompts, own.reasoning.tokens, own.prompts, own.tokens
        text = decode([id_ for x in parts for id_ in to_list(take(x, row))])
        reply = text.partition("<|assistant|>")[2]
        assert reply.startswith("<think>goal") and reply.count("</think><strategy>") == 1
        opening = decode(to_list(take(played.dialogue.system_prefixes, row)))
        assert opening.endswith(f"strategy.\n{reply.partition('</think>')[2]}\n")


def test_diversity_is_the_encoders(experiment, played):
    encoder, own = experiment.codec.extras.encoder, played.extras.strategies
    texts = strings(experiment.codec.decode(own.tokens))[: STRATEGIES * EACH : EACH]
    words = stack_rows([x.partition("</strategy>")[0].encode() for x in texts], np.uint8)
    vectors = jax.vmap(encoder.embed)(words)
    mean = (1 - vectors @ vectors.T).sum() / (STRATEGIES * (STRATEGIES - 1))
    assert mean > 1e-4 and own.diversity_after[0] == pytest.approx(float(mean), abs=1e-5)


def test_a_judgment_reads_the_turns_that_the_window_forgot(experiment, actor):
    rollout, tokenizer = experiment.rollout, experiment.tokenizer
    greedy = replace(rollout, sampling=replace(rollout.sampling, temperature=0))
    played = play(experiment, actor, greedy)
    judgments, longest = played.extras.judgments, np.flatnonzero(played.played[:, 2])
    assert len(longest)
    for episode in longest[::5]:
        ids = to_list(take(played.dialogue.system_prefixes, episode))
        for turn in range(3):
            (message,) = strings(take(played.turns.messages, (episode, [turn])))
            ids += tokenizer.encode(f"{message}<|end|><|assistant|><answer>")
            ids += to_list(take(played.dialogue.replies, (episode, turn)))
            ids += tokenizer.encode("<|end|><|user|>")
        ids += tokenizer.encode(strings(played.last_messages)[episode])
        ids += tokenizer.encode(f"{judgment_request(True)}<|end|><|assistant|><think>")
        for part, after in ((judgments.reasoning, "<judgment>"), (judgments.tokens, "")):
            tokens = to_list(take(part, (episode, 0)))
            logits = plain_logits(rollout.engine.decoder, actor, np.array([ids + tokens]))
            assert tokens and logits[0, len(ids) - 1 : -1].argmax(-1).tolist() == tokens
            ids += tokens + tokenizer.encode(after)
    assert judgments.readable.all()


def test_an_episode_that_outgrows_the_context_is_judged_in_parts(experiment, actor):
    rollout, tokenizer = experiment.rollout, experiment.tokenizer
    whole = play(experiment, actor, rollout)
    turns = whole.dialogue.prompts.length[:, 0] + whole.dialogue.replies.length[:, 0]
    length = judging_tokens(experiment.codec, experiment.method.config) + int(3.3 * turns.max())
    suffix = min(rollout.budget.suffix, length)
    budget = replace(rollout.budget, suffix=suffix, epilogue=length - suffix)
    sampling = replace(rollout.sampling, temperature=0)
    played = play(experiment, actor, replace(rollout, budget=budget, sampling=sampling))
    judgments, longest = played.extras.judgments, np.flatnonzero(played.played[:, 2])
    assert len(longest)
    for episode in longest[::5]:
        messages = strings(take(played.turns.messages, episode))
        messages.append(strings(played.last_messages)[episode])
        firsts, flagged = np.flatnonzero(judgments.tokens.length[episode]).tolist(), []
        assert firsts == [0, 2]
        for first, stop in itertools.pairwise([*firsts, 3]):
            ids = to_list(take(played.dialogue.system_prefixes, episode))
            for turn in range(first, stop):
                ids += tokenizer.encode(f"{messages[turn]}<|end|><|assistant|><answer>")
                ids += to_list(take(played.dialogue.replies, (episode, turn)))
                ids += tokenizer.encode("<|end|><|user|>")
            request = judgment_request(True, is_over=stop == 3)
            ids += tokenizer.encode(messages[stop])
            ids += tokenizer.encode(f"{request}<|end|><|assistant|><think>")
            thought = to_list(take(judgments.reasoning, (episode, first)))
            ids += thought + tokenizer.encode("</think>" * ("</" not in tokenizer.decode(thought)))
            ids += tokenizer.encode("<judgment>")
            tokens = to_list(take(judgments.tokens, (episode, first)))
            logits = plain_logits(rollout.engine.decoder, actor, np.array([ids + tokens]))
            assert logits[0, len(ids) - 1 : -1].argmax(-1).tolist() == tokens
            listed = json.loads(tokenizer.decode(tokens).removesuffix("</judgment>"))
            flagged += [number + 1 in listed for number in range(stop - first)]
        assert judgments.flagged[episode].tolist() == flagged


def test_a_parts_numbers_count_from_its_first_turn():
    texts, none = Tokens(np.zeros((2, 4, 1), int), np.zeros((2, 4), int)), np.zeros((2, 4), bool)
    so_far = Judgments(None, texts, np.array([True, True]), none | np.eye(2, 4, dtype=bool))
    second = np.array([[False, True, False, False], none[0]])
    part = Judgments(None, stack_rows([[7], []]), np.array([True, False]), second)
    joined = agent._with_part(so_far, part, np.array([2, 4]), np.array([4, 4]))
    assert np.argwhere(joined.flagged).tolist() == [[0, 0], [0, 3], [1, 1]]
    assert joined.readable.all() and np.argwhere(joined.tokens.length).tolist() == [[0, 2]]


def test_each_turn_is_a_sample_and_a_strategy_with_its_reasoning_is_one(experiment, actor, played):
    played = plain.with_results(played)
    (of_turns, of_strategies), texts = (
        plain.plain_advantages(played, 24),
        written(experiment, played),
    )
    turns, strategies = played.dialogue.replies.length, texts.dialogue.replies.length

    def loss(params):
        acting = log_probs(experiment, params, played, range(24), windowed=True)
        writing = log_probs(experiment, params, texts, range(6))
        total = jnp.sum(np.repeat(of_turns, turns[turns > 0]) * acting)
        total += jnp.sum(np.repeat(of_strategies, strategies.sum(1)) * writing)
        return -total / (len(of_turns) + len(of_strategies))

    state, metrics = plain.updated(experiment, actor, played)
    assert metrics["updates"] == 1 and metrics["log_prob_gap"] < 1e-5
    gradients = optax.tree.scale(10, state.moments["actor"].mu)
    chex.assert_trees_all_close(gradients, jax.grad(loss)(actor), rtol=1e-2, atol=1e-4)
