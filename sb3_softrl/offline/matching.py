"""Play a policy within the logs: each of its steps is replaced by the nearest logged one, and goes on from there.

This tells which logged steps an estimate rests on (Fonteneau et al. 2013). It needs no probabilities of the logger's,
and its weights, unlike importance weights, are not products over the horizon.
"""

import numpy as np
from scipy import sparse, spatial

from sb3_softrl.estimators.sequential import Episodes

NEIGHBOURS = 4
# Different choices are placed this far apart, so that one stands in for another only if that was never logged.
APART = 1e3


def play_in_logs(
    logged: np.ndarray, wanted: list[np.ndarray], episodes: Episodes, terminated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How often an episode of the policy's is in each step's state, and how often it takes that step, discounted.

    :param logged: Each step's state and action as a point, (n, d).
    :param wanted: The same for each of some samples of the policy's action.
    """
    n, rng = len(logged), np.random.default_rng(0)

    def with_time(points: np.ndarray) -> np.ndarray:  # The noise spreads the matches over equal steps.
        return np.column_stack([points, (episodes.times + rng.random(n)) / episodes.horizon])

    tree, matches = spatial.KDTree(with_time(logged)), []
    for rank, points in enumerate(wanted, 1):
        distances, rows = tree.query(
            with_time(points), [1, rank], eps=0.5
        )  # An exact search is slow far from the logs.
        matches.append(np.where(distances[:, 1] < APART / 2, rows[:, 1], rows[:, 0]))
    entries = np.full(n * len(wanted), 1 / len(wanted)), (np.concatenate(matches), np.tile(np.arange(n), len(wanted)))
    matching = sparse.csr_array(entries, (n, n))

    ends = episodes.last[terminated & (episodes.lengths < episodes.horizon)]
    here, visits = np.zeros((2, n))
    here[episodes.first] = 1 / len(episodes.first)
    for share in episodes.shares_going_on(terminated):
        visits += here
        taken = matching @ here
        going_on = episodes.gamma * share * (taken.sum() - taken[ends].sum())
        taken[episodes.last] = 0  # The other steps stand in for those whose log stops.
        if going_on < 1e-6 or not taken.any():
            break
        here = np.roll(taken, 1) * (going_on / taken.sum())
    return visits, matching @ visits
