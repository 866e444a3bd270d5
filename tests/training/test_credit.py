"""Every pair of options, from rewards to advantages, against a plain loop on ragged batches."""

import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

from ragen_jax import InputError, names
from ragen_jax.algos import filter_scores, filters
from ragen_jax.algos.filters import Selection, filter_groups
from ragen_jax.config.combinations import CONFLICTS, check_combinations
from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import apply, flatten
from ragen_jax.learner.batches import score, targets_of
from ragen_jax.training.experiment import build_learner
from tests.training.plain import with_algorithm

OPTIONS = {
    "algorithm.estimator": ["gae", "bi_level_gae", "grpo", "dr_grpo", "rloo", "gigpo"],
    "algorithm.critic": ["head", "separate"],
    "algorithm.turn_scores": [False, True],
    "algorithm.normalize": list(names.NORMALIZATIONS),
    "algorithm.normalize_over": ["group", "tag", "batch"],
    "algorithm.grounding_coef": [0.0, 0.5],
    "algorithm.kl_coef": [0.0, 0.1],
    "algorithm.kl_estimator": list(names.KL_ESTIMATORS),
    "algorithm.kl_in": ["loss", "reward"],
    "filter.strategy": [*names.FILTER_STRATEGIES, "soft"],
    "filter.score": filter_scores.choices,
    "filter.type": list(names.FILTER_TYPES),
    "filter.include_zero": [False, True],
    "filter.top_p_mode": list(names.TOP_P_MODES),
    "filter.loss_scaling": list(names.LOSS_SCALINGS),
    "algorithm.gigpo_mode": ["mean_norm", "mean_std_norm"],
}
FIXED = {"train.group_size": 4, "train.minibatch": 8, "algorithm.gamma": 0.9, "algorithm.lam": 0.8}
DEFAULTS = flatten(default_config()) | FIXED


def conflicts(choice):
    settings = DEFAULTS | choice
    return any(all(settings[k] in values for k, values in when.items()) for when, _ in CONFLICTS)


def pairs_in(choice):
    return set(itertools.combinations(choice.items(), 2))


PAIRS = [
    ((a, x), (b, y))
    for a, b in itertools.combinations(OPTIONS, 2)
    for x, y in itertools.product(OPTIONS[a], OPTIONS[b])
]


def covering_choices():
    """A few full sets of options that hold every pair outside the table of conflicts."""
    rng, choices = random.Random(0), []
    left = dict.fromkeys(pair for pair in PAIRS if not conflicts(dict(pair)))
    while left:
        choice = dict(next(iter(left)))
        for name in (
            name for name in rng.sample(list(OPTIONS), len(OPTIONS)) if name not in choice
        ):
            found = {
                value: rng.random()
                + sum(
                    ((name, value), x) in left or (x, (name, value)) in left for x in choice.items()
                )
                for value in OPTIONS[name]
                if not conflicts(choice | {name: value})
            }
            choice[name] = max(found, key=found.get)
        choices.append({name: choice[name] for name in OPTIONS})
        left = {pair: None for pair in left if pair not in pairs_in(choices[-1])}
    return choices


def test_the_other_pairs_are_refused_with_a_reason():
    refused = [dict(pair) for pair in PAIRS if conflicts(dict(pair))]
    assert len(refused) == 17
    for choice in refused:
        with pytest.raises(InputError, match=r"do not combine: \w") as error:
            check_combinations(apply(default_config(), choice))
        assert all(f"{name}={value}" in str(error.value) for name, value in choice.items())


@pytest.fixture(scope="module")
def batch(played):
    rng, turns = np.random.default_rng(0), played.turns
    return played._replace(
        turns=turns._replace(
            rewards=np.float32(rng.normal(size=turns.rewards.shape) * played.played),
            state_hashes=rng.integers(3, size=turns.rewards.shape, dtype=np.uint32),
        )
    )


def plain_gae(rewards, values, gamma, lam):
    found, later, later_value = [], 0.0, 0.0
    for reward, value in zip(rewards[::-1], values[::-1], strict=True):
        later = reward + gamma * later_value - value + gamma * lam * later
        later_value = value
        found.insert(0, later)
    return np.array(found)


def plain_turn_rewards(goal, batch):
    found = []
    for episode, count in enumerate(batch.played.sum(1).tolist()):
        turns = jax.tree.map(
            lambda x, episode=episode, count=count: x[episode, :count], batch.turns
        )
        true, false, possible = turns.grounding
        bonus = goal.grounding_coef * (true - false) / np.maximum(possible, 1) / count
        found.append(turns.rewards + turns.penalties + bonus)
    return found


