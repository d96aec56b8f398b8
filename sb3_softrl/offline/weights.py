"""Whether importance weights are even enough for Student's interval to hold."""

from typing import NamedTuple

import numpy as np

from sb3_softrl.estimators.sequential import Episodes, effective_sizes

# The less equal the weights, the more effective episodes an interval needs: (their share of all, the fewest).
_VERY_FEW = 10
_NEEDED = ((0.8, 60), (0.1, 500))


class Weights(NamedTuple):
    logs: np.ndarray  # (n,): log Wₜ
    size: float  # the effective sample size
    outside: float  # the share of the policy's actions that the logger never takes
    sound: bool  # whether an interval can rest on these alone
    surprise: float  # the term of a gain, had the most unusual return come with the most unusual ratio


def judge_weights(
    episodes: Episodes, log_ratios: np.ndarray, rewards: np.ndarray, outside: float, whole: bool
) -> Weights:
    """``whole`` says that only an episode's last weight is used. Otherwise a time counts by its share of the reward."""
    logs, returns = episodes.running_sums(log_ratios), episodes.totals(rewards)
    sizes, shares = effective_sizes(episodes, logs), episodes.by_time(episodes.discounts * np.abs(rewards))
    size = float(sizes[-1] if whole or not shares.any() else shares.sum() / (shares / np.maximum(sizes, 1)).sum())
    sound = not outside and is_enough(size, len(episodes.lengths)) and _average_one(episodes, logs)
    departure = np.abs(np.expm1([log_ratios.min(), log_ratios.max()])).max()
    return Weights(logs, size, outside, sound, float(departure * np.abs(returns - returns.mean()).max()))


def is_enough(size: float, n_episodes: int) -> bool:
    return size >= _VERY_FEW and all(size >= min(share * n_episodes, fewest) for share, fewest in _NEEDED)


def _average_one(episodes: Episodes, logs: np.ndarray) -> bool:
    """They do, unless the large ones are too rare to have been logged or the logger's probabilities are wrong."""
    changes = np.diff(np.exp(logs), prepend=1)
    changes[episodes.first] = np.expm1(logs[episodes.first])
    excess = episodes.totals(changes)
    return bool(abs(excess.mean()) < 3 * excess.std() / np.sqrt(len(excess)) + 1e-3)
