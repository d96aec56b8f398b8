"""Off-policy evaluation: what a policy would have earned, from the logs of another."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_softrl.common.arguments import FRACTION, one_of
from sb3_softrl.common.observations import select_rows
from sb3_softrl.data.logged import require_dataset
from sb3_softrl.data.players import Player
from sb3_softrl.data.rules import as_probabilities, is_rule
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.summary import shown
from sb3_softrl.estimators import EffectiveSampleSizeWarning, sequential
from sb3_softrl.estimators.sequential import Episodes
from sb3_softrl.offline.coverage import Coverage
from sb3_softrl.offline.fitted_q import FittedQ
from sb3_softrl.offline.intervals import Terms, spanning
from sb3_softrl.offline.weights import Weights, is_enough, judge_weights

__all__ = ["OfflineEstimate", "evaluate_offline"]

METHODS = ("importance", "weighted", "per_decision", "weighted_per_decision", "fitted_q", "doubly_robust")
# Shares of the policy's actions that the logs lack: one that is worth a warning, and one that leaves no interval.
_NOTABLE, _MOST_UNLOGGED = 0.01, 0.25
# With this many effective episodes, uneven weights still bound a return that a fit cannot.
_FEWEST_TO_BOUND = 30


@dataclass(frozen=True)
class OfflineEstimate:
    """The result of `evaluate_offline`."""

    method: str
    gamma: float
    mean: float
    """The estimate of the policy's discounted return."""
    standard_error: float
    """It grows with the interval, where that is widened."""
    confidence_interval: tuple[float, float]
    """At 95%. It is wide where the logs say little of the policy, and infinite where they cannot bound its return."""
    effective_sample_size: float
    """How many of the policy's own episodes the logs are worth. For ``fitted_q`` it is the number of episodes."""
    logged_return: float
    """The logger's own mean discounted return, to compare with."""
    gain: float
    """How much more the policy earns than the logger. ``doubly_robust`` also corrects the logger's side for luck."""
    gain_confidence_interval: tuple[float, float]
    """A 95% interval that pairs the two on the same episodes. If it lies above 0, the policy beats the logger."""

    def __str__(self) -> str:
        low, high, least, most = map(shown, (*self.confidence_interval, *self.gain_confidence_interval))
        size = "" if self.method == "fitted_q" else f", effective sample size {self.effective_sample_size:,.0f}"
        return (
            f"return at gamma={self.gamma:g} is {shown(self.mean)} (95% CI {low} to {high}, {self.method}{size}); "
            f"the logger earned {shown(self.logged_return)}, and the gain is {shown(self.gain)} (95% CI {least} to "
            f"{most})"
        )


class _Evidence(NamedTuple):
    estimates: list[Terms]  # the method's own, and then any others that its intervals must span
    slack: float = 0.0  # what the steps that the logs lack could change
    unbounded: str | None = None  # why the logs give no interval

    def width(self) -> float:
        return np.inf if self.unbounded else float(np.ptp(spanning(self.estimates, self.slack, of_gain=False)))


