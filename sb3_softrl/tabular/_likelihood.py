"""The likelihood of demonstrated actions under a soft-optimal policy, and its first two derivatives."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_softrl.tabular._chains import accumulate, state_chain
from sb3_softrl.tabular.planning import Plan, Planner


class Information(NamedTuple):
    """Three (k, k) estimates of what the demonstrations say about k weights, where g is ``∇log π(a|s)``."""

    observed: np.ndarray  # minus the Hessian
    outer_product: np.ndarray  # Σ g·gᵀ over the demonstrated steps
    expected: np.ndarray  # the same, with π's actions in the demonstrated states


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
        """``∂L/∂r``, (S, A)."""
        return sum(self._flows(plan)) / self.planner.temperature  # type: ignore[return-value]

    def _flows(self, plan: Plan) -> Iterator[np.ndarray]:
        """``τ·∂L/∂r`` for each step of a finite horizon, or once.

        ``∂V(s)/∂r`` is the occupancy of π started in s. So ``τ·∂L/∂r`` is N plus the occupancy of a signed start: γ
        for the successors of each demonstrated step, from Q, and −1 for its own state, from V.
        """
        mdp, gamma, counts = self.planner.mdp, self.planner.gamma, self.counts
        live = ~mdp.terminal
        if counts.ndim == 2:
            start = gamma * (counts.ravel() @ mdp.transitions) - counts.sum(axis=1)
            states = accumulate(gamma * state_chain(mdp.transitions, plan.policy, mdp.terminal).T, start)
            yield counts + (states * live)[:, None] * plan.policy
            return
        arrivals = np.zeros(mdp.n_states)
        for step_counts, policy in zip(counts, plan.policy, strict=True):
            step = step_counts + ((arrivals - step_counts.sum(axis=1)) * live)[:, None] * policy
            yield step
            arrivals = gamma * (step.ravel() @ mdp.transitions)

    def information(self, plan: Plan, features: np.ndarray) -> Information:
        """For the reward ``features·w``, where ``features`` is (S, A, k).

        ``∇²V(s) = E_π ∇²Q + τ·E_π g·gᵀ``, so the Hessian of L weighs ``g·gᵀ`` by the same signed occupancy.
        """
        mdp, gamma = self.planner.mdp, self.planner.gamma
        live, shape = ~mdp.terminal[:, None], (-1, *mdp.rewards.shape)
        slopes, totals = np.zeros((mdp.n_states, features.shape[2])), np.zeros((3, *[features.shape[2]] * 2))
        if self.counts.ndim == 2:
            chain = state_chain(mdp.transitions, plan.policy, mdp.terminal)
            slopes = accumulate(gamma * chain, np.einsum("sa,sak->sk", plan.policy, features) * live)
        steps = zip(self.counts.reshape(shape), plan.policy.reshape(shape), self._flows(plan), strict=True)
        for counts, policy, flow in reversed(list(steps)):
            of_q = features + gamma * (mdp.transitions @ slopes).reshape(features.shape)
            slopes = np.einsum("sa,sak->sk", policy, of_q) * live
            scores = (of_q - slopes[:, None]).reshape(counts.size, -1) / self.planner.temperature
            for total, weights in zip(
                totals, (counts - flow, counts, counts.sum(axis=1)[:, None] * policy), strict=True
            ):
                total += (scores.T * weights.ravel()) @ scores
        return Information(*totals)
