"""Maximum causal entropy inverse RL: the reward whose soft-optimal policy makes the demonstrations most likely."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from sb3_softrl.tabular._chains import accumulate, state_chain
from sb3_softrl.tabular._checks import (
    as_floats,
    check_count,
    check_finite,
    check_gamma,
    check_non_negative,
    check_positive,
)
from sb3_softrl.tabular._policies import PriorLike, as_log_prior
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Plan, Planner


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


def fit_reward(
    mdp: TabularMDP,
    demonstrations: Iterable[ArrayLike],
    features: ArrayLike | None = None,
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
    warns if the optimiser stops early.

    :param mdp: The dynamics. Its rewards are not used.
    :param demonstrations: Episodes, each a sequence of (state, action) pairs.
    :param features: (S, k) or (S, A, k); by default one indicator per state. With state features, a state pays when
        it is visited, and a terminal state's payment is added, times γ, to the step that enters it.
    :param gamma: The demonstrator's discount. 1 needs a horizon.
    :param temperature: The demonstrator's τ > 0. Only ``w/τ`` can be identified, so it sets the reward's unit.
    :param prior: The demonstrator's prior, as in `soft_value_iteration`.
    :param horizon: The number of steps that the demonstrator planned for, counted from the start of each episode.
    :param l2: The penalty. Without it, an action that is never demonstrated can send weights to infinity.
    :param tolerance: The fit has converged when no entry of the gradient per demonstrated step exceeds this, with
        weights in units of τ and each feature scaled to a largest magnitude of 1.
    :param max_iterations: The most L-BFGS iterations.
    """
    check_gamma(gamma)
    check_positive("temperature", temperature)
    check_non_negative("l2", l2)
    check_positive("tolerance", tolerance)
    check_count("max_iterations", max_iterations)
    if horizon is not None:
        check_count("horizon", horizon)
    elif gamma == 1:
        raise ValueError("gamma=1 needs a horizon: without one, some of the rewards tried have unbounded values")

    planner = Planner(mdp, gamma, temperature, as_log_prior(mdp, prior))
    counts = count_steps(mdp, demonstrations, planner.log_prior, horizon)
    likelihood = Likelihood(planner, counts)
    design, sizes = _design(mdp, features, gamma)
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
    return RewardFit(weights, rewards, plan.policy, likelihood.value(plan), converged, result.nit)


class Likelihood:
    """``L = Σ N(s, a)·log π(a|s)`` as a function of the (S, A) rewards, where ``log π = log prior + (Q − V)/τ``.

    :param counts: N, the demonstrated steps: (S, A), or (T, S, A) for a finite horizon.
    """

    def __init__(self, planner: Planner, counts: np.ndarray) -> None:
        self.planner, self.counts = planner, counts
        self._guess = np.zeros(planner.mdp.n_states)

    def plan(self, rewards: np.ndarray) -> Plan:
        if self.counts.ndim == 3:
            return self.planner.finite(rewards, len(self.counts))
        plan = self.planner.infinite(rewards, self._guess)
        self._guess = plan.v
        return plan

    def value(self, plan: Plan) -> float:
        log_policy = plan.advantage / self.planner.temperature
        if self.planner.log_prior is not None:
            log_policy += self.planner.log_prior
        seen = self.counts > 0
        return float(self.counts[seen] @ log_policy[seen])

    def gradient(self, plan: Plan) -> np.ndarray:
        """``∂L/∂r``, (S, A).

        ``∂V(s)/∂r`` is the occupancy of π started in s. So ``τ·∂L/∂r`` is N plus the occupancy of a signed start: γ
        for the successors of each demonstrated step, from Q, and −1 for its own state, from V.
        """
        mdp, gamma, counts = self.planner.mdp, self.planner.gamma, self.counts
        live = ~mdp.terminal
        if counts.ndim == 2:
            start = gamma * (counts.ravel() @ mdp.transitions) - counts.sum(axis=1)
            states = accumulate(gamma * state_chain(mdp.transitions, plan.policy, mdp.terminal).T, start)
            return (counts + (states * live)[:, None] * plan.policy) / self.planner.temperature

        total, arrivals = np.zeros(mdp.rewards.shape), np.zeros(mdp.n_states)
        for step_counts, policy in zip(counts, plan.policy, strict=True):
            step = step_counts + ((arrivals - step_counts.sum(axis=1)) * live)[:, None] * policy
            total += step
            arrivals = gamma * (step.ravel() @ mdp.transitions)
        return total / self.planner.temperature


def count_steps(
    mdp: TabularMDP, demonstrations: Iterable[ArrayLike], log_prior: np.ndarray | None, horizon: int | None
) -> np.ndarray:
    """How often each pair was demonstrated: (S, A), or (T, S, A) with a horizon."""
    counts = np.zeros((horizon or 1, *mdp.rewards.shape))
    for index, episode in enumerate(demonstrations):
        steps = as_floats(f"demonstration {index}", episode)
        if not steps.size:
            continue
        if steps.ndim != 2 or steps.shape[1] != 2:
            raise ValueError(
                f"demonstration {index} must be a sequence of (state, action) pairs, got shape {steps.shape}"
            )
        if horizon is not None and len(steps) > horizon:
            raise ValueError(f"demonstration {index} has {len(steps)} steps, more than the horizon of {horizon}")
        known = ((steps >= 0) & (steps < mdp.rewards.shape) & (steps == steps.round())).all(axis=1)
        _refuse(
            ~known, steps, index, f"the MDP has states 0 to {mdp.n_states - 1} and actions 0 to {mdp.n_actions - 1}"
        )
        states, actions = steps.astype(int).T
        _refuse(mdp.terminal[states], steps, index, "that state is terminal, so no action is taken there")
        if log_prior is not None:
            _refuse(log_prior[states, actions] == -np.inf, steps, index, "the prior forbids that action")
        times = np.zeros_like(states) if horizon is None else np.arange(len(steps))
        np.add.at(counts, (times, states, actions), 1)
    if not counts.any():
        raise ValueError("demonstrations must hold at least one (state, action) pair")
    return counts[0] if horizon is None else counts


def _refuse(bad: np.ndarray, steps: np.ndarray, index: int, reason: str) -> None:
    if bad.any():
        state, action = steps[bad.argmax()]
        raise ValueError(
            f"demonstration {index}, step {bad.argmax()} has state {state:.12g}, action {action:g}: {reason}"
        )


def _design(mdp: TabularMDP, features: ArrayLike | None, gamma: float) -> tuple[LinearOperator, np.ndarray]:
    """The linear map from k weights to S·A rewards, and the largest magnitude of each feature."""
    own_state = sparse.kron(sparse.eye_array(mdp.n_states), np.ones((mdp.n_actions, 1)))
    payments = aslinearoperator(sparse.csr_array(own_state + gamma * mdp.transitions * mdp.terminal))
    if features is None:
        return payments, np.ones(mdp.n_states)

    table = as_floats("features", features)
    if table.shape[:-1] not in (mdp.rewards.shape, (mdp.n_states,)) or not table.size:
        raise ValueError(
            f"features must have shape ({mdp.n_states}, k) or ({mdp.n_states}, {mdp.n_actions}, k), got {table.shape}"
        )
    check_finite("features", table, ("state", "feature") if table.ndim == 2 else ("state", "action", "feature"))
    flat = table.reshape(-1, table.shape[-1])
    sizes = np.abs(flat).max(axis=0)
    design = payments @ aslinearoperator(flat) if table.ndim == 2 else aslinearoperator(flat)
    return design, np.where(sizes > 0, sizes, 1)
