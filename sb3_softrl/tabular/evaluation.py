"""What a given policy earns, and where it spends its time."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_softrl.common.rules import FRACTION, NON_NEGATIVE
from sb3_softrl.tabular._chains import ConvergenceError, accumulate, reachable, state_chain
from sb3_softrl.tabular._policies import Model, PriorLike, as_log_prior, as_policy, divergence
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Plan, action_values


def soft_policy_evaluation(
    mdp: TabularMDP,
    policy: ArrayLike | Model,
    gamma: float = 0.99,
    temperature: float = 1.0,
    prior: PriorLike = None,
    horizon: int | None = None,
) -> Plan:
    """The soft values of any policy: ``V = E_π[Q − τ·log(π/prior)]`` with ``Q = r + γ·E V'``.

    :param mdp: The problem.
    :param policy: A trained model, or probabilities: (S, A), or (T, S, A), which sets the horizon.
    :param gamma: The discount.
    :param temperature: τ. At 0 these are the ordinary values.
    :param prior: As in `soft_value_iteration`. The policy may not take an action that it forbids.
    :param horizon: The number of steps, or ``None`` for no limit.
    :raises ConvergenceError: If ``gamma`` is 1 and the policy collects soft reward for ever from some state.
    """
    FRACTION("gamma", gamma)
    NON_NEGATIVE("temperature", temperature)
    log_prior = as_log_prior(mdp, prior)
    policy, horizon = as_policy(mdp, policy, horizon)

    if horizon is not None:
        q, v = np.empty(policy.shape), np.zeros((horizon + 1, mdp.n_states))
        for t in reversed(range(horizon)):
            q[t] = action_values(mdp, mdp.rewards, gamma, v[t + 1])
            v[t] = (policy[t] * q[t]).sum(axis=1) - temperature * divergence(mdp, policy[t], log_prior)
        return Plan(q, v[:-1], policy, float(mdp.initial @ v[0]))

    soft_rewards = (policy * mdp.rewards).sum(axis=1) - temperature * divergence(mdp, policy, log_prior)
    chain = state_chain(mdp.transitions, policy, mdp.terminal)
    # A state from which nothing more can be earned is as good as terminal, even if the episode goes on.
    earning = reachable(chain.T, soft_rewards != 0)
    if gamma == 1:
        _check_ends(earning & ~reachable(chain.T, ~earning), "its total soft reward")
    values = accumulate(gamma * chain * earning[:, None], soft_rewards) * earning
    return Plan(action_values(mdp, mdp.rewards, gamma, values), values, policy, float(mdp.initial @ values))


def occupancy(
    mdp: TabularMDP,
    policy: ArrayLike | Model,
    gamma: float = 0.99,
    horizon: int | None = None,
    *,
    per_step: bool = False,
) -> np.ndarray:
    """Expected discounted visits, ``Σₜ γᵗ p(sₜ = s, aₜ = a)``, so that the return is ``(visits * mdp.rewards).sum()``.

    :param mdp: The problem.
    :param policy: A trained model, or probabilities: (S, A), or (T, S, A), which sets the horizon.
    :param gamma: The discount.
    :param horizon: The number of steps, or ``None`` for no limit.
    :param per_step: Keep the terms of the sum apart, as (T, S, A). It needs a horizon.
    :return: (S, A). No action is taken in a terminal state, so its row is 0.
    :raises ConvergenceError: If ``gamma`` is 1 and an episode can go on for ever.
    """
    FRACTION("gamma", gamma)
    policy, horizon = as_policy(mdp, policy, horizon)

    if horizon is not None:
        visits = np.zeros(policy.shape if per_step else (1, *policy.shape[1:]))
        states = mdp.initial
        for t in range(horizon):
            step = (states * ~mdp.terminal)[:, None] * policy[t]
            visits[t if per_step else 0] += step
            states = gamma * (step.ravel() @ mdp.transitions)
        return visits if per_step else visits[0]

    if per_step:
        raise ValueError("per_step=True needs a horizon")
    chain = state_chain(mdp.transitions, policy, mdp.terminal)
    visited = reachable(chain, mdp.initial > 0) & ~mdp.terminal
    if gamma == 1:
        _check_ends(visited & ~reachable(chain.T, mdp.terminal), "the number of visits")
    states = accumulate(gamma * (chain * visited[:, None]).T, mdp.initial)
    return (np.maximum(states, 0) * visited)[:, None] * policy


def _check_ends(endless: np.ndarray, quantity: str) -> None:
    if endless.any():
        raise ConvergenceError(
            f"the policy never ends the episode from state {endless.argmax()}, so at gamma=1 {quantity} has no limit: "
            "lower gamma or set a horizon"
        )
