"""Exploration that holds a random action for a heavy-tailed time: εz-greedy (Dabney et al. 2021)."""

from typing import Any

import numpy as np

# A hold lasts n steps with a probability proportional to 1/n², up to this many. That gives this mean.
_LONGEST, _MEAN = 100, 3.76


def with_holds(
    holds: list[list[Any]], actions: np.ndarray, share: float, agent: Any, log_prior: Any, rng: np.random.Generator
) -> np.ndarray:
    """The actions, with a held one wherever an env has one. A hold ends early if its action is forbidden.

    :param holds: For each env, the steps that are left and the action, or nothing. They are brought up to date.
    :param share: Of all steps, the share that is to be in a hold.
    """
    chance = share / (share + _MEAN * (1 - share))
    for env, hold in enumerate(holds):
        row = log_prior[min(env, len(log_prior) - 1)][None]
        if not hold and rng.random() < chance:
            hold[:] = min(int(rng.zipf(2)), _LONGEST), agent.any_allowed(row, 1, rng)[0].tolist()
        if hold and row.min() == -np.inf and row[0, agent.family.columns(np.array(hold[1:]))].min() == -np.inf:
            hold.clear()
        if hold:
            actions[env] = hold[1]
            hold[:] = (hold[0] - 1, hold[1]) if hold[0] > 1 else ()
    return actions