def evaluate_offline(
    policy: Any,
    dataset: Dataset,
    gamma: float = 0.99,
    method: str = "doubly_robust",
    *,
    behavior: Any = None,
    deterministic: bool = False,
) -> OfflineEstimate:
    """Estimate a policy's discounted reward over the logged horizon, without τ, and its gain over the logger.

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
    if player.is_box and deterministic:
        if method != "fitted_q":
            raise ValueError("No logged Box action is exactly the policy's mode, so pass method='fitted_q'")
        logged = None
    coverage, log_ratios, params = Coverage(data, player), np.empty(len(data)), []
    for rows, batch in player.batches(data):
        log_ratios[rows] = player.log_likelihood(batch, data.actions[rows])
        coverage.see(rows, batch, log_ratios[rows])
        params += [batch] if method in METHODS[4:] else []
    weights = None
    if logged is not None:
        log_ratios -= logged
        log_ratios[np.abs(log_ratios) < 1e-5] = 0  # Single precision must not give the logger a gain over itself.
        del logged
        weights = judge_weights(episodes, log_ratios, data.rewards, coverage.share(log_ratios), method in METHODS[:2])
    del log_ratios

    if weights is not None and not params:
        evidence = _by_weights(method, episodes, weights, data.rewards)
    else:
        fit = FittedQ(data, player, np.concatenate(params), episodes)
        evidence = _by_fit(method, episodes, weights, data.rewards, fit, exact=behavior is None)
    estimates, slack, unbounded = evidence
    size = float(data.n_episodes) if weights is None or method == "fitted_q" else weights.size
    _warn(method, unbounded, 0.0 if weights is None else weights.outside, size, data.n_episodes)

    own, returns = estimates[0], episodes.totals(data.rewards)
    if behavior is not None and not params:
        # Probabilities that were fitted to these logs cancel some of the luck that the two returns would share.
        estimates.append(own._replace(logger=returns.mean()))
    slack += np.inf if unbounded else 1e-11 * float(np.abs(returns).max())  # for rounding
    mean, (low, high) = float(own.policy.mean()), spanning(estimates, slack, of_gain=False)
    return OfflineEstimate(
        method=method,
        gamma=gamma,
        mean=mean,
        standard_error=max(mean - low, high - mean) / own.quantile,
        confidence_interval=(low, high),
        effective_sample_size=size,
        logged_return=float(returns.mean()),
        gain=float((own.policy - own.logger).mean()),
        gain_confidence_interval=spanning(estimates, slack, of_gain=True),
    )


def _by_weights(method: str, episodes: Episodes, weights: Weights, rewards: np.ndarray) -> _Evidence:
    if method.startswith("weighted") and weights.logs[episodes.last].max() == -np.inf:
        raise ValueError(
            "No logged episode is one that the policy could have played, so there are no weights to normalise. "
            "Use method='doubly_robust' or 'fitted_q'."
        )
    arguments, returns = (episodes, weights.logs, rewards), episodes.totals(rewards)
    estimates = [Terms(getattr(sequential, method)(*arguments), returns, weights.size, weights.surprise)]
    return _Evidence(estimates) if weights.sound else _with_extremes(estimates, episodes, weights, rewards)


def _with_extremes(estimates: list[Terms], episodes: Episodes, weights: Weights, rewards: np.ndarray) -> _Evidence:
    """The weight that the logs lack may go with the worst rewards, or with the best."""
    for extreme in episodes.extreme_returns(rewards):
        terms = sequential.doubly_robust(episodes, weights.logs, rewards, *[extreme[episodes.times]] * 2)
        estimates = [*estimates, Terms(terms, episodes.totals(rewards), weights.size)]
    return _Evidence(estimates, unbounded=_why_unbounded(weights.outside, episodes, rewards))


def _by_fit(
    method: str, episodes: Episodes, weights: Weights | None, rewards: np.ndarray, fit: FittedQ, exact: bool
) -> _Evidence:
    """``exact`` says that the logger's probabilities are not estimates."""
    estimates = [fit.estimate] if method == "fitted_q" else []
    if weights is not None:
        arguments = episodes, weights.logs, rewards, fit.q, fit.v
        logger = sequential.logger_returns(*arguments) if weights.sound and exact else episodes.totals(rewards)
        robust = Terms(sequential.doubly_robust(*arguments), logger, weights.size, weights.surprise * weights.sound)
        if weights.sound:
            return _Evidence([*estimates, robust])
        low, high = robust.interval(of_gain=False)
        if method == "doubly_robust" or not low <= fit.estimate.policy.mean() <= high:
            estimates.append(robust)
    # No weights vouch for the fit, so the steps that are nearest to the policy's must.
    check = fit.check()
    unlogged = max(check.unlogged, 0.0 if weights is None else weights.outside)
    unbounded = _why_unbounded(unlogged, episodes, rewards)
    if check.scarce and not unbounded:
        unbounded = "the policy goes where they have only a handful of steps"
    checked = _Evidence([*estimates, fit.estimate, check.corrected], unlogged * check.stake, unbounded)
    if weights is None or weights.size < _FEWEST_TO_BOUND:
        return checked
    return min(checked, _with_extremes(estimates, episodes, weights, rewards), key=_Evidence.width)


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


def _why_unbounded(unlogged: float, episodes: Episodes, rewards: np.ndarray) -> str | None:
    if unlogged > _MOST_UNLOGGED:
        return f"they lack about {unlogged:.0%} of the policy's actions in those states"
    if not np.ptp(episodes.extreme_returns(rewards)[:, 0]):
        return f"each of their rewards is {rewards[0]:g}, and the policy's may differ"
    return None


def _warn(method: str, unbounded: str | None, outside: float, size: float, n_episodes: int) -> None:
    advice = "Judge a policy nearer to the logger, or log with more exploration."
    if outside > _NOTABLE:
        message = f"About {outside:.1%} of the policy's actions are ones that the logger never takes in those states"
        warnings.warn(f"{message}, so the interval is wide. {advice}", RuntimeWarning, stacklevel=3)
    elif unbounded:
        message = f"The logs cannot bound the return: {unbounded}. {advice}"
        warnings.warn(message, EffectiveSampleSizeWarning, stacklevel=3)
    elif not is_enough(size, n_episodes):
        advice = "" if size > 0.8 * n_episodes else ", judge a policy nearer to the logger, or lower gamma"
        if advice:
            advice += f". method={'fitted_q' if method == 'doubly_robust' else 'doubly_robust'!r} may be more precise"
        warnings.warn(
            f"The effective sample size is {size:.3g} of {n_episodes:,} episodes, so the estimate is rough. "
            f"Log more episodes{advice}.",
            EffectiveSampleSizeWarning,
            stacklevel=3,
        )
