"""Off-policy evaluation: what a policy would have earned, from the logs of another."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from sb3_softrl.common.arguments import FRACTION, one_of
from sb3_softrl.common.observations import select_rows
from sb3_softrl.data.logged import require_dataset
from sb3_softrl.data.players import Player
from sb3_softrl.data.rules import as_probabilities, is_rule
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.estimators import EffectiveSampleSizeWarning, sequential
from sb3_softrl.estimators.sequential import Episodes
from sb3_softrl.offline.coverage import Coverage
from sb3_softrl.offline.fitted_q import fit_values

__all__ = ["OfflineEstimate", "evaluate_offline"]

METHODS = ("importance", "weighted", "per_decision", "weighted_per_decision", "fitted_q", "doubly_robust")
# The less equal the weights, the more effective episodes an interval needs: (their share of all, the fewest).
_VERY_FEW = 10
_NEEDED = ((0.8, 60), (0.1, 500))


@dataclass(frozen=True)
class OfflineEstimate:
    """The result of `evaluate_offline`."""

    method: str
    gamma: float
    mean: float
    """The estimate of the policy's discounted return."""
    standard_error: float
    confidence_interval: tuple[float, float]
    """Student's 95% interval, over episodes."""
    effective_sample_size: float
    """How many of the policy's own episodes the logs are worth. For ``fitted_q`` it is the number of episodes."""
    logged_return: float
    """The logger's own mean discounted return, to compare with."""

    def __str__(self) -> str:
        mean, low, high, logged = (
            f"{value:.5g}" for value in (self.mean, *self.confidence_interval, self.logged_return)
        )
        return (
            f"return at gamma={self.gamma:g} is {mean} (95% CI {low} to {high}, {self.method}, effective sample size "
            f"{self.effective_sample_size:,.0f}); the logger earned {logged}"
        )


def evaluate_offline(
    policy: Any,
    dataset: Dataset,
    gamma: float = 0.99,
    method: str = "doubly_robust",
    *,
    behavior: Any = None,
    deterministic: bool = False,
) -> OfflineEstimate:
    """Estimate a policy's discounted reward over the logged horizon, without τ. It warns if the logs cannot tell.

    :param policy: A model, probabilities as (A,) or (S, A), or a function from a batch of observations to
        probabilities, or from one observation to its action. The dataset's masks apply to it.
    :param dataset: Episodes with rewards, which the policy was not trained on.
    :param gamma: The discount.
    :param method: ``"importance"``, ``"weighted"``, ``"per_decision"``, ``"weighted_per_decision"``, ``"fitted_q"`` or
        ``"doubly_robust"``. All but ``"fitted_q"`` need the logger's probabilities.
    :param behavior: The logger, in any form that ``policy`` takes, in place of the dataset's probabilities.
    :param deterministic: Judge the policy's most likely action, not its samples.
    """
    data, gamma = require_dataset("dataset", dataset), FRACTION("gamma", gamma)
    one_of(*METHODS)("method", method)
    if data.rewards is None:
        raise ValueError("The dataset has no rewards: name their column with reward=")
    if data.n_episodes < 2:
        raise ValueError("An interval over episodes needs at least 2 of them, and the dataset has 1")
    logged = _logger_log_probs(data, behavior)
    if logged is None and method != "fitted_q":
        raise ValueError(
            f"method={method!r} needs the logger's probabilities, and the dataset has none. Name their column with "
            "probability=, or pass behavior= a model that has imitated the dataset, or use method='fitted_q'."
        )
    if is_rule(policy, data.action_space, select_rows(data.observations, slice(2))):
        policy = as_probabilities(policy, data.action_space)
    player, episodes = Player("policy", policy, data, deterministic), Episodes(data.episode_lengths, gamma)
    coverage, log_ratios, params = Coverage(data, player), np.empty(len(data)), []
    for rows, batch in player.batches(data):
        log_ratios[rows] = player.log_likelihood(batch, data.actions[rows])
        coverage.see(rows, batch, log_ratios[rows])
        params += [batch] if method in METHODS[4:] else []
    if logged is not None:
        log_ratios -= logged
    coverage.warn(None if logged is None else log_ratios)

    size = float(data.n_episodes)
    log_weights: Any = None if logged is None else episodes.running_sums(log_ratios)
    del log_ratios, logged
    if method != "fitted_q":
        size = _effective_size(method, episodes, log_weights, data.rewards)
    values = fit_values(data, player, np.concatenate(params), episodes) if params else None
    if values is None:
        terms = getattr(sequential, method)(episodes, log_weights, data.rewards)
    elif log_weights is not None:
        terms = sequential.doubly_robust(episodes, log_weights, data.rewards, values.q, values.v)
    if values is not None and method == "fitted_q":
        starts, degrees = values.v[episodes.first], len(values.replicates) - 1.0
        mean, error = starts.mean(), np.sqrt(degrees * values.replicates.var())
        _doubt_fit(None if log_weights is None else terms - starts, error, data.n_episodes)
    else:
        mean, error, degrees = terms.mean(), terms.std(ddof=1) / np.sqrt(len(terms)), max(min(size, len(terms)) - 1, 1)
    margin = stats.t.ppf(0.975, degrees) * error
    interval = float(mean - margin), float(mean + margin)
    return OfflineEstimate(
        method, gamma, float(mean), float(error), interval, size, float(episodes.totals(data.rewards).mean())
    )


