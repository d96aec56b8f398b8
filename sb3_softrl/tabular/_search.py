"""Finding the parameters of highest likelihood."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from sb3_softrl.tabular._chains import ConvergenceError
from sb3_softrl.tabular._demonstrations import NO_GOAL, Steps
from sb3_softrl.tabular._likelihood import Choices
from sb3_softrl.tabular._population import Curvature, Point, Population

# Newton's method takes its last step when that is shorter than this many standard errors.
_LAST_STEP = 1e-5
# The rounding error allowed in the log-likelihood of one step.
_ROUNDING = 1e-10
_FEW_GOALS = 25


class Maximum(NamedTuple):
    point: Point
    converged: bool
    n_iterations: int
    reference: np.ndarray | None = None
    """The information where the search began, far from any certainty. It measures lengths in any units."""


def whiten(information: np.ndarray, n_steps: float) -> tuple[np.ndarray, np.ndarray]:
    """Columns B with ``Bᵀ·information·B = I``, and columns that span the directions with no information."""
    sizes = np.sqrt(np.diag(information).clip(min=0))
    felt = sizes > 1e-9 * np.sqrt(n_steps)
    sizes[~felt] = 1
    values, vectors = np.linalg.eigh(information * np.outer(felt / sizes, felt / sizes))
    vectors, flat = vectors / sizes[:, None], values < 1e-12 * len(values)
    return vectors[:, ~flat] / np.sqrt(values[~flat]), vectors[:, flat]


def attempt(population: Population, parameters: np.ndarray) -> Point | None:
    """``None`` where the values are unbounded."""
    with suppress(ConvergenceError):
        return population.at(parameters)
    return None


def first_point(population: Population, steps: Steps) -> Point:
    """Where the search for one type begins. Each goal costs time, so with many, it is a rough fit to a few of them."""
    chooser, goals = population.chooser, population.choices.goals
    if len(goals) > 2 * _FEW_GOALS:
        kept = np.isin(steps.goals, goals[:: len(goals) // _FEW_GOALS])
        few = Steps._make([*(column[kept] for column in steps[:-1]), steps.n_episodes])
        sample = Population(chooser, Choices(few, chooser.horizon is not None), 1, population.penalty + 0.01)
        if point := attempt(population, newton(sample, _neutral_point(sample), 20).point.parameters):
            return point
    return _neutral_point(population)


def _neutral_point(population: Population) -> Point:
    """With zero weights, entropy pays for never ending. Where episodes end, it also tries to make steps costly."""
    chooser, zero = population.chooser, np.zeros(len(population.penalty))
    if not chooser.mdp.terminal.any() and population.choices.goals[0] == NO_GOAL:
        return population.at(zero)
    allowed = ~chooser.mdp.terminal[:, None] & (True if chooser.log_prior is None else chooser.log_prior > -np.inf)
    rows = chooser.features[np.broadcast_to(allowed, chooser.mdp.rewards.shape)]
    sizes = np.sqrt((rows**2).mean(axis=0)).clip(min=1e-12)
    rows = rows / sizes

    def highest_reward(weights: np.ndarray) -> tuple[float, np.ndarray]:
        rewards = rows @ weights
        return logsumexp(rewards) + weights @ weights / 200, softmax(rewards) @ rows + weights / 100

    direction = minimize(highest_reward, zero, jac=True, method="L-BFGS-B").x
    direction /= sizes * max(np.abs(rows @ direction).mean(), 1e-12)
    if not chooser.undiscounted:
        costly = (1 + np.log(chooser.mdp.n_actions)) * direction
        return max(population.at(zero), population.at(costly), key=lambda point: point.value)
    for scale in [*1.5 ** np.arange(16), 0]:
        if point := attempt(population, scale * direction):
            return point
    raise ValueError(
        "at gamma=1 every loop must cost more than its entropy gains, and no weights were found for which it does. "
        "Add a feature that every move has, such as its length or a constant, forbid any spare actions with prior=, "
        "or set a horizon."
    )


def newton(population: Population, point: Point, max_iterations: int, reference: np.ndarray | None = None) -> Maximum:
    """Newton's method does not depend on the features' units. It steps back from weights with unbounded values."""
    n_steps, previous = population.n_steps, np.inf
    for iteration in range(1, max_iterations + 1):
        curvature = population.curvature(point)
        reference = curvature.information if reference is None else reference
        step = _ascent(population, curvature)
        gain = step @ curvature.gradient
        # A step at most doubles the log-odds, or moves them by 2: a longer one can land where all is flat.
        longest = max(point.parameters @ reference @ point.parameters, 4 * n_steps)
        share = np.sqrt(longest / max(step @ reference @ step, longest))
        for _ in range(50):
            trial = attempt(population, point.parameters + share * step)
            if trial and trial.value >= point.value + 1e-4 * share * gain - _ROUNDING * n_steps:
                break
            share /= 2
        else:
            return Maximum(point, False, iteration, reference)
        point = trial
        if gain < _LAST_STEP**2 or previous <= gain < _ROUNDING * n_steps:
            return Maximum(point, True, iteration, reference)
        previous = gain
    return Maximum(point, False, max_iterations, reference)


def _ascent(population: Population, curvature: Curvature) -> np.ndarray:
    """Newton's step. Where the likelihood curves upwards, the curvature's sign is turned, so that it still climbs."""
    penalty = np.diag(population.penalty)
    basis = whiten(curvature.information + penalty, population.n_steps)[0]
    values, vectors = np.linalg.eigh(basis.T @ (curvature.negative_hessian + penalty) @ basis)
    basis = basis @ vectors
    return basis @ (curvature.gradient @ basis / np.abs(values).clip(min=1e-6))


def quasi_newton(population: Population, tolerance: float, max_iterations: int) -> Maximum:
    """L-BFGS, for one type with too many weights for their Hessian."""
    likelihood, counts = population.likelihoods[0], population.choices.counts.sum(axis=0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = likelihood.gradient(weights, counts) - population.penalty * weights
        return -population.at(weights).value / population.n_steps, -gradient / population.n_steps

    options = {"gtol": tolerance, "ftol": 0, "maxiter": max_iterations, "maxcor": 50}
    result = minimize(loss, np.zeros(len(population.penalty)), jac=True, method="L-BFGS-B", options=options)
    return Maximum(population.at(result.x), bool(np.abs(result.jac).max() <= tolerance), result.nit)


def best_of_starts(population: Population, single: Population, pooled: Maximum, starts: int, limit: int) -> Maximum:
    """Each start groups the episodes around random ones, by the direction in which they pull the pooled weights.

    The types come back in order of falling share.
    """
    types, rng, curvature = population.types, np.random.default_rng(0), single.curvature(pooled.point)
    basis = whiten(curvature.information + np.diag(single.penalty), single.n_steps)[0]
    pulls, lengths = curvature.counts @ curvature.scores @ basis, curvature.counts.sum(axis=1) / single.n_steps
    reference = block_diag(*[pooled.reference] * types, len(pulls) * np.eye(types - 1))
    maxima = []
    for _ in range(starts):
        centres = rng.choice(len(pulls), types, replace=False)
        nearest = cdist(pulls, pulls[centres]).argmin(axis=1)
        nearest[centres] = np.arange(types)
        members = np.eye(types)[nearest].T
        shifts = (members @ pulls / (members @ lengths + 0.1 / types)[:, None]) @ basis.T
        odds = np.log(members.sum(axis=1)[1:] / members[0].sum())
        while not (point := attempt(population, np.append(pooled.point.parameters + shifts, odds))):
            shifts /= 2
        maxima.append(newton(population, point, limit, reference))
    best = max(maxima, key=lambda one: one.point.value)
    weights, log_shares = population.split(best.point.parameters)
    order = np.argsort(-log_shares)
    return best._replace(point=population.at(np.append(weights[order], log_shares[order[1:]] - log_shares.max())))


def escapes(population: Population, maximum: Maximum, curvature: Curvature) -> np.ndarray:
    """Columns that span the directions in which the parameters have no finite best value.

    There the choices have become certain, so the information has vanished, and going twice as far costs nothing.
    """
    if maximum.reference is None:
        return np.zeros((len(curvature.gradient), 0))
    basis, point = whiten(maximum.reference, population.n_steps)[0], maximum.point
    values, vectors = np.linalg.eigh(basis.T @ (curvature.information + np.diag(population.penalty)) @ basis)
    if (vanished := basis @ vectors[:, values < 1e-7]).size:
        further = attempt(population, point.parameters + vanished @ (point.parameters @ maximum.reference @ vanished))
        if further and further.value > point.value - 1e-4:
            return vanished
    return vanished[:, :0]
