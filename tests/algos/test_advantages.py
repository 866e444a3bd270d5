import numpy as np
import pytest

from ragen_jax.algos import advantages


def ragged_mask(rng, episodes=6, turns=4, tokens=5):
    lengths = rng.integers(1, tokens + 1, (episodes, turns))
    lengths *= np.arange(turns) < rng.integers(1, turns + 1, (episodes, 1))
    return np.arange(tokens) < lengths[..., None]


def test_grpo_by_hand():
    # Mean 2 and sample std 2.
    np.testing.assert_allclose(advantages.grpo(np.array([[0.0, 2.0, 4.0]])), [[-1, 0, 1]], 1e-5)


def test_a_tied_group_scores_exactly_zero():
    returns = np.full((2, 16), 10.9, np.float32)
    returns[1, 0] = np.nextafter(returns[1, 0], 11)  # the same rewards, summed in another order
    assert not advantages.grpo(returns).any()
    assert not advantages.group_std(returns).any()


def test_group_std_is_the_sample_std():
    returns = np.random.default_rng(0).normal(size=(5, 7))
    np.testing.assert_allclose(advantages.group_std(returns), returns.std(-1, ddof=1), 1e-5)


def test_gae_steps_across_observations_by_hand():
    mask = np.array([[[1, 0], [1, 1], [0, 0]]], bool)
    values = np.array([[[0.5, 9], [0.25, 1], [9, 9]]])
    rewards = advantages.on_last_token(np.array([2.0]), mask)
    np.testing.assert_array_equal(rewards, [[[0, 0], [0, 2], [0, 0]]])
    # The errors are -0.375, 0.25 and 1, and each step back weighs a quarter.
    expected = [[[-0.25, 0], [0.5, 1], [0, 0]]]
    np.testing.assert_allclose(advantages.gae(rewards, values, mask, 0.5, 0.5), expected)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.9, 0.7), (0.95, 0.0)])
def test_gae_matches_its_definition_as_a_sum(gamma, lam):
    rng = np.random.default_rng(1)
    mask = ragged_mask(rng)
    rewards, values = rng.normal(size=(2, *mask.shape))
    expected = np.zeros(mask.shape)
    for episode, sampled in enumerate(mask):
        r, v = rewards[episode][sampled], values[episode][sampled]
        errors = r + gamma * np.append(v[1:], 0) - v
        expected[episode][sampled] = [
            sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:]))
            for t in range(len(r))
        ]
    np.testing.assert_allclose(advantages.gae(rewards, values, mask, gamma, lam), expected, 0, 1e-5)


def test_whitening_sees_only_masked_entries():
    rng = np.random.default_rng(2)
    mask = ragged_mask(rng)
    x = rng.normal(3, 2, mask.shape)
    white = np.asarray(advantages.whiten(x, mask))
    np.testing.assert_allclose(
        white[mask], (x[mask] - x[mask].mean()) / x[mask].std(ddof=1), 0, 1e-5
    )
    assert not white[~mask].any()
    assert not advantages.whiten(x, np.zeros_like(mask)).any()