def _logger_log_probs(data: Dataset, behavior: Any) -> np.ndarray | None:
    if behavior is None:
        return None if data.probabilities is None else np.log(data.probabilities)
    logger = Player("behavior", behavior, data)
    log_probs = np.concatenate(
        [logger.log_likelihood(batch, data.actions[rows]) for rows, batch in logger.batches(data)]
    )
    if log_probs.min() == -np.inf:
        step = log_probs.argmin()
        raise ValueError(f"behavior is not the logger: it never takes the action {data.actions[step]} of step {step}")
    return log_probs


def _effective_size(method: str, episodes: Episodes, log_weights: np.ndarray, rewards: np.ndarray) -> float:
    """Of the weights that the method uses. If each time has its own, a time counts by its share of the reward."""
    sizes, n_episodes = sequential.effective_sizes(episodes, log_weights), len(episodes.lengths)
    if sizes[-1] == 0 and method.startswith("weighted"):
        raise ValueError(
            "No logged episode is one that the policy could have played, so there are no weights to normalise. "
            "Use method='doubly_robust' or 'fitted_q'."
        )
    shares = episodes.by_time(episodes.discounts * np.abs(rewards))
    if method in METHODS[:2] or not shares.any():
        size = float(sizes[-1])
    else:
        size = float(shares.sum() / (shares / np.maximum(sizes, 1)).sum())
    if size < _VERY_FEW or any(size < min(share * n_episodes, fewest) for share, fewest in _NEEDED):
        advice = "" if size > 0.8 * n_episodes else ", judge a policy nearer to the logger, or lower gamma"
        advice += " and use method='doubly_robust'" if advice and method in METHODS[:2] else ""
        if advice and method == "doubly_robust":
            advice += ". method='fitted_q' needs no weights, but can be biased"
        warnings.warn(
            f"The effective sample size is {size:.3g} of {n_episodes:,} episodes, so the estimate and its interval are "
            f"unreliable. Log more episodes{advice}.",
            EffectiveSampleSizeWarning,
            stacklevel=3,
        )
    return size


def _doubt_fit(corrections: np.ndarray | None, error: float, n_episodes: int) -> None:
    """The doubly robust correction has mean 0 if the fit is right."""
    if n_episodes < _VERY_FEW:
        message = f"With {n_episodes} episodes, the estimate and its interval are unreliable. Log more episodes."
        warnings.warn(message, EffectiveSampleSizeWarning, stacklevel=3)
    elif corrections is not None and abs(gap := corrections.mean()) > max(3 * stats.sem(corrections), error):
        warnings.warn(
            f"The fitted Q-function disagrees with the logged rewards, which put the return {abs(gap):.3g} "
            f"{'higher' if gap > 0 else 'lower'}. Its interval leaves that error out; use method='doubly_robust'.",
            RuntimeWarning,
            stacklevel=3,
        )
