"""Summaries over seeds."""

import numpy as np
from scipy import stats


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest ⌊n/4⌋ values."""
    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: np.ndarray, resamples: int = 10_000) -> tuple[np.ndarray, np.ndarray] | None:
    """The 95% percentile interval of the interquartile mean over axis 0. One seed gives none."""
    if len(values) < 2:
        return None
    result = stats.bootstrap(
        (values,), interquartile_mean, n_resamples=resamples, batch=500, method="percentile", axis=0, rng=0
    )
    return result.confidence_interval.low, result.confidence_interval.high
