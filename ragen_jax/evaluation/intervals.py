"""The 95% interval of a difference between two agents that played the same levels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Interval(NamedTuple):
    """An estimate and its bounds."""

    estimate: float
    low: float
    high: float


def paired_interval(terms: Sequence[np.ndarray], floor: float = 0.0) -> Interval:
    """Of the sum of the terms' means. A term is `[seed, level]`, and NaN where a seed lacks one.

    Give the differences where the two agents' seeds match, and else one agent's outcomes and the
    other's negated. The variance between seeds holds all the luck that they do not share. The
    luck of the levels that they do share is added, and `floor`, a variance that no sample rules
    out.
    """
    means, errors = [np.nanmean(x, 1) for x in terms], []
    for x, mean in zip(terms, means, strict=True):
        counts = np.isfinite(x).sum(1, keepdims=True)
        unbiased = np.sqrt(counts * np.maximum(counts - 1, 1))
        errors.append(np.nan_to_num(x - mean[:, None]) / unbiased)
    estimate, levels = float(sum(mean.mean() for mean in means)), terms[0].shape[1]
    several = [(mean, error) for mean, error in zip(means, errors, strict=True) if len(mean) > 1]
    if levels < 2 and not several:
        return Interval(estimate, -np.inf, np.inf)
    of_levels = np.square(sum(error.mean(0) for error in errors)).sum()
    counted_twice = sum(error.var(0, ddof=1).sum() / len(error) for _, error in several)
    of_seeds = [(mean.var(ddof=1) / len(mean), len(mean) - 1) for mean, _ in several]
    rest = max(of_levels - counted_twice, 0) + floor, max(levels - 1, 1)
    # Apart, or the levels' many degrees of freedom would narrow what a few seeds leave open.
    half = math.hypot(_half_width(of_seeds), _half_width([rest]))
    return Interval(estimate, estimate - half, estimate + half)


def _half_width(parts: Sequence[tuple[float, int]]) -> float:
    """Welch's, from variances and their degrees of freedom."""
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / own for part, own in parts)
    return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
