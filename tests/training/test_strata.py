"""StraTA's rollout and update, against whole sequences and plain NumPy."""

import json
import re
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ragen_jax.build import build_envs
from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.config.validation import validate
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import as_json_lines
from ragen_jax.evaluation.evaluator import evaluate
from ragen_jax.mesh import make_mesh
from ragen_jax.methods.strata import credit
from ragen_jax.methods.strata.demonstrations import play_planned
from ragen_jax.methods.strata.text import judgment_request, strategy_request, write_judgment
from ragen_jax.rollout.context import ChatWindow
from ragen_jax.rollout.policy import roll_out
from ragen_jax.rollout.scripted import read_texts
from ragen_jax.rollout.trajectories import Dialogue
from ragen_jax.sharding import weight_shardings
from ragen_jax.text.span import take, to_list
from ragen_jax.training.compiling import make_step
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import initial_actor
from tests.engine.networks import plain_logits
from tests.envs.helpers import strings
from tests.training.plain import PlainSequences, learning, whole_ids

TASKS, STRATEGIES, EACH = 2, 3, 4
SETTINGS = {
    "builtin.layers": 2,
    "builtin.width": 32,
    "builtin.mlp_width": 32,
    "builtin.vocab_size": 512,
    "warm_start.steps": 70,
    "warm_start.episodes": 4,
    "warm_start.learning_rate": 0.02,
    "rollout.max_turns": 3,
    "rollout.max_reply": 5,
    "rollout.max_context": 300,
    "strata.strategies": STRATEGIES,
    "strata.oversample": 2,
    "strata.max_strategy": 9,
    "train.groups": TASKS,
    "train.group_size": STRATEGIES * EACH,
    "train.minibatch": TASKS * STRATEGIES * EACH,
    "train.micro_batch": 4,
    "eval.groups": 4,
    "eval.group_size": 2,
    "eval.temperature": 1,
    "optimizer.max_grad_norm": 1e9,
    "diagnostics.collapse_every": 0,
    "mesh.data": 1,
}


def configured(changes=()):
    return apply(load_python_config("strata_frozen_lake")[0], SETTINGS | dict(changes))


# These replace the folder's fixtures.
@pytest.fixture(scope="module")
def experiment():
    return build_experiment(configured())


@pytest.fixture(scope="module")
def actor(experiment):
    return jax.device_get(initial_actor(experiment))


def play(experiment, actor, rollout, **changes):
    agent = with_strata(experiment.method, **changes).agent(rollout, actor, experiment.codec)
    return jax.device_get(jax.jit(roll_out)(agent, jax.random.key(0)))


def with_strata(method, **changes):
    return replace(method, config=replace(method.config, **changes))


def with_extras(played, **changes):
    return played._replace(extras=played.extras._replace(**changes))


@pytest.fixture(scope="module")
def played(experiment, actor):
    return play(experiment, actor, experiment.rollout)


def strategy_sequences(experiment, played):
    """As `PlainSequences` wants them: one turn after the plain opening."""
    own = jax.tree.map(lambda x: x[::EACH, None], played.extras.strategies)
    system_prefixes = take(experiment.codec.system_prefixes, np.zeros(TASKS * STRATEGIES, int))
    return played._replace(dialogue=Dialogue(system_prefixes, own.prompts, own.tokens))


def log_probs(experiment, params, played, episodes, windowed=False):
    plain = PlainSequences(played, episodes, windowed)
    return plain.chosen(plain.distributions(experiment.learner.scorer, params))


def test_episodes_are_conditioned_on_the_sampled_ids_of_their_strategy(experiment, actor, played):
    tokenizer, written = experiment.tokenizer, strategy_sequences(experiment, played)
    by_strategy = played.extras.strategies.tokens.data.reshape(TASKS * STRATEGIES, EACH, -1)
    assert (by_strategy == by_strategy[:, :1]).all() and len(
        np.unique(by_strategy[:, 0], axis=0)
    ) > 3
    for episode in range(0, len(played.success), EACH):
        ids = to_list(take(played.extras.strategies.tokens, episode))
        opening = to_list(take(played.dialogue.system_prefixes, episode))
        assert str(ids[:-1])[1:-1] in str(opening)
        assert tokenizer.decode(opening).endswith("</strategy>\n")
        asked = tokenizer.decode(to_list(take(played.extras.strategies.prompts, episode)))
        assert asked.startswith(
            strings(take(played.turns.messages, (episode, [0])))[0] + strategy_request(False)
        )

    sampled = played.turns.log_probs[played.dialogue.replies.mask]
    np.testing.assert_allclose(log_probs(experiment, actor, played, range(24)), sampled, atol=1e-4)
    sampled = played.extras.strategies.log_probs[::EACH][written.dialogue.replies.mask[:, 0]]
    np.testing.assert_allclose(log_probs(experiment, actor, written, range(6)), sampled, atol=1e-4)
    assert (
        played.extras.strategies.diversity_after > played.extras.strategies.diversity_before
    ).all()


