"""The likelihood of demonstrated actions under a soft-optimal policy, and its first two derivatives."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_softrl.tabular._chooser import Chooser
from sb3_softrl.tabular._demonstrations import Steps
from sb3_softrl.tabular._routes import Solution


class Choices:
    """The m distinct choices among the steps. A choice is a goal, a time if there is a horizon, a state and an action.

    :param groups: A label for each step, by default its episode.
    """

    def __init__(self, steps: Steps, timed: bool, groups: np.ndarray | None = None) -> None:
        columns = steps.goals + 1, steps.times * timed, steps.states, steps.actions
        shape = tuple(column.max() + 1 for column in columns)
        codes, which = np.unique(np.ravel_multi_index(columns, shape), return_inverse=True)
        goals, self.times, self.states, self.actions = np.unravel_index(codes, shape)
        self.goals, firsts = np.unique(goals - 1, return_index=True)
        #: The choices of each goal.
        self.parts = np.split(np.arange(len(codes)), firsts[1:])
        self.groups, rows = np.unique(steps.episodes if groups is None else groups, return_inverse=True)
        #: How often each group made each choice, (G, m).
        self.counts = sparse.csr_array((np.ones(len(which)), (rows, which)))


class Derivatives(NamedTuple):
    """Of ``L = Σ N·log π(a|s)``, in k weights."""

    scores: np.ndarray
    """``g = ∇log π(a|s)`` for each choice, (m, k)."""
    negative_hessian: np.ndarray
    information: np.ndarray
    """``Σ g·gᵀ`` over the demonstrated states, half with their actions and half with π's.

    It is 0 only along weights that change nothing, or that make the choices certain and right.
    """


class Likelihood:
    """Its methods take the weights, and N, the number of times that each choice counts."""

    def __init__(self, chooser: Chooser, choices: Choices) -> None:
        self.chooser, self.choices = chooser, choices

    def log_probs(self, weights: np.ndarray) -> np.ndarray:
        """Of each choice, (m,)."""
        choices = self.choices
        result = np.concatenate([log_policy[self._index(part)] for part, log_policy, _ in self._solutions(weights)])
        if len(bad := np.flatnonzero(result == -np.inf)):
            raise ValueError(
                f"a demonstration takes action {choices.actions[bad[0]]} in state {choices.states[bad[0]]}, after "
                "which there is no sure way to its goal or to a terminal state. At gamma=1 every episode must end."
            )
        return result

    def gradient(self, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """It costs one solve, however many weights there are."""
        total = sum(
            self._flows(self._table(part, counts, log_policy), np.exp(log_policy), solution).sum(axis=0)
            for part, log_policy, solution in self._solutions(weights)
        )
        return np.ravel(total) @ self.chooser.design

    def derivatives(self, weights: np.ndarray, counts: np.ndarray) -> Derivatives:
        """``∇²V(s) = E_π ∇²Q + E_π g·gᵀ``, so the Hessian weighs ``g·gᵀ`` by the signed occupancy of `_flows`."""
        chooser, choices, features, k = self.chooser, self.choices, self.chooser.features, len(weights)
        result = Derivatives(np.empty((len(counts), k)), np.zeros((k, k)), np.zeros((k, k)))
        for part, log_policy, solution in self._solutions(weights):
            policy, table = np.exp(log_policy), self._table(part, counts, log_policy)
            excess, slopes = table - self._flows(table, policy, solution), np.zeros((len(features), k))
            if chooser.horizon is None:
                slopes = solution.ahead((policy[0, :, None] @ features)[:, 0])
            for t in reversed(range(len(policy))):
                scores = features + (chooser.mdp.transitions @ (chooser.gamma * slopes)).reshape(features.shape)
                slopes = (policy[t, :, None] @ scores)[:, 0]
                scores -= slopes[:, None]
                now = part[choices.times[part] == t]
                result.scores[now] = scores[choices.states[now], choices.actions[now]]
                result.negative_hessian[:] += _squares(scores, excess[t])
                seen = np.unique(choices.states[now])
                taken = table[t, seen]
                result.information[:] += (
                    _squares(scores[seen], taken + taken.sum(axis=1)[:, None] * policy[t, seen]) / 2
                )
        return result

    def _solutions(self, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Solution]]:
        """For each goal: its choices, and its log-policy as (T, S, A), where T is 1 without a horizon."""
        choices, shape = self.choices, self.chooser.mdp.rewards.shape
        solutions = self.chooser.solve(weights, choices.goals, [choices.states[part] for part in choices.parts])
        for part, solution in zip(choices.parts, solutions, strict=True):
            yield part, solution.log_policy.reshape(-1, *shape), solution

    def _index(self, part: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.choices.times[part], self.choices.states[part], self.choices.actions[part]

    def _table(self, part: np.ndarray, counts: np.ndarray, like: np.ndarray) -> np.ndarray:
        table = np.zeros(like.shape)
        table[self._index(part)] = counts[part]
        return table

    def _flows(self, counts: np.ndarray, policy: np.ndarray, solution: Solution) -> np.ndarray:
        """``∂L/∂r``, (T, S, A).

        ``∂V(s)/∂r`` is the occupancy of π started in s. So ``∂L/∂r`` is N plus the occupancy of a signed start: γ for
        the successors of each demonstrated step, from Q, and −1 for its own state, from V.
        """
        moves, gamma = self.chooser.mdp.transitions, self.chooser.gamma
        departures = counts @ np.ones(counts.shape[2])
        if self.chooser.horizon is None:
            return counts + solution.behind(gamma * (counts.ravel() @ moves) - departures[0])[:, None] * policy
        flows, arrivals = counts.copy(), 0.0
        for t, flow in enumerate(flows):
            flow += (arrivals - departures[t])[:, None] * policy[t]
            arrivals = gamma * (flow.ravel() @ moves)
        return flows


def _squares(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``Σ weight·g·gᵀ``."""
    scores = scores.reshape(weights.size, scores.shape[-1])
    return (scores.T * weights.ravel()) @ scores
