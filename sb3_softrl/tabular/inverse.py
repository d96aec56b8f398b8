"""Maximum causal entropy inverse RL: the reward whose soft-optimal policy makes the demonstrations most likely."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from sb3_softrl.common.rules import FRACTION, NON_NEGATIVE, POSITIVE, integer
from sb3_softrl.tabular._checks import (
    as_floats,
    check_finite,
)
from sb3_softrl.tabular._demonstrations import Demonstrations, count_steps, with_masks
from sb3_softrl.tabular._likelihood import Likelihood
from sb3_softrl.tabular._policies import PriorLike, as_log_prior
from sb3_softrl.tabular._precision import Precision
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Plan, Planner

# Standard errors take an (S, A, k) array and several (k, k) ones. With many features they wait to be asked for.
_FEW_FEATURES, _MOST_ENTRIES = 200, 10**8


class _Problem(NamedTuple):
    """What a fit keeps, to answer later questions."""

    likelihood: Likelihood
    plan: Plan
    design: LinearOperator
    units: np.ndarray
    l2: float


@dataclass(frozen=True, eq=False)
class RewardFit:
    """The result of `fit_reward`."""

    weights: np.ndarray
    """One per feature, (k,)."""
    rewards: np.ndarray
    """(S, A), ready for ``mdp.with_rewards``."""
    policy: np.ndarray
    """The soft-optimal policy for ``rewards``: (S, A), or (T, S, A) with a horizon."""
    log_likelihood: float
    """``Σ log π(a|s)`` over all demonstrated steps, in nats, without the penalty."""
    converged: bool
    """Whether the gradient fell to the tolerance."""
    n_iterations: int
    names: tuple[str, ...] = ()
    """Of the features, (k,)."""
    _problem: Any = field(default=None, repr=False)

    @cached_property
    def _precision(self) -> Precision:
        likelihood, plan, design, units, _ = self._problem
        if design.shape[0] * design.shape[1] > _MOST_ENTRIES:
            raise ValueError(f"standard errors need states·actions·features to be at most {_MOST_ENTRIES:,}")
        features = design.matmat(np.eye(len(units))).reshape(*self.rewards.shape, -1)
        live = ~likelihood.planner.mdp.terminal[:, None, None]
        return Precision(likelihood.information(plan, features * live), units, likelihood.counts.sum())

    @property
    def standard_errors(self) -> np.ndarray:
        """(k,), from the log-likelihood's Hessian, with the dynamics taken as known. ``inf`` if not identified."""
        return self._precision.errors(self._precision.information.observed)

    @property
    def outer_product_errors(self) -> np.ndarray:
        """The standard errors from the outer product of the steps' gradients (BHHH), which many papers report."""
        return self._precision.errors(self._precision.information.outer_product)

    def score(self, demonstrations: Demonstrations) -> float:
        """The log-likelihood of other demonstrations, such as held-out ones: a sum over their steps, in nats."""
        planner, horizon = self._problem.likelihood.planner, len(self.policy) if self.policy.ndim == 3 else None
        counts = count_steps(planner.mdp, demonstrations, planner.log_prior, horizon)
        return Likelihood(planner, counts).value(self._problem.plan)

    def summary(self) -> str:
        """A table of the weights, with their standard errors, z-scores and 95% intervals."""
        rows = [["feature", "weight", "std. error", "z", "95% interval"]]
        for name, weight, error in zip(self.names, self.weights, self.standard_errors, strict=True):
            interval = f"{weight - 1.96 * error:.4g} to {weight + 1.96 * error:.4g}"
            figures = (
                [f"{error:.4g}", f"{weight / error:.2f}", interval] if error < np.inf else ["", "", "not identified"]
            )
            rows.append([repr(name)[1:-1], f"{weight:.5g}", *figures])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        likelihood, planner = self._problem.likelihood, self._problem.likelihood.planner
        settings = f"gamma={planner.gamma:g}, temperature={planner.temperature:g}, l2={self._problem.l2:g}"
        ending = f"log-likelihood {self.log_likelihood:.3f} over {likelihood.counts.sum():,.0f} steps; {settings}"
        return "\n".join([*lines, ending + ("" if self.converged else "; not converged")])