def plain_scores(settings, batch, turn_rewards, counted=((True,) * 4,) * 4):
    mask = np.asarray(batch.dialogue.replies.mask)
    measure, _, statistic = settings.score.name.partition("_")
    by_episode = {
        "reward": [x.sum() for x in turn_rewards],
        "entropy": [
            x[sampled].mean() for x, sampled in zip(batch.turns.entropies, mask, strict=True)
        ],
        "length": mask.sum((1, 2)),
    }
    groups = np.reshape(by_episode[measure], (4, 4))
    found = [
        {"": x.mean(), "sum": 4 * x.mean(), "std": x.std(ddof=1), "variance": x.var(ddof=1)}
        for x in (group[list(own)] for group, own in zip(groups, counted, strict=False))
    ]
    return np.array([x[statistic] for x in found])


def plain_relative(goal, value, peers):
    by_std = goal.gigpo_mode == "mean_std_norm" and len(peers) > 1
    return (value - np.mean(peers)) / (np.std(peers, ddof=1) + 1e-6 if by_std else 1)


def plain_advantages(goal, batch, turn_rewards, critic, reference):
    """One array of sampled tokens for each turn of each episode, all joined."""
    lengths = [row[row > 0] for row in batch.dialogue.replies.length]
    mask = np.asarray(batch.dialogue.replies.mask)
    if not goal.turn_scores and goal.estimator.name not in ("bi_level_gae", "gigpo"):
        size = {"group": 4, "tag": 8, "batch": 16}[goal.normalize_over]
        x = np.reshape([x.sum() for x in turn_rewards], (-1, size))
        z = (x - x.mean(1)[:, None]) / x.std(1, ddof=1)[:, None]
        totals = {
            "identity": x,
            "mean": x - x.mean(1)[:, None],
            "mean_std": z,
            "asym_clip": z.clip(-1, 3),
        }
        totals = totals[goal.normalize].ravel()
        turn_rewards = [
            [0] * (len(n) - 1) + [total] for n, total in zip(lengths, totals, strict=True)
        ]

    by_token = []
    for episode, counts in enumerate(lengths):
        tokens = np.zeros(counts.sum())
        tokens[counts.cumsum() - 1] = turn_rewards[episode]
        if goal.kl_coef and goal.kl_in == "reward":
            gap = (batch.turns.log_probs - reference)[episode][mask[episode]]
            kl = {"k1": gap, "k2": gap**2 / 2, "k3": np.exp(-gap) - 1 + gap}[goal.kl_estimator]
            tokens -= goal.kl_coef * (np.minimum(kl, 10) if goal.kl_estimator == "k3" else kl)
        by_token.append(np.split(tokens, counts.cumsum()[:-1]))

    found, totals = [], np.array([sum(map(sum, turns)) for turns in by_token])
    for episode, turns in enumerate(by_token):
        members = range(episode // 4 * 4, episode // 4 * 4 + 4)
        above = totals[episode] - totals[members].mean()
        if goal.critic:
            values = critic[episode][mask[episode]]
        if goal.estimator.name == "gae":
            found += [plain_gae(np.concatenate(turns), values, goal.gamma, goal.lam)]
        elif goal.estimator.name == "bi_level_gae":
            values = np.split(values, lengths[episode].cumsum()[:-1])
            at_ends = [[turn[-1] for turn in part] for part in (turns, values)]
            returns = plain_gae(*at_ends, goal.turn_gamma, goal.lam) + at_ends[1]
            for turn, value, end in zip(turns, values, returns, strict=True):
                found += [plain_gae([*turn[:-1], end], value, goal.gamma, goal.lam)]
        elif goal.estimator.name == "gigpo":
            returns = {
                (other, t): sum(
                    goal.turn_gamma**k * x.sum() for k, x in enumerate(by_token[other][t:])
                )
                for other in members
                for t in range(len(by_token[other]))
            }
            states = batch.turns.state_hashes
            for t, turn in enumerate(turns):
                alike = [x for place, x in returns.items() if states[place] == states[episode, t]]
                terms = (
                    (totals[episode], [totals[x] for x, _ in returns]),
                    (returns[episode, t], alike),
                )
                found += [[sum(plain_relative(goal, *term) for term in terms)] * len(turn)]
        else:
            others = np.mean([totals[other] for other in members if other != episode])
            advantage = {
                "grpo": above / totals[members].std(ddof=1),
                "dr_grpo": above,
                "rloo": totals[episode] - others,
            }
            found += [[advantage[goal.estimator.name]] * lengths[episode].sum()]
    found = np.concatenate(found)
    return (found - found.mean()) / found.std(ddof=1) if goal.critic else found


@pytest.mark.parametrize("choice", covering_choices())
def test_options_combine(experiment, batch, choice):
    value = 2.0 if choice["filter.strategy"] == "top_k_abs" else 0.6
    config = apply(default_config(), FIXED | choice | {"filter.value": value})
    check_combinations(config)
    learner = build_learner(config, experiment.rollout, experiment.codec, experiment.mesh)
    goal, settings, mask = learner.algorithm, learner.filter, batch.dialogue.replies.mask
    values, noise = np.random.default_rng(1).normal(size=(2, *mask.shape)).astype(np.float32)
    reference = batch.turns.log_probs + noise if goal.kl_coef else None
    values = values if goal.critic else None

    @jax.jit
    def estimate(batch, *outputs):
        scored, every = score(learner, batch, {}), Selection(np.ones(4, bool), np.ones(4))
        outputs = jax.tree.map(lambda x: x.reshape(scored.mask.shape), outputs)
        return filter_groups(settings, scored, jax.random.key(0), {}), targets_of(
            scored, every, *outputs, {}
        ).advantages

    chosen, found = jax.device_get(estimate(batch, values, reference))
    turn_rewards = plain_turn_rewards(goal, batch)
    scores = plain_scores(settings, batch, turn_rewards)
    if settings.strategy == "soft":
        np.testing.assert_allclose(chosen.scales, scores / scores.max(), 1e-4)
    else:
        kept = filters.select_groups(
            scores,
            strategy=settings.strategy,
            value=value,
            filter_type=settings.type,
            include_zero=settings.include_zero,
            top_p_prob_mode=settings.top_p_mode,
        )
        np.testing.assert_array_equal(chosen.kept, kept)
        scale = {"none": 1, "linear": kept.mean(), "sqrt": kept.mean() ** 0.5}
        np.testing.assert_allclose(chosen.scales, scale[settings.loss_scaling], 1e-6)

    expected = plain_advantages(goal, batch, turn_rewards, values, reference)
    np.testing.assert_allclose(found[mask], expected, atol=1e-4)
    assert not found[~mask].any()


def test_an_episode_that_is_left_out_is_all_padding(experiment, batch):
    turns = jax.tree.map(np.ones_like, batch.turns)
    failed = np.arange(len(batch.success)) == 1
    scored = score(experiment.learner, batch._replace(turns=turns, failed=failed), {})
    for name in ("mask", "token_rewards", "log_probs", "entropies", "states", "valid"):
        assert getattr(scored, name)[0, 0].any() and not getattr(scored, name)[0, 1].any()


def test_the_kl_alone_gives_a_tied_group_no_advantage_under_grpo(experiment, batch):
    learner = with_algorithm(experiment.learner, "grpo", kl_coef=0.001, kl_in="reward")
    rewards = np.zeros_like(batch.turns.rewards)
    rewards[0, 0] = 1
    turns = batch.turns._replace(rewards=rewards, penalties=0 * rewards)
    scored = score(learner, batch._replace(turns=turns), {})
    reference = scored.log_probs + np.random.default_rng(0).normal(size=scored.mask.shape)
    every = Selection(np.ones(4, bool), np.ones(4))
    found = targets_of(scored, every, None, reference, {}).advantages
    assert found[0, 0, 0] > 1 and not found[4:].any()


@pytest.mark.parametrize("name", filter_scores.choices)
def test_a_filter_scores_only_the_episodes_that_count(experiment, batch, name):
    learner, failed = experiment.learner, np.isin(np.arange(16), [1, 6, 12, 13, 14, 15])
    settings = dataclasses.replace(learner.filter, score=filter_scores.get(name), strategy="soft")
    turns = batch.turns._replace(rewards=np.abs(batch.turns.rewards) + batch.played)
    batch = batch._replace(turns=turns, failed=failed)
    chosen = filter_groups(settings, score(learner, batch, {}), jax.random.key(0), {})
    counted = ~failed.reshape(4, 4)[:3]
    scores = plain_scores(settings, batch, plain_turn_rewards(learner.algorithm, batch), counted)
    np.testing.assert_allclose(chosen.scales[:3], scores / scores.max(), 1e-4)
    assert chosen.kept.tolist() == [True, True, True, False]


def test_the_random_control_keeps_as_many_groups_and_each_as_often(experiment, batch):
    learner, scored = experiment.learner, score(experiment.learner, batch, {})
    settings = dataclasses.replace(learner.filter, strategy="top_k", value=0.5, at_random=True)
    keys = jax.random.split(jax.random.key(0), 400)
    kept = jax.vmap(lambda key: filter_groups(settings, scored, key, {}).kept)(keys)
    assert (kept.sum(1) == 2).all()
    np.testing.assert_allclose(kept.mean(0), 0.5, atol=0.08)
