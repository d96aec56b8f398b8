"""Control as inference: the exact posterior over trajectories, given that every step was optimal."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from sb3_softrl.common.rules import POSITIVE, integer
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy
from sb3_softrl.tabular._checks import as_floats
from sb3_softrl.tabular._policies import PriorLike, as_log_prior, safe_log
from sb3_softrl.tabular._segments import segment_logsumexp
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.sampling import Trajectories, roll_out


@dataclass(frozen=True, eq=False)
class Posterior:
    """The messages of `infer`. Time comes first, and runs from 0 to T − 1."""

    log_backward_q: np.ndarray
    """``log βₜ(s, a) = log p(Oₜ, …, O_{T−1} | s, a)``, (T, S, A). Times τ, it is the optimistic Q."""
    log_backward_v: np.ndarray
    """``log βₜ(s)``, (T, S)."""
    log_forward: np.ndarray
    """``log αₜ(s) = log p(sₜ | O₀, …, Oₜ₋₁)``, (T, S). It is ``-inf`` exactly where a state cannot be reached."""
    policy: np.ndarray
    """``p(aₜ | sₜ, O)``, (T, S, A); uniform at terminal states."""
    marginals: np.ndarray
    """``p(sₜ | O) ∝ αₜ(s)·βₜ(s)``, (T, S)."""
    log_evidence: float
    """``log E exp(Σ r/τ)`` under the prior and the dynamics. It is ``log p(O)`` if no reward is positive."""
    mdp: TabularMDP = field(repr=False)
    temperature: float
    _log_prior: Any = field(default=None, repr=False)

    @property
    def forward(self) -> np.ndarray:
        """``αₜ(s)``, (T, S). Each row sums to 1."""
        return np.exp(self.log_forward)

    def log_prob(self, trajectory: Trajectories | ArrayLike) -> Any:
        """``log p(trajectory | O)``, which is ``-inf`` for an impossible one.

        :param trajectory: At most T (state, action) pairs from the start; what follows them is summed out. Or
            `Trajectories`, for an (n,) array in which the state after the last action counts too.
        """
        if isinstance(trajectory, Trajectories):
            rows = zip(trajectory.episodes, trajectory.states, strict=True)
            return np.array([self._log_prob(steps, states[len(steps)]) for steps, states in rows])
        return self._log_prob(trajectory, None)

    def _log_prob(self, trajectory: ArrayLike, final: int | None) -> float:
        mdp, steps, horizon = self.mdp, as_floats("trajectory", trajectory), len(self.policy)
        if steps.ndim != 2 or steps.shape[1] != 2 or not (final is None) <= len(steps) <= horizon:
            raise ValueError(f"trajectory must be 1 to {horizon} (state, action) pairs, got shape {steps.shape}")
        if not ((steps >= 0) & (steps < mdp.rewards.shape) & (steps % 1 == 0)).all():
            raise ValueError(
                f"trajectory must have states 0 to {mdp.n_states - 1} and actions 0 to {mdp.n_actions - 1}"
            )
        states, actions = steps.astype(int).T
        if mdp.terminal[states].any():
            return -np.inf
        path = states if final is None else np.append(states, final)
        total = self.log_forward[0, path[0]] + self._log_prior[states, actions].sum() - self.log_evidence
        for pair, next_state in zip(states * mdp.n_actions + actions, path[1:], strict=False):
            _, arrivals, chances, rewards = (one[mdp.offsets[pair] : mdp.offsets[pair + 1]] for one in mdp.outcomes)
            total += logsumexp(np.where(arrivals == next_state, np.log(chances) + rewards / self.temperature, -np.inf))
        if final is None:
            return float(total + self.log_backward_q[len(steps) - 1, states[-1], actions[-1]])
        return float(total + (self.log_backward_v[len(steps), final] if len(steps) < horizon else 0))

    def sample(self, n: int, *, seed: int | np.random.Generator | None = None) -> Trajectories:
        """Draw trajectories from the posterior.

        Conditioning changes the start and the dynamics as well as the policy, so these trajectories are luckier than
        those of running ``policy`` in the MDP.

        :param n: The number of trajectories.
        :param seed: A seed or a NumPy generator.
        """
        outcomes = self.mdp.outcomes

        def luck(t: int, candidates: np.ndarray) -> np.ndarray:
            # p(s'|s, a, O) ∝ p(s'|s, a)·exp(r/τ)·βₜ₊₁(s')
            future = self.log_backward_v[t + 1, outcomes.next_states[candidates]] if t + 1 < len(self.policy) else 0
            return outcomes.rewards[candidates] / self.temperature + future

        return roll_out(self.mdp, self.marginals[0], self.policy, n, seed, luck)


def infer(mdp: TabularMDP, horizon: int, temperature: float = 1.0, prior: PriorLike = "uniform") -> Posterior:
    """Condition on ``Oₜ = 1`` at every step, where ``p(Oₜ = 1 | s, a, s') ∝ exp(r/τ)``.

    The posterior is optimistic: its backup is ``Q = τ·log E exp((r + V')/τ)``, as if the agent chose its luck. For a
    policy to act on under random dynamics, use `soft_value_iteration`.

    :param mdp: The problem. Once an episode has ended, its remaining steps have weight 1.
    :param horizon: T, the number of steps.
    :param temperature: τ > 0.
    :param prior: The distribution of actions before conditioning, as in `soft_value_iteration`.
    """
    horizon = integer(1)("horizon", horizon)
    POSITIVE("temperature", temperature)
    log_prior = as_log_prior(mdp, prior)
    if log_prior is None:
        log_prior = np.zeros(mdp.rewards.shape, order="F")
    # A terminal state's A self-loops must weigh 1 in all, even under the counting measure.
    log_prior[mdp.terminal] = -np.log(mdp.n_actions)
    # log[p(s'|s, a)·p(O|s, a, s')] for each outcome
    log_weights = np.log(mdp.outcomes.probabilities) + mdp.outcomes.rewards / temperature

    log_q, log_v, policy = _backward(mdp, log_weights, log_prior, horizon)
    log_forward = _forward(mdp, log_weights, log_prior, horizon)
    marginals = np.empty_like(log_v)
    for t in range(horizon):
        marginals[t] = softmax(log_forward[t] + log_v[t])
    log_evidence = float(logsumexp(log_forward[0] + log_v[0]))
    return Posterior(log_q, log_v, log_forward, policy, marginals, log_evidence, mdp, temperature, log_prior)


def _backward(
    mdp: TabularMDP, log_weights: np.ndarray, log_prior: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``βₜ(s, a) = E_s'[p(O|s, a, s')·βₜ₊₁(s')]``, ``βₜ(s) = E_prior[βₜ(s, a)]``, and ``prior·βₜ(s, a)/βₜ(s)``."""
    shape = mdp.rewards.shape
    log_q, policy, log_v = np.empty((horizon, *shape)), np.empty((horizon, *shape)), np.zeros((horizon + 1, shape[0]))
    for t in reversed(range(horizon)):
        terms = log_weights + log_v[t + 1, mdp.outcomes.next_states]
        log_q[t] = segment_logsumexp(terms, mdp.outcomes.pairs, mdp.rewards.size).reshape(shape)
        by_column = np.asfortranarray(log_q[t])
        log_v[t] = np.where(mdp.terminal, 0, soft_maximum(by_column, 1.0, log_prior))
        policy[t] = soft_policy(by_column, 1.0, log_prior)
    return log_q, log_v[:-1], policy


def _forward(mdp: TabularMDP, log_weights: np.ndarray, log_prior: np.ndarray, horizon: int) -> np.ndarray:
    """``αₜ₊₁(s') ∝ Σ αₜ(s)·prior(a|s)·p(s'|s, a)·p(O|s, a, s')``, normalised over s' alone."""
    states = mdp.outcomes.pairs // mdp.n_actions
    log_steps = log_weights + log_prior.ravel()[mdp.outcomes.pairs]
    log_forward = np.empty((horizon, mdp.n_states))
    log_forward[0] = safe_log(mdp.initial)
    for t in range(1, horizon):
        arrivals = segment_logsumexp(log_forward[t - 1, states] + log_steps, mdp.outcomes.next_states, mdp.n_states)
        log_forward[t] = arrivals - logsumexp(arrivals)
    return log_forward
