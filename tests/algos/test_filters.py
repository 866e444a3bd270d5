import numpy as np
import pytest

from ragen_jax.algos.filters import top_k


@pytest.mark.parametrize(
    ("scores", "share", "include_zero", "kept"),
    [
        ([1, 4, 2, 3], 0.5, True, [1, 3]),
        ([1, 4, 2, 3], 0.1, True, [1]),
        ([2, 2, 2, 2], 0.5, True, [0, 1]),
        ([0, 0, 1, 0], 0.5, True, [0, 2]),
        ([0, 0, 1, 0], 0.5, False, [2]),
        ([0, 0, 0, 0], 1.0, False, []),
    ],
)
def test_top_k_by_hand(scores, share, include_zero, kept):
    assert np.flatnonzero(top_k(np.array(scores, float), share, include_zero)).tolist() == kept
