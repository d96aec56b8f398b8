"""What a fitted demonstrator would do in a changed world."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from sb3_softrl.tabular._chains import ConvergenceError, state_chain
from sb3_softrl.tabular._checks import as_floats, check_finite
from sb3_softrl.tabular._chooser import Chooser, as_probabilities
from sb3_softrl.tabular._demonstrations import NO_GOAL
from sb3_softrl.tabular._routes import Solution, factor
from sb3_softrl.tabular.evaluation import occupancy

# Derivatives are differences over this share of an interval.
_STEP = 1e-4
# Fewer visits than this are too near to rounding error for a logarithm.
_FEW_VISITS = 1e-6


@dataclass(frozen=True, eq=False)
class Scenario:
    """The result of `RewardFit.what_if`. An interval is a pair of arrays, the low and the high end of 95%."""

    policy: np.ndarray
    """In the shape of the fit's own."""
    policy_interval: tuple[np.ndarray, np.ndarray]
    visits: np.ndarray
    """How often an episode is expected to take each action in each state, over all goals and types, (S, A)."""
    # The change in the visits along each axis of the parameters' 95% region, and along each undetermined direction.
    _shifts: np.ndarray = field(repr=False)
    _drifts: np.ndarray = field(repr=False)
    _steps: int | None = field(repr=False)

    @property
    def visits_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry by itself. For a sum of them, use `total`."""
        return _positive_interval(self.visits, _margin(self._shifts, self._drifts, self.visits))

    def total(self, amounts: ArrayLike, baseline: "Scenario | None" = None) -> tuple[float, float, float]:
        """``Σ amounts·visits``, such as a demand or a revenue, with the low and the high end of its 95% interval.

        :param amounts: What each visit counts for, (A,) or (S, A).
        :param baseline: Another scenario of the same fit. The result is then the change from that one.
        """
        amounts = as_floats("amounts", amounts)
        if amounts.shape not in (self.visits.shape, self.visits.shape[1:]):
            raise ValueError(
                f"amounts must have shape {self.visits.shape[1:]} or {self.visits.shape}, got {amounts.shape}"
            )
        check_finite("amounts", amounts, ("state", "action")[-amounts.ndim :])
        parts = [self.visits, self._shifts, self._drifts]
        if baseline is not None:
            if baseline._steps != self._steps:
                raise ValueError(f"baseline counts over steps={baseline._steps}, and this over {self._steps}")
            parts = [self.visits - baseline.visits, self._shifts - baseline._shifts, self._drifts - baseline._drifts]
        unit = np.abs(amounts).max() or 1
        value, shifts, drifts = ((part * amounts / unit).sum(axis=(-2, -1)) for part in parts)
        margin = _margin(shifts, drifts, (self.visits * np.abs(amounts) / unit).sum())
        positive = baseline is None and (amounts >= 0).all()
        low, high = _positive_interval(value, margin) if positive else (value - margin, value + margin)
        return float(unit * value), float(unit * low), float(unit * high)


def predict(
    outcome: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    parameters: np.ndarray,
    axes: np.ndarray,
    loose: np.ndarray,
    steps: int | None,
) -> Scenario:
    """The delta method. It works on log-odds and logarithms, so that an interval holds only possible values.

    :param outcome: From parameters to the policy's log-odds and the visits.
    :param axes: Rows that are the half-axes of the parameters' 95% region.
    :param loose: Rows that the data do not determine. What depends on them can be anything.
    """
    odds, visits = outcome(parameters)
    squares, changes = np.zeros(odds.shape), np.zeros((len(axes) + len(loose), *visits.shape))
    for index, direction in enumerate([*(_STEP * axes), *(0.01 * loose)]):
        moved, changes[index] = outcome(parameters + direction)
        moved -= odds
        if index < len(axes):
            squares += np.square(moved, out=moved)
        else:
            squares[np.abs(moved) > 1e-6] = np.inf
    changes -= visits
    margin = np.sqrt(squares, out=squares) / _STEP
    interval = expit(odds - margin), expit(odds + margin)
    return Scenario(expit(odds), interval, visits, changes[: len(axes)] / _STEP, changes[len(axes) :], steps)


def play(
    chooser: Chooser, weights: np.ndarray, shares: np.ndarray, starts: dict[int, np.ndarray], steps: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The policy's log-odds, (types, goals, ...), and the visits.

    :param starts: For each goal, the share of all episodes that are bound for it and start in each state.
    """
    shape = chooser.mdp.rewards.shape
    odds = np.empty((len(weights), len(starts), *([chooser.horizon] if chooser.horizon else []), *shape))
    visits, others = np.zeros(shape), 1 - np.eye(shape[1])
    for own, share, table in zip(weights, shares, odds, strict=True):
        for index, (goal, solution) in enumerate(zip(starts, chooser.solve(own, starts), strict=True)):
            policy = as_probabilities(solution.log_policy)
            # The logistic function takes this log-odds to exactly 0.
            table[index] = np.log(policy.clip(min=1e-300)) - np.log((policy @ others).clip(min=1e-300))
            table[index][policy == 0] = -750
            visits += share * _visits(chooser, goal, solution, starts[goal], steps)
    return odds, visits


def _visits(chooser: Chooser, goal: int, solution: Solution, starts: np.ndarray, steps: int | None) -> np.ndarray:
    mdp, policy = chooser.towards(goal), np.exp(solution.log_policy)
    mdp.initial = starts
    if chooser.undiscounted:
        if len(stuck := np.flatnonzero((starts > 0) & ~mdp.terminal & ~policy.any(axis=1))):
            end = "a terminal state" if goal == NO_GOAL else f"the goal {goal}"
            raise ValueError(f"in this scenario there is no sure way from state {stuck[0]} to {end}")
        if steps is None:
            return solution.behind(starts).clip(min=0)[:, None] * policy
    if steps is None and chooser.horizon is None and not mdp.terminal.any():
        # The long-run shares are the limit of the discounted ones, even if the chain is periodic or falls apart.
        states = factor((1 - 1e-9) * state_chain(mdp.transitions, policy, mdp.terminal)).solve(starts, "T")
        return (states / states.sum())[:, None] * policy
    policy = as_probabilities(solution.log_policy)
    try:
        return occupancy(mdp, policy[:steps], 1) if chooser.horizon else occupancy(mdp, policy, 1, steps)
    except ConvergenceError as error:
        raise ConvergenceError("some episodes never end, so their visits have no limit: pass steps=") from error


def _margin(shifts: np.ndarray, drifts: np.ndarray, size: np.ndarray) -> np.ndarray:
    unknown = (np.abs(drifts) > 1e-5 * (size + _FEW_VISITS)).any(axis=0)
    return np.where(unknown, np.inf, np.linalg.norm(shifts, axis=0))


def _positive_interval(value: np.ndarray, margin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    base = value + _FEW_VISITS
    with np.errstate(over="ignore"):
        return (value + base * np.expm1(-margin / base)).clip(min=0), value + base * np.expm1(margin / base)
