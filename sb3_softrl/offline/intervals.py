"""Intervals for a return, and for its gain over the logger's."""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Terms(NamedTuple):
    """An estimate as the mean of independent terms, each paired with the logger's return on the same episodes."""

    policy: np.ndarray
    logger: np.ndarray | float
    effective_size: float
    # Near the logger most terms of a gain are small, and the rare large ones may be missing. As for a rare event's
    # proportion, the interval allows for four more of them, of this size.
    surprise: float = 0.0

    @property
    def quantile(self) -> float:
        return float(stats.t.ppf(0.975, max(min(self.effective_size, len(self.policy)) - 1, 1)))

    def interval(self, of_gain: bool) -> tuple[float, float]:
        """Student's, at 95%."""
        terms = self.policy - self.logger if of_gain else self.policy
        margin = self.quantile * np.sqrt(len(terms) * terms.var(ddof=1) + of_gain * 4 * self.surprise**2) / len(terms)
        return float(terms.mean() - margin), float(terms.mean() + margin)


def spanning(estimates: list[Terms], slack: float, of_gain: bool) -> tuple[float, float]:
    """The interval that holds those of all the estimates, with ``slack`` more on each side."""
    ends = [end for terms in estimates for end in terms.interval(of_gain)]
    return min(ends) - slack, max(ends) + slack


def jackknife(mean: float, replicates: np.ndarray, returns: np.ndarray, folds: np.ndarray) -> Terms:
    """Tukey's pseudo-values, from an estimate without each fold. ``returns`` and ``folds`` are the episodes'."""
    logged = (returns.sum() - np.bincount(folds, returns)) / (len(folds) - np.bincount(folds))
    policy, logger = ((len(logged) - 1) * (values.mean() - values) for values in (replicates, logged))
    return Terms(mean + policy, returns.mean() + logger, len(logged))
