"""Importance sampling over episodes (Precup et al. 2000; Jiang and Li 2016; Thomas and Brunskill 2016).

Arrays of n steps hold one episode after another. Each estimator returns one term per episode: the estimate is their
mean, and its standard error is that of a mean. ``log_weights`` is ``log Wₜ = Σₖ₌₀ᵗ log(π/logger)``, (n,).
"""

from functools import cached_property

import numpy as np
import scipy


class Episodes:
    """Where the steps of episodes with these lengths are, and each step's discount ``γᵗ``."""

    def __init__(self, lengths: np.ndarray, gamma: float) -> None:
        self.lengths, self.gamma, self.horizon = lengths, gamma, int(lengths.max())
        self.last = np.cumsum(lengths) - 1
        self.first = self.last + 1 - lengths
        self.times = np.arange(self.last[-1] + 1) - np.repeat(self.first, lengths)

    @cached_property
    def discounts(self) -> np.ndarray:
        return (self.gamma ** np.arange(float(self.horizon)))[self.times]

    def totals(self, values: np.ndarray) -> np.ndarray:
        """``Σₜ γᵗ·valueₜ`` of each episode."""
        return np.add.reduceat(self.discounts * values, self.first)

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """The sum over episodes, for each t."""
        return np.bincount(self.times, values, self.horizon)

    def shares_going_on(self, terminated: np.ndarray) -> np.ndarray:
        """For each t, the share that are not cut off there, of the episodes that do not end there."""
        going_on = np.bincount(self.times, minlength=self.horizon + 1)[1:]
        cut_off = np.bincount(self.lengths[~terminated] - 1, minlength=self.horizon)
        return going_on / np.maximum(going_on + cut_off, 1)

    def extreme_returns(self, rewards: np.ndarray) -> np.ndarray:
        """The least and the most that rewards within the range of these can add up to from each t on, (2, horizon)."""
        extremes = np.array([[rewards.min()], [rewards.max()]])
        sums = extremes * np.cumsum(self.gamma ** np.arange(float(self.horizon)))[::-1]
        if self.lengths.min() < self.horizon:  # Then any step may be the last.
            return np.stack([np.minimum(sums[0], extremes[0]), np.maximum(sums[1], extremes[1])])
        return sums

    def running_sums(self, logs: np.ndarray) -> np.ndarray:
        """Within each episode. Once a term is ``-inf``, so is the sum."""
        zero = logs == -np.inf
        if zero.any():
            return np.where(self.running_sums(zero * 1.0) > 0, -np.inf, self.running_sums(np.where(zero, 0, logs)))
        sums = np.cumsum(logs)
        sums -= np.repeat(sums[self.first] - logs[self.first], self.lengths)
        return sums

    def log_totals_by_time(self, log_weights: np.ndarray) -> np.ndarray:
        """``log Σᵢ Wᵢₜ`` for each t. An episode that is over keeps its last weight."""
        running = _grouped_logsumexp(log_weights, self.times, self.horizon)
        over = _grouped_logsumexp(log_weights[self.last], self.lengths, self.horizon + 1)[:-1]
        return np.logaddexp(running, np.logaddexp.accumulate(over))


def _grouped_logsumexp(logs: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    largest = np.full(n_groups, -1e300)
    np.maximum.at(largest, groups, logs)
    with np.errstate(divide="ignore"):
        return largest + np.log(np.bincount(groups, np.exp(logs - largest[groups]), n_groups))


def importance(episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """``W·G``, with the whole episode's weight and return. Unbiased."""
    return np.exp(log_weights[episodes.last]) * episodes.totals(rewards)


def weighted(episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """``ΣW·G/ΣW``. The terms are those of the delta method."""
    final, returns = log_weights[episodes.last], episodes.totals(rewards)
    shares = np.exp(final - scipy.special.logsumexp(final))
    mean = shares @ returns
    return mean + len(shares) * shares * (returns - mean)


def per_decision(episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """``Σₜ γᵗ·Wₜ·rₜ``: a reward is weighted by the decisions before it alone. Unbiased."""
    return episodes.totals(np.exp(log_weights) * rewards)


def weighted_per_decision(episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """``Σₜ γᵗ·(Σᵢ Wᵢₜ·rᵢₜ/Σᵢ Wᵢₜ)``. The terms are those of the delta method."""
    log_totals = episodes.log_totals_by_time(log_weights)
    shares = np.exp(log_weights - log_totals[episodes.times])
    means = episodes.by_time(shares * rewards)
    influence = episodes.totals(shares * (rewards - means[episodes.times]))
    # After its end an episode earns 0, and so lowers each later mean by its share. Signs are summed apart, as logs.
    discounted = means * episodes.gamma ** np.arange(float(episodes.horizon))
    for sign in (1, -1):
        with np.errstate(divide="ignore"):
            logs = np.log(np.maximum(sign * discounted, 0)) - log_totals
        later = np.append(np.logaddexp.accumulate(logs[::-1])[::-1], -np.inf)
        influence -= sign * np.exp(log_weights[episodes.last] + later[episodes.lengths])
    return discounted.sum() + len(influence) * influence


def doubly_robust(
    episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray, q: np.ndarray, v: np.ndarray
) -> np.ndarray:
    """``Σₜ γᵗ·(Wₜ·(rₜ − Qₜ) + Wₜ₋₁·Vₜ)``. Unbiased for any Q that has not seen the episode, with ``V = E_π Q``."""
    weights = np.exp(log_weights)
    before = np.roll(weights, 1)
    before[episodes.first] = 1
    return episodes.totals(weights * (rewards - q) + before * v)


def logger_returns(
    episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray, q: np.ndarray, v: np.ndarray
) -> np.ndarray:
    """``Σₜ γᵗ·(rₜ − (π/logger)·(Qₜ − Vₜ))``. Unbiased for the logger's return. If π is the logger, `doubly_robust`."""
    before = np.roll(log_weights, 1)
    before[episodes.first] = 0
    ratios = np.exp(log_weights - np.where(before > -np.inf, before, 0))
    return episodes.totals(rewards - ratios * (q - v))


def effective_sizes(episodes: Episodes, log_weights: np.ndarray) -> np.ndarray:
    """Kish's ``(ΣWₜ)²/ΣWₜ²`` for each t, and 0 where no episode has any weight."""
    totals, squares = (episodes.log_totals_by_time(power * log_weights) for power in (1, 2))
    return np.exp(2 * totals - np.where(totals > -np.inf, squares, 0))