def fit_reward(
    mdp: TabularMDP,
    demonstrations: Demonstrations,
    features: ArrayLike | Mapping[str, ArrayLike] | None = None,
    gamma: float = 0.99,
    *,
    temperature: float = 1.0,
    prior: PriorLike = None,
    horizon: int | None = None,
    l2: float = 0.01,
    tolerance: float = 1e-5,
    max_iterations: int = 2_000,
) -> RewardFit:
    """Maximise ``Σ log π_w(a|s) − l2·|w|²/2``, where ``π_w`` is soft-optimal for the reward ``features·w``.

    The likelihood is that of each action in its state, so an episode may have any length and be cut off anywhere. It
    warns if the optimiser stops early or a demonstrated move is impossible, and, for up to 200 given features, if
    weights are not identified or ``l2`` is moving them.

    :param mdp: The dynamics. Its rewards are not used.
    :param demonstrations: A ``Dataset``, whose masks apply, or episodes, each a sequence of (state, action) pairs.
    :param features: (S, k), (S, A, k), or a dict from names to (S,) or (S, A); by default one indicator per state.
        With state features, a state pays when it is visited, and a terminal state's payment is added, times γ, to the
        step that enters it. A last state that is terminal may be left out.
    :param gamma: The demonstrator's discount. 1 needs a horizon.
    :param temperature: The demonstrator's τ > 0. Only ``w/τ`` can be identified, so it sets the reward's unit.
    :param prior: The demonstrator's prior, as in `soft_value_iteration`.
    :param horizon: The number of steps that the demonstrator planned for, counted from the start of each episode.
    :param l2: The penalty. Without it, an action that is never demonstrated can send weights to infinity.
    :param tolerance: The fit has converged when no entry of the gradient per demonstrated step exceeds this, with
        weights in units of τ and each feature scaled to a largest magnitude of 1.
    :param max_iterations: The most L-BFGS iterations.
    """
    FRACTION("gamma", gamma)
    POSITIVE("temperature", temperature)
    NON_NEGATIVE("l2", l2)
    POSITIVE("tolerance", tolerance)
    max_iterations = integer(1)("max_iterations", max_iterations)
    if horizon is not None:
        horizon = integer(1)("horizon", horizon)
    elif gamma == 1:
        raise ValueError("gamma=1 needs a horizon: without one, some of the rewards tried have unbounded values")

    planner = Planner(mdp, gamma, temperature, with_masks(mdp, as_log_prior(mdp, prior), demonstrations))
    counts = count_steps(mdp, demonstrations, planner.log_prior, horizon)
    likelihood = Likelihood(planner, counts)
    design, sizes, names = _design(mdp, features, gamma)
    unit, n_steps = temperature / sizes, counts.sum()

    def rewards_of(weights: np.ndarray) -> np.ndarray:
        return design.matvec(weights).reshape(mdp.rewards.shape) * ~mdp.terminal[:, None]

    def loss_and_gradient(scaled_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled_weights * unit
        plan = likelihood.plan(rewards_of(weights))
        loss = l2 * (weights @ weights) / 2 - likelihood.value(plan)
        gradient = l2 * weights - design.rmatvec(likelihood.gradient(plan).ravel())
        return loss / n_steps, gradient * unit / n_steps

    options = {"gtol": tolerance, "ftol": 0, "maxiter": max_iterations, "maxcor": 50}
    result = minimize(loss_and_gradient, np.zeros(len(unit)), jac=True, method="L-BFGS-B", options=options)
    steepest = np.abs(result.jac).max()
    converged = bool(steepest <= tolerance)
    if not converged:
        warnings.warn(
            f"fit_reward stopped after {result.nit} iterations with a gradient of {steepest:.2g}, above the tolerance "
            f"of {tolerance:g} ({result.message}). Raise max_iterations or l2.",
            RuntimeWarning,
            stacklevel=2,
        )
    weights = result.x * unit
    rewards = rewards_of(weights)
    plan = likelihood.plan(rewards)
    problem = _Problem(likelihood, plan, design, unit, l2)
    fit = RewardFit(weights, rewards, plan.policy, likelihood.value(plan), converged, result.nit, names, problem)
    if features is not None and len(unit) <= min(_FEW_FEATURES, _MOST_ENTRIES / rewards.size):
        fit._precision.warn(names, weights, l2)
    return fit


def _design(mdp: TabularMDP, features: Any, gamma: float) -> tuple[LinearOperator, np.ndarray, tuple[str, ...]]:
    """The linear map from k weights to S·A rewards, and the largest magnitude and the name of each feature."""
    own_state = sparse.kron(sparse.eye_array(mdp.n_states), np.ones((mdp.n_actions, 1)))
    payments = aslinearoperator(sparse.csr_array(own_state + gamma * mdp.transitions * mdp.terminal))
    if features is None:
        return payments, np.ones(mdp.n_states), tuple(f"state {state}" for state in range(mdp.n_states))

    if hasattr(features, "items") and len(features):  # a dict or a DataFrame
        names = tuple(str(name) for name, _ in features.items())
        tables = [
            _checked(mdp, f"features[{name!r}]", as_floats(f"features[{name!r}]", one)[..., None])
            for name, one in features.items()
        ]
        flat = np.hstack([payments @ one if one.ndim == 2 else one.reshape(-1, 1) for one in tables])
        design, sizes = aslinearoperator(flat), np.array([np.abs(one).max() for one in tables])
    else:
        table = _checked(mdp, "features", as_floats("features", features))
        flat = table.reshape(-1, table.shape[-1])
        design = payments @ aslinearoperator(flat) if table.ndim == 2 else aslinearoperator(flat)
        sizes, names = np.abs(flat).max(axis=0), tuple(f"feature {index}" for index in range(flat.shape[1]))
    return design, np.where(sizes > 0, sizes, 1), names


def _checked(mdp: TabularMDP, name: str, table: np.ndarray) -> np.ndarray:
    given = table.shape
    if table.ndim > 1 and len(table) == mdp.n_states - 1 and mdp.terminal[-1]:
        table = np.concatenate([table, np.zeros((1, *given[1:]))])
    if table.shape[:-1] not in (mdp.rewards.shape, (mdp.n_states,)) or not table.size:
        more, found = (", k", given) if name == "features" else ("", given[:-1])
        raise ValueError(
            f"{name} must have shape ({mdp.n_states}{more or ','}) or ({mdp.n_states}, {mdp.n_actions}{more}), "
            f"got {found}"
        )
    check_finite(name, table, ("state", "feature") if table.ndim == 2 else ("state", "action", "feature"))
    return table