def test_a_window_keeps_the_strategy_in_every_turn(experiment, actor):
    rollout = experiment.rollout
    budget = replace(rollout.budget, context=ChatWindow(2))
    played = play(experiment, actor, replace(rollout, budget=budget), max_judgment=0)
    assert played.extras.judgments is None and played.played[:, 2].any()
    sampled = played.turns.log_probs[played.dialogue.replies.mask]
    whole = log_probs(experiment, actor, played, range(24), windowed=True)
    np.testing.assert_allclose(whole, sampled, atol=1e-4)


def test_a_judgment_follows_the_whole_episode(experiment, actor):
    rollout, tokenizer = experiment.rollout, experiment.tokenizer
    played = play(
        experiment, actor, replace(rollout, sampling=replace(rollout.sampling, temperature=0))
    )
    for episode in range(0, 24, 5):
        request = strings(played.last_messages)[episode]
        ids = whole_ids(played, episode)[0]
        ids += tokenizer.encode(f"<|end|><|user|>{request}")
        ids += tokenizer.encode(f"{judgment_request(False)}<|end|><|assistant|><judgment>")
        judgment = to_list(take(played.extras.judgments.tokens, (episode, 0)))
        logits = plain_logits(rollout.engine.decoder, actor, np.array([ids + judgment]))
        greedy = logits[0, len(ids) - 1 : -1].argmax(-1)
        assert judgment and greedy.tolist() == judgment


def with_results(played):
    """Random outcomes, flags and faults."""
    random = np.random.default_rng(1)
    rewards = np.zeros_like(played.turns.rewards)
    rewards[:, 0] = random.random(24)
    turns = played.turns._replace(
        rewards=rewards, valid=played.played & (random.random((24, 3)) < 0.8)
    )
    flagged = played.played & (random.random((24, 3)) < 0.4)
    valid = np.array([1, 0, 1, 1, 1, 1], bool).repeat(EACH)
    return with_extras(
        played._replace(turns=turns),
        judgments=played.extras.judgments._replace(flagged=flagged),
        strategies=played.extras.strategies._replace(valid=valid),
    )


def plain_advantages(played, max_strategy=9):
    """Of each played turn and of each strategy, in order."""

    def total(reward, valid, length, cap):
        return np.clip(reward - (not valid) - max(0, (length - cap / 2) / (cap / 2)), -1, 1)

    def z_scores(rewards):
        return list((rewards - np.mean(rewards)) / (max(np.std(rewards, ddof=1), 0.25) + 1e-6))

    outcomes, of_turns, worths = played.turns.rewards.sum(-1), [], []
    for first in range(0, 24, EACH):
        own = range(first, first + EACH)
        rewards = [
            total(
                outcomes[e] - 0.1 * played.extras.judgments.flagged[e, t],
                played.turns.valid[e, t],
                played.dialogue.replies.length[e, t],
                5,
            )
            for e in own
            for t in range(played.played[e].sum())
        ]
        of_turns += z_scores(rewards)
        best, strategy = np.mean(sorted(outcomes[own])[-2:]), played.extras.strategies
        worths.append(
            total(best, strategy.valid[first], strategy.tokens.length[first], max_strategy)
        )
    return of_turns, z_scores(worths[:STRATEGIES]) + z_scores(worths[STRATEGIES:])


def updated(experiment, actor, played, mesh=(1, 1, 1)):
    learner = experiment.learner
    mesh, state = make_mesh(*mesh), learner.optimizer.initial_state(actor, None, 32)
    with jax.set_mesh(mesh):
        state = jax.device_put(jax.device_get(state), weight_shardings(mesh, state))
        return jax.device_get(learning(learner, state, {}, played, experiment.method))


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 1)])
def test_one_update_has_the_plain_gradients_of_turns_and_strategies(
    experiment, actor, played, mesh
):
    played = with_results(played)
    written, (of_turns, of_strategies) = (
        strategy_sequences(experiment, played),
        plain_advantages(played),
    )

    def loss(params, batch, advantages):
        lengths = batch.dialogue.replies.length
        weights = np.repeat(advantages, lengths[lengths > 0]) / lengths.sum(1).repeat(
            lengths.sum(1)
        )
        return -jnp.sum(weights * log_probs(experiment, params, batch, range(len(lengths)))) / 30

    parts = [jax.grad(loss)(actor, *x) for x in ((played, of_turns), (written, of_strategies))]
    assert min(map(optax.tree.norm, parts)) > 0.1 * max(map(optax.tree.norm, parts))
    state, metrics = updated(experiment, actor, played, mesh)
    assert metrics["updates"] == 1 and metrics["log_prob_gap"] < 1e-5
    gradients = optax.tree.scale(10, state.moments["actor"].mu)  # a tenth is Adam's first moment
    chex.assert_trees_all_close(gradients, optax.tree.add(*parts), rtol=1e-2, atol=2e-5)


