"""How a demonstrator gets from weights to a policy."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from sb3_softrl.tabular._chains import TOLERANCE, accumulate, state_chain
from sb3_softrl.tabular._demonstrations import NO_GOAL
from sb3_softrl.tabular._routes import Network, Solution, solve_by_iteration
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Planner


@dataclass(frozen=True, eq=False)
class Chooser:
    """It is soft-optimal at τ = 1 for the reward ``design·weights``."""

    mdp: TabularMDP
    gamma: float
    horizon: int | None
    log_prior: np.ndarray | None
    design: Any
    """(S·A, k), dense or sparse."""
    _guesses: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def undiscounted(self) -> bool:
        """Whether some weights have unbounded values."""
        return self.gamma == 1 and self.horizon is None

    @property
    def features(self) -> np.ndarray:
        """(S, A, k)."""
        dense = self.design.toarray() if sparse.issparse(self.design) else self.design
        return dense.reshape(*self.mdp.rewards.shape, -1)

    def towards(self, goal: int) -> TabularMDP:
        """The MDP in which the goal is terminal too. Its own rows stay, since no solver reads them."""
        mdp = copy.copy(self.mdp)
        mdp.terminal = mdp.terminal | (np.arange(mdp.n_states) == goal)
        return mdp

    def solve(
        self, weights: np.ndarray, goals: Iterable[int], needed: list[np.ndarray] | None = None
    ) -> Iterator[Solution]:
        """One solution for each goal. If ``needed`` lists states for each, it may be right only there and beyond.

        :raises ConvergenceError: If the values are unbounded.
        """
        rewards, network = (self.design @ weights).reshape(self.mdp.rewards.shape), None
        logits = rewards if self.log_prior is None else rewards + self.log_prior
        for index, goal in enumerate(goals):
            if not self.undiscounted:
                yield self._plan(rewards, goal)
                continue
            solution = None
            if goal != NO_GOAL and self.mdp.transitions.nnz == rewards.size:
                network = network or Network(self.mdp, logits)
                solution = network.solve(goal, None if needed is None else needed[index])
            yield solution or solve_by_iteration(self.towards(goal), logits)

    def _plan(self, rewards: np.ndarray, goal: int) -> Solution:
        mdp = self.towards(goal)
        planner = Planner(mdp, self.gamma, 1.0, self.log_prior)
        if self.horizon is None:
            plan = planner.infinite(rewards, self._guesses.get(goal, np.zeros(mdp.n_states)), TOLERANCE / 10)
            self._guesses[goal] = plan.v
        else:
            plan = planner.finite(rewards, self.horizon)
        log_policy = plan.advantage if self.log_prior is None else plan.advantage + self.log_prior
        # Large values leave a rounding error in the sum, which the derivatives would multiply by their own size.
        log_policy[..., mdp.terminal, :] = 0
        log_policy -= np.log(np.exp(log_policy).sum(axis=-1, keepdims=True))
        log_policy[..., mdp.terminal, :] = -np.inf

        def total(transposed: bool, source: np.ndarray) -> np.ndarray:
            if not self.gamma:
                return source
            chain = self.gamma * state_chain(mdp.transitions, plan.policy, mdp.terminal)
            return accumulate(chain.T if transposed else chain, source)

        return Solution(log_policy, partial(total, False), partial(total, True))


def as_probabilities(log_policy: np.ndarray) -> np.ndarray:
    """As in a `Plan`, the policy is uniform where no action is taken."""
    policy = np.exp(log_policy)
    policy[~policy.any(axis=-1)] = 1 / policy.shape[-1]
    return policy
