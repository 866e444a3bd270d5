import chex
import numpy as np
import pytest

from ragen_jax.diagnostics.information import REGIMES, CrossScores, measure_information


def sampled_from(policy, count=512):
    """Cross-scores of a tabular policy, `[prompt, reasoning]`, with one-token reasonings."""
    rng, prompts = np.random.default_rng(0), np.arange(count) % len(policy)
    said = np.array([rng.choice(policy.shape[1], p=policy[prompt]) for prompt in prompts])
    return CrossScores(np.log(policy + 1e-30)[prompts][:, said].T, np.ones(count, int), prompts)


@pytest.mark.parametrize(
    ("policy", "information", "entropy", "accuracy", "regime"),
    [
        (np.full((8, 4), 1 / 4), 0, np.log(4), 1 / 8, "template collapse"),
        (np.ones((8, 1)), 0, 0, 1 / 8, "low-entropy collapse"),
        (np.eye(8), np.log(8), 0, 1, "compressed reasoning"),
        (np.eye(8).repeat(2, 1) / 2, np.log(8), np.log(2), 1, "diverse reasoning"),
        (np.eye(4).repeat(2, 0), np.log(4), 0, 1 / 2, "compressed reasoning"),
        (np.eye(2), np.log(2), 0, 1, "undetermined"),
    ],
)
def test_policies_with_known_information(policy, information, entropy, accuracy, regime):
    found = measure_information(sampled_from(policy))
    assert found["mi_seq_estimate"] == pytest.approx(information, abs=1e-5)
    assert found["conditional_entropy_seq_est"] == pytest.approx(entropy, abs=1e-5)
    assert found["reasoning_entropy_seq_est"] == pytest.approx(information + entropy, abs=1e-5)
    assert found["mi_upper_bound"] == pytest.approx(np.log(len(policy)))
    assert found["retrieval_accuracy"] == pytest.approx(accuracy)
    assert REGIMES[found["regime"]] == regime


def test_per_token_measures_by_hand():
    # Per token, the probabilities are (0.5, 0.1) and (0.4, 0.2); the last sample is unused.
    log_probs = np.log([[0.25, 0.01, 9], [0.4, 0.2, 9], [9, 9, 9]])
    found = measure_information(CrossScores(log_probs, np.array([2, 1, 0]), np.arange(3)))
    assert found["mi_estimate"] == pytest.approx(np.log([0.5 / 0.3, 0.2 / 0.3]).mean(), rel=1e-4)
    assert found["mi_zscore"] == pytest.approx(float(found["mi_estimate"]) / 1e-3, rel=1e-3)
    assert (found["retrieval_accuracy"], found["retrieval_accuracy@2"]) == (0.5, 1)
    assert (found["retrieval_chance_level"], found["retrieval_chance_level@4"]) == (0.5, 1)


def test_without_reasoning_everything_is_finite():
    found = measure_information(CrossScores(np.zeros((4, 4)), np.zeros(4, int), np.zeros(4, int)))
    chex.assert_tree_all_finite(found)
    assert REGIMES[found["regime"]] == "undetermined"