def test_a_judgments_tokens_have_no_effect_but_its_flags_do(experiment, actor, played):
    played = with_results(played)
    first, tokens = updated(experiment, actor, played)[0], played.extras.judgments.tokens
    reworded = played.extras.judgments._replace(tokens=tokens._replace(data=tokens.data // 2))
    chex.assert_trees_all_equal(
        updated(experiment, actor, with_extras(played, judgments=reworded))[0], first
    )
    lenient = played.extras.judgments._replace(flagged=played.played & False)
    other = updated(experiment, actor, with_extras(played, judgments=lenient))[0]
    assert (other.trainable["actor"]["embedding"] != first.trainable["actor"]["embedding"]).any()


def test_a_dropped_task_takes_its_strategies_with_it(experiment, actor, played):
    learner = replace(experiment.learner, minibatch=STRATEGIES * EACH)
    learner = replace(learner, filter=replace(learner.filter, strategy="top_k", value=0.5))
    experiment = replace(experiment, learner=learner)
    played = with_results(played)
    played.turns.rewards[:12] *= 0.01
    played = played._replace(turns=played.turns._replace(penalties=0 * played.turns.penalties))
    first, metrics = updated(experiment, actor, played)
    faults = played.extras.strategies._replace(
        valid=played.extras.strategies.valid ^ (np.arange(24) < 12)
    )
    chex.assert_trees_all_equal(
        updated(experiment, actor, with_extras(played, strategies=faults))[0], first
    )
    assert metrics["kept_groups"] == 0.5 and metrics["updates"] == 1


def test_spreads_by_hand(experiment, played):
    rewards = np.zeros_like(played.turns.rewards)
    rewards[:, 0] = np.tile([0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1], TASKS)
    played, learner = (
        played._replace(turns=played.turns._replace(rewards=rewards)),
        experiment.learner,
    )
    method = experiment.method
    results = credit.scaled_returns(method.config, method.measured, learner, played)
    metrics = credit.describe(played, results)
    assert metrics["std_between"] == 0.5
    assert metrics["std_within"] == pytest.approx(3**-0.5 / 3)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(experiment, actor, platform):
    mesh, state = make_mesh(2, 2), experiment.learner.optimizer.initial_state(actor, None, 32)
    state = jax.device_put(jax.device_get(state), weight_shardings(mesh, state))
    step = make_step(experiment.step, mesh, state)
    exported = jax.export.export(step, platforms=[platform])(
        state, {}, experiment.codec, jax.random.key(0)
    )
    assert exported.platforms == (platform,) and "callback" not in exported.mlir_module()


def test_evaluation_samples_a_strategy_an_episode_and_can_swap_them(experiment, actor):
    def lines(evaluator):
        (result,) = evaluate([evaluator], actor)
        return json.loads(json.dumps(list(as_json_lines(result.episodes, range(8)))))

    (evaluator,) = experiment.evaluators
    own = lines(evaluator)
    strategies = [line["metadata"]["strategy"] for line in own]
    assert strategies[::2] != strategies[1::2]
    for line in own:
        facts = line["metadata"]
        assert f"<strategy>{facts['strategy']}</strategy>" in line["messages"][1]["content"]
        listed = (
            set(map(int, re.findall(r"\d+", facts["judgment"])))
            if facts["judgment_is_valid"]
            else ()
        )
        assert [turn["flagged"] for turn in facts["turns"]] == [
            n + 1 in listed for n in range(facts["num_turns"])
        ]
    assert any(turn["flagged"] for line in own for turn in line["metadata"]["turns"])

    swapped = lines(replace(evaluator, method=with_strata(evaluator.method, swapped=True)))
    assert [line["metadata"]["strategy"] for line in swapped] == strategies[-2:] + strategies[:-2]


def test_demonstrations_judge_the_turns_that_left_their_plan_in_vain():
    envs = build_envs(configured({"rollout.enable_think": True, "train.groups": 8}), "train")
    shown, followed, spared = play_planned(envs, jax.random.key(0), 0), [], 0
    written = strings(shown.extras.strategies), strings(write_judgment(shown.extras.strays))
    for strategy, judgment, replies in zip(*written, read_texts(shown.replies), strict=True):
        plan, flagged = set(re.findall("Up|Down|Left|Right", strategy)), []
        for number, reply in enumerate(replies, 1):
            way = {x.title() for x in re.findall(r"([a-z]+) \d", reply.split(";")[0])}
            strays = set(re.findall("Up|Down|Left|Right", reply)) - plan
            flagged += [number] * bool(strays - way)
            followed.append(not strays)
            spared += bool(strays and strays <= way)
        assert judgment == f"{flagged}</judgment>"
    assert 0.55 < np.mean(followed) < 0.85 and spared > 5  # chance alone would follow 20%


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.estimator": "gae"}, "choose grpo"),
        ({"strata.strategies": 5}, "train.group_size is 12.*multiple of the 5"),
        ({"train.minibatch": 6}, "train.minibatch is 6.*the 4 episodes of a strategy"),
        ({"strata.strategies": 12}, "twice or more"),
        ({"strata.top_fraction": 0}, "strata.top_fraction"),
    ],
)
def test_what_does_not_work_with_it_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        validate(configured(changes))
