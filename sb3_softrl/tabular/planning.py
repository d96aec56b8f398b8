"""Soft optimal control: the backup ``Q = r + γ·E V'``, which the learners approximate."""

from dataclasses import dataclass

import numpy as np

from sb3_softrl.common.rules import FRACTION, NON_NEGATIVE, integer
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy
from sb3_softrl.tabular import _chains
from sb3_softrl.tabular._chains import ConvergenceError, accumulate, reachable, state_chain
from sb3_softrl.tabular._policies import PriorLike, as_log_prior
from sb3_softrl.tabular.mdp import TabularMDP

# At τ = 0, action values this close, relative to their size, are equal but for rounding.
_TIE = 1e-10
# A check for unbounded values costs about as much as ten backups.
_DIVERGENCE_PERIOD = 200


@dataclass(frozen=True, eq=False)
class Plan:
    """A policy and its soft values. With a horizon T, each array has a leading axis of length T."""

    q: np.ndarray
    """(S, A). It leaves out the current step's entropy, and is 0 at terminal states."""
    v: np.ndarray
    """(S,), 0 at terminal states."""
    policy: np.ndarray
    """(S, A), uniform at terminal states."""
    soft_return: float
    """``E Σ γᵗ (r − τ·log(π/prior))`` from the initial distribution."""

    @property
    def advantage(self) -> np.ndarray:
        """``Q − V``, (S, A)."""
        return self.q - self.v[..., None]


def soft_value_iteration(
    mdp: TabularMDP,
    gamma: float = 0.99,
    temperature: float = 1.0,
    prior: PriorLike = None,
    horizon: int | None = None,
    *,
    tolerance: float = _chains.TOLERANCE,
    max_iterations: int = _chains.MAX_ITERATIONS,
) -> Plan:
    """The policy that maximises ``E Σ γᵗ (r − τ·log(π/prior))``, with its values.

    :param mdp: The problem.
    :param gamma: The discount. 1 needs a horizon, or a problem whose total soft reward is bounded.
    :param temperature: τ. At 0 this is ordinary value iteration, and the prior splits ties.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a trained model, or probabilities of shape (A,) or (S, A).
        Booleans of those shapes give plain entropy over the allowed actions.
    :param horizon: The number of steps, or ``None`` for no limit.
    :param tolerance: Stop when a backup moves no value by more than this fraction of the largest one.
    :param max_iterations: The most backups to make when there is no horizon.
    :raises ConvergenceError: If the values are unbounded, or need more iterations.
    """
    FRACTION("gamma", gamma)
    NON_NEGATIVE("temperature", temperature)
    NON_NEGATIVE("tolerance", tolerance)
    max_iterations = integer(1)("max_iterations", max_iterations)
    planner = Planner(mdp, gamma, temperature, as_log_prior(mdp, prior))
    if horizon is not None:
        horizon = integer(1)("horizon", horizon)
        return planner.finite(mdp.rewards, horizon)
    return planner.infinite(mdp.rewards, np.zeros(mdp.n_states), tolerance, max_iterations)


def action_values(mdp: TabularMDP, rewards: np.ndarray, gamma: float, next_v: np.ndarray) -> np.ndarray:
    """``Q = r + γ·E V'``, (S, A)."""
    return rewards + gamma * (mdp.transitions @ next_v).reshape(rewards.shape)


