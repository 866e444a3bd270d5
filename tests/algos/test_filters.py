import json

import jax
import numpy as np
import pytest

from ragen_jax import InputError
from ragen_jax.algos import select_groups

compiled = jax.jit(select_groups, static_argnames=("strategy", "filter_type", "top_p_prob_mode"))


def test_upstreams_cases(reference):
    cases = [json.loads(line) for line in (reference / "filter_cases.jsonl").open()]
    assert len(cases) == 200
    for case in cases:
        scores, kept = np.array(case.pop("scores")), case.pop("kept")
        assert np.flatnonzero(compiled(scores, **case)).tolist() == kept, (scores, case)


@pytest.mark.parametrize(
    ("scores", "strategy", "value", "others", "kept"),
    [
        ([1, 4, 2, 3], "top_k", 0.5, {}, [1, 3]),
        ([1, 4, 2, 3], "top_k", 0.1, {}, [1]),
        ([2] * 10, "top_k", 0.7, {}, list(range(7))),
        ([0, 0, 1, 0], "top_k", 0.5, {}, [0, 2]),
        ([0, 0, 1, 0], "top_k", 0.5, {"include_zero": False}, [2]),
        ([0, 0, 0, 0], "top_k", 1.0, {"include_zero": False}, []),
        ([1, np.nan, 2, 3], "top_k", 1.0, {}, [0, 2, 3]),
        ([1, 4, 2, 3], "top_k_abs", 3, {"filter_type": "smallest"}, [0, 2, 3]),
        ([1, 4, 2, 3], "top_p", 0.7, {}, [1, 3]),  # 4 + 3 reaches 7 - 0.01
        ([1, 4, 2, 3], "top_p", 0.71, {}, [1, 2, 3]),
        ([0, 4, 2, 3], "top_p", 0.5, {"filter_type": "smallest"}, []),  # stopped by the 0
        ([0, 0, 0, 0], "top_p", 0.9, {}, []),
        ([0, 0, 0, 0], "top_p", 1.0, {}, [0, 1, 2, 3]),
        (np.log([1, 6, 3]), "top_p", 0.8, {"top_p_prob_mode": "softmax"}, [1, 2]),
        ([1, 4, 2, 3], "min_p", 0.5, {}, [1, 2, 3]),
        ([1, 4, 2, 3], "min_p", 0.5, {"filter_type": "smallest"}, [0, 2]),
    ],
)
def test_by_hand(scores, strategy, value, others, kept):
    mask = compiled(np.array(scores, float), strategy=strategy, value=value, **others)
    assert mask.dtype == bool and np.flatnonzero(mask).tolist() == kept


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="Did you mean 'top_p'"):
        select_groups([1.0], strategy="top-p")
    with pytest.raises(InputError, match=r"shape is \(1, 2\)"):
        select_groups([[1.0, 2.0]])
