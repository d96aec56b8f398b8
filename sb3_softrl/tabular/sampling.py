"""Random episodes of a tabular MDP, all drawn at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_softrl.common.rules import integer
from sb3_softrl.tabular._policies import Model, as_policy, safe_log
from sb3_softrl.tabular._segments import draw, segment_members
from sb3_softrl.tabular.mdp import TabularMDP


@dataclass(frozen=True, eq=False)
class Trajectories:
    """n trajectories of at most T steps. One that ends early stays in its terminal state, with action -1."""

    states: np.ndarray
    """(n, T + 1), with the state after the last action."""
    actions: np.ndarray
    """(n, T)."""
    rewards: np.ndarray
    """(n, T), 0 after the end."""

    @property
    def lengths(self) -> np.ndarray:
        """The number of actions in each, (n,)."""
        return (self.actions >= 0).sum(axis=1)

    @property
    def episodes(self) -> list[np.ndarray]:
        """Each as a (length, 2) array of (state, action) pairs, the form that `fit_reward` takes."""
        pairs = np.stack([self.states[:, :-1], self.actions], axis=-1)
        return [steps[:length] for steps, length in zip(pairs, self.lengths, strict=True)]


def sample_trajectories(
    mdp: TabularMDP,
    policy: ArrayLike | Model,
    n: int,
    horizon: int | None = None,
    *,
    seed: int | np.random.Generator | None = None,
) -> Trajectories:
    """Run a policy under the MDP's own dynamics.

    :param mdp: The problem.
    :param policy: A trained model, or probabilities: (S, A), or (T, S, A), which sets the horizon.
    :param n: The number of trajectories.
    :param horizon: The most steps in each. An (S, A) policy needs it.
    :param seed: A seed or a NumPy generator.
    """
    policy, horizon = as_policy(mdp, policy, horizon)
    if horizon is None:
        raise ValueError("give a horizon, the most steps that a trajectory may take")
    return roll_out(mdp, mdp.initial, policy, n, seed, tilt=lambda t, outcomes: 0.0)


def roll_out(
    mdp: TabularMDP,
    initial: np.ndarray,
    policy: np.ndarray,
    n: int,
    seed: int | np.random.Generator | None,
    tilt: Callable[[int, np.ndarray], np.ndarray | float],
) -> Trajectories:
    """Follow a (T, S, A) policy, with the odds of each outcome at step t multiplied by ``exp(tilt(t, outcomes))``."""
    n = integer(1)("n", n)
    rng = np.random.default_rng(seed)
    horizon = len(policy)
    states, actions, rewards = np.empty((n, horizon + 1), int), np.full((n, horizon), -1), np.zeros((n, horizon))
    states[:, 0] = rng.choice(mdp.n_states, size=n, p=initial)
    for t in range(horizon):
        states[:, t + 1] = states[:, t]
        running = np.flatnonzero(~mdp.terminal[states[:, t]])
        if not len(running):
            continue
        current = states[running, t]
        actions[running, t] = draw(safe_log(policy[t, current]), rng)
        candidates, real = segment_members(mdp.offsets, current * mdp.n_actions + actions[running, t])
        log_weights = np.log(mdp.outcomes.probabilities[candidates]) + tilt(t, candidates)
        chosen = candidates[np.arange(len(running)), draw(np.where(real, log_weights, -np.inf), rng)]
        states[running, t + 1] = mdp.outcomes.next_states[chosen]
        rewards[running, t] = mdp.outcomes.rewards[chosen]
    return Trajectories(states, actions, rewards)
