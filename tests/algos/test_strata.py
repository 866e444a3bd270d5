"""StraTA's maths against plain NumPy, and cases worked by hand."""

import numpy as np
import pytest

from ragen_jax.algos.losses import token_weights
from ragen_jax.methods.strata.credit import among_turns
from ragen_jax.methods.strata.maths import diversity, penalized, spread_out, top_fraction
from tests.algos.batches import batch_of


def plain_selection(embeddings, count):
    centred = embeddings - embeddings.mean(0)
    lengths = np.linalg.norm(centred, axis=1)
    similarity = (centred / lengths[:, None]) @ (centred / lengths[:, None]).T
    chosen = [int(lengths.argmin())]
    while len(chosen) < count:
        rest = [index for index in range(len(embeddings)) if index not in chosen]
        chosen.append(min(rest, key=lambda index: similarity[index, chosen].max()))
    return chosen, 1 - similarity


@pytest.mark.parametrize("seed", range(5))
def test_selection_is_the_plain_loops(seed):
    embeddings = np.random.default_rng(seed).normal(3, 1, (32, 6)).astype(np.float32)
    chosen, distances = spread_out(embeddings, 4)
    expected, plain = plain_selection(embeddings, 4)
    assert chosen.tolist() == expected
    assert diversity(distances) == pytest.approx(plain[~np.eye(32, dtype=bool)].mean(), 1e-4)


def test_a_sentence_encoders_embeddings_are_compared_as_they_are():
    angles = np.radians([0, 30, 50, 110])  # the centroid lies at 46 degrees
    chosen, distances = spread_out(np.float32([np.cos(angles), np.sin(angles)]).T, 3, centred=False)
    assert chosen.tolist() == [2, 3, 0]
    np.testing.assert_allclose(distances, 1 - np.cos(angles - angles[:, None]), atol=1e-6)


def test_selection_by_hand():
    # The centroid is (10, 10). East and near it, then west, then north before the equal south.
    offsets = np.array([[4, 0], [1, 0], [0, 2], [-5, 0], [0, -2]], np.float32)
    assert spread_out(10 + offsets, 5)[0].tolist() == [1, 3, 2, 4, 0]


def test_identical_candidates_are_each_taken_once():
    rounding = np.random.default_rng(0).normal(0, 1e-6, (8, 5))
    chosen, distances = spread_out(np.float32(10.9 + rounding), 4)
    assert chosen.tolist() == [0, 1, 2, 3] and diversity(distances) == 0
    two_kinds = np.float32([[1, 0]] * 3 + [[0, 1]] * 2)
    assert spread_out(two_kinds, 3)[0].tolist() == [0, 3, 1]


@pytest.mark.parametrize(("delta", "mean"), [(1, 0.4), (0.5, 0.75), (0.7, 2 / 3), (0.1, 1.0)])
def test_a_strategys_reward_is_the_mean_of_its_best(delta, mean):
    assert top_fraction(np.float32([0, 0.5, 1, 0, 0.5]), delta) == pytest.approx(mean)


def test_penalties_by_hand():
    reward, length = np.float32([1, 1, 1, 0.5, 0.2]), np.array([10, 15, 20, 3, 18])
    valid = np.array([True, True, True, False, False])
    assert penalized(reward, valid, length, 20).tolist() == [1, 0.5, 0, -0.5, -1]


def test_turns_are_compared_within_their_strategy():
    random = np.random.default_rng(0)
    rewards = random.normal(size=(3, 4, 5)).astype(np.float32)
    played = np.arange(5) < random.integers(1, 6, (3, 4, 1))
    rewards[2][played[2]] = 0.9  # tied, whatever the turns that were not played hold
    found = np.asarray(among_turns(batch_of(rewards, played), 0))
    for own, mask, scores in zip(rewards[:2], played, found, strict=False):
        expected = (own[mask] - own[mask].mean()) / (own[mask].std(ddof=1) + 1e-6)
        np.testing.assert_allclose(scores[mask], expected, atol=1e-5)
    assert not found[2].any() and not found[~played].any()


def test_a_flag_stays_small_where_outcomes_tie():
    rewards = np.float32([[[0, -0.1], [0, 0]], [[1, 1], [0, 0]]])
    batch = batch_of(rewards, np.ones(rewards.shape, bool))
    tied, split = np.asarray(among_turns(batch, 0.25)).reshape(2, -1)
    np.testing.assert_allclose(tied, [0.1, -0.3, 0.1, 0.1], 1e-4)  # (r + 0.025) / 0.25
    np.testing.assert_allclose(split, np.array([1, 1, -1, -1]) * 3**0.5 / 2, 1e-4)


def test_two_sub_batches_share_one_denominator():
    turns, strategy = np.ones((2, 3, 1), bool), np.ones((1, 1, 4), bool)
    assert token_weights(strategy, "token-mean", [turns, strategy])[0, 0, 0] == pytest.approx(0.1)
    by_sequence = token_weights(strategy, "seq-mean-token-mean", [turns, strategy])
    assert by_sequence.sum() == pytest.approx(1 / 3)
