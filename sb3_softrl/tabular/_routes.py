"""Soft-optimal policies at γ = 1 and τ = 1, for episodes that go on until they end."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import SuperLU, splu

from sb3_softrl.estimators.soft_maximum import soft_maximum
from sb3_softrl.tabular._chains import TOLERANCE, ConvergenceError, reachable, state_chain
from sb3_softrl.tabular._policies import safe_log
from sb3_softrl.tabular.mdp import TabularMDP

# exp(V) counts as 0 below the first. A state's policy is exact above the second, where what was lost cannot matter.
_ZERO, _EXACT = 1e-290, 1e-260
# An episode that is expected to take more steps than this does not end.
_MOST_STEPS = 1e9
_UNBOUNDED = (
    "at gamma=1 these rewards have unbounded values: going round a loop gains more, entropy included, than it costs"
)


class Solution(NamedTuple):
    """The soft-optimal policy for one reward and one goal."""

    log_policy: np.ndarray
    """(S, A), or (T, S, A). It is ``-inf`` throughout a state that is terminal, or that has no way to end."""
    ahead: Callable[[np.ndarray], np.ndarray]
    """From (S, k) to ``Σₜ (γP)ᵗ`` times it, where P is the policy's chain. It is not used with a horizon."""
    behind: Callable[[np.ndarray], np.ndarray]
    """The same for (S,) and the transposed chain."""


def factor(matrix: sparse.sparray) -> SuperLU:
    """Of ``I − matrix``. With pivots on the diagonal no terms cancel, so a solution's tiny entries are exact too."""
    system = (sparse.eye_array(matrix.shape[0]) - matrix).tocsc()
    return splu(system, diag_pivot_thresh=0, relax=1, options={"SymmetricMode": True})


class Network:
    """With deterministic moves ``z = exp(V)`` solves ``z = M·z``, with ``z = 1`` where the episode ends.

    A goal changes one row of that system, so one factorisation serves all (Fosgerau, Frejinger and Karlström 2013).

    :param logits: ``r + log prior``, (S, A).
    """

    def __init__(self, mdp: TabularMDP, logits: np.ndarray) -> None:
        self._terminal, self._logits = mdp.terminal, np.where(mdp.terminal[:, None], -np.inf, logits)
        self._next = mdp.transitions.indices.reshape(logits.shape)
        self._lu: SuperLU | None = None
        with np.errstate(over="ignore"):
            moves = state_chain(mdp.transitions, np.exp(self._logits), mdp.terminal)
        # A dead end, whose moves all stay there, must not make the system singular.
        leads_on = (self._next != np.arange(mdp.n_states)[:, None]) & (self._logits > -np.inf)
        with suppress(RuntimeError):
            self._lu = factor(moves * leads_on.any(axis=1)[:, None])
            self._to_terminal = self._lu.solve(mdp.terminal.astype(float))

    def solve(self, goal: int, needed: np.ndarray | None) -> Solution | None:
        """``None`` if floating point cannot hold z in the ``needed`` states, which by default are all."""
        if (lu := self._lu) is None:
            return None
        is_goal = np.arange(len(self._terminal)) == goal
        column = lu.solve(is_goal.astype(float))
        if not (np.isfinite(column).all() and 1e-6 < abs(column[goal]) < 1e6 and abs(self._to_terminal[goal]) < 1e3):
            return None
        column /= column[goal]
        z = self._to_terminal + column * (1 - self._to_terminal[goal])
        if z.min() < -_ZERO:
            raise ConvergenceError(_UNBOUNDED)
        z[z < _ZERO] = 0
        v, live = safe_log(z), (z > 0) & ~self._terminal & ~is_goal
        q = self._logits + v[self._next]
        if needed is None:
            needed = (q > -np.inf).any(axis=1) & ~is_goal
        if not ((z[needed] > _EXACT).all() and z.max() < 1 / _EXACT):
            return None
        inverse = np.divide(1, z, out=np.zeros(len(z)), where=live)

        # The chain is diag(1/z)·M·diag(z), without the goal's row.
        def ahead(source: np.ndarray) -> np.ndarray:
            total = lu.solve(source * z[:, None])
            return (total - np.outer(column, total[goal])) * inverse[:, None]

        def behind(source: np.ndarray) -> np.ndarray:
            source = source * inverse
            return lu.solve(source - is_goal * (column @ source), "T") * z * live

        return Solution(q - np.where(live, v, np.inf)[:, None], ahead, behind)


def solve_by_iteration(mdp: TabularMDP, logits: np.ndarray) -> Solution:
    """Soft policy iteration, for any moves. An action after which the episode may never end is not taken."""
    allowed, policy = _ways_to_end(mdp, logits > -np.inf)
    live = np.asarray(allowed.any(axis=1))
    earned = np.where(allowed, logits, 0)
    source, v = (policy * earned).sum(axis=1), np.zeros(mdp.n_states)
    for _ in range(100):
        try:
            lu = factor(state_chain(mdp.transitions, policy, ~live))
        except RuntimeError:
            break
        change, durations = lu.solve(np.column_stack([source, live])).T
        if not ((durations > -1) & (durations < _MOST_STEPS)).all():
            break
        v = v + change
        q = np.where(allowed, earned + (mdp.transitions @ v).reshape(logits.shape), -np.inf)
        improved = np.zeros(mdp.n_states)
        improved[live] = soft_maximum(q[live], 1.0)
        log_policy = q - improved[:, None]
        if np.abs(change).max() <= 1000 * TOLERANCE * (1 + np.abs(v).max()) and np.abs(improved - v).max() < 1e-9:
            return Solution(log_policy, lu.solve, partial(lu.solve, trans="T"))
        source, policy = improved - v, np.exp(log_policy)
    raise ConvergenceError(_UNBOUNDED)


def _ways_to_end(mdp: TabularMDP, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The actions after which the episode can be sure to end, and a deterministic policy that does end it."""
    moves, allowed = mdp.transitions, allowed & ~mdp.terminal[:, None]
    while True:
        backwards = state_chain(moves, allowed.astype(float), mdp.terminal).T
        risky = allowed & (moves @ ~reachable(backwards, mdp.terminal) > 0).reshape(allowed.shape)
        if not risky.any():
            break
        allowed = allowed & ~risky
    distance = dijkstra(backwards > 0, indices=np.flatnonzero(mdp.terminal), unweighted=True, min_only=True)
    nearest = np.minimum.reduceat(distance[moves.indices], moves.indptr[:-1]).reshape(allowed.shape)
    closer = allowed & (nearest < distance[:, None])
    best = np.where(closer, (moves @ distance).reshape(allowed.shape), np.inf).argmin(axis=1)
    return allowed, np.eye(mdp.n_actions)[best] * closer