@dataclass(frozen=True, eq=False)
class Planner:
    """The solver behind `soft_value_iteration`. Rewards are an argument, because inverse RL varies them."""

    mdp: TabularMDP
    gamma: float
    temperature: float
    log_prior: np.ndarray | None

    def finite(self, rewards: np.ndarray, horizon: int) -> Plan:
        q, policy = np.empty((horizon, *rewards.shape)), np.empty((horizon, *rewards.shape))
        v = np.zeros((horizon + 1, self.mdp.n_states))
        for t in reversed(range(horizon)):
            q[t], v[t] = self._backup(rewards, v[t + 1])
            policy[t] = self._policy(q[t], v[t])
        return Plan(q, v[:-1], policy, float(self.mdp.initial @ v[0]))

    def infinite(
        self,
        rewards: np.ndarray,
        guess: np.ndarray,
        tolerance: float = _chains.TOLERANCE,
        max_iterations: int = _chains.MAX_ITERATIONS,
    ) -> Plan:
        mdp = self.mdp
        use_newton = self.gamma < 1 and mdp.n_states <= _chains.MAX_FACTORED_STATES
        for iteration in range(1, max_iterations + 1):
            q, v = self._backup(rewards, guess)
            change = v - guess
            if np.abs(change).max() <= tolerance * (np.abs(v).max() + self.temperature):
                break
            if self.gamma == 1 and iteration % _DIVERGENCE_PERIOD == 0:
                self._check_bounded(q, v, change)
            if use_newton:
                # Newton's method on V = backup(V) is soft policy iteration: a few steps, however near γ is to 1.
                chain = state_chain(mdp.transitions, self._policy(q, v), mdp.terminal)
                guess = np.where(mdp.terminal, 0, guess + accumulate(self.gamma * chain, change))
            else:
                guess = v
        else:
            state = np.abs(change).argmax()
            raise ConvergenceError(
                f"the value of state {state} still moved by {change[state]:.3g} after {max_iterations} iterations. "
                + ("At gamma=1 an endless episode can have unbounded reward or entropy. " if self.gamma == 1 else "")
                + "Lower gamma, set a horizon or raise max_iterations."
            )
        plan = Plan(q, v, self._policy(q, v), float(mdp.initial @ v))
        if self.gamma == 1:
            self._check_attained(plan)
        return plan

    def _backup(self, rewards: np.ndarray, next_v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        q = action_values(self.mdp, rewards, self.gamma, next_v)
        # Column-major order makes NumPy's reductions over the short action axis several times faster.
        v = soft_maximum(np.asfortranarray(q), self.temperature, self.log_prior)
        v[self.mdp.terminal] = 0
        return q, v

    def _policy(self, q: np.ndarray, v: np.ndarray) -> np.ndarray:
        if self.temperature == 0:
            q = np.where(np.isclose(q, v[:, None], rtol=_TIE, atol=0), v[:, None], q)
        policy = soft_policy(np.asfortranarray(q), self.temperature, self.log_prior)
        policy[self.mdp.terminal] = 1 / self.mdp.n_actions
        return np.ascontiguousarray(policy)

    def _check_bounded(self, q: np.ndarray, v: np.ndarray, change: np.ndarray) -> None:
        """Without a discount, a change in all of a set of states that is never left repeats for ever.

        A gain needs only one policy that stays in the set. A loss needs every policy to stay.
        """
        mdp, noise = self.mdp, _TIE * (np.abs(v).max() + self.temperature)
        # Leaving out an action of probability p lowers a backup by about τ·p, which is far below the noise.
        greedy = soft_policy(q, self.temperature, self.log_prior) > _TIE / 100
        allowed = np.ones(q.shape) if self.log_prior is None else self.log_prior > -np.inf
        for policy, moving, verb in ((greedy, change > noise, "gain"), (allowed, change < -noise, "lose")):
            if len(
                trapped := np.flatnonzero(~reachable(state_chain(mdp.transitions, policy, mdp.terminal).T, ~moving))
            ):
                raise ConvergenceError(
                    f"at gamma=1 the value of state {trapped[0]} is unbounded: an endless episode goes on to {verb} "
                    f"about {abs(change[trapped[0]]):.3g} a step, entropy included. Lower gamma or set a horizon."
                )

    def _check_attained(self, plan: Plan) -> None:
        """Undiscounted backups can settle on a reward that the policy puts off for ever, to dodge a cost behind it."""
        chain = state_chain(self.mdp.transitions, plan.policy, self.mdp.terminal)
        settled = np.abs(plan.v) <= _TIE * np.abs(plan.v).max()
        if len(stuck := np.flatnonzero(~reachable(chain.T, settled))):
            raise ConvergenceError(
                f"at gamma=1 the policy never ends the episode from state {stuck[0]}, so it does not collect the value "
                f"{plan.v[stuck[0]]:.3g} found there: lower gamma or set a horizon"
            )
