"""A rule: a function from one observation to an action, where other functions map a batch to probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.observations import Observations, arrays_of, map_arrays, select_rows
from sb3_softrl.datasets.members import as_members, choices_of, columns_of


def is_rule(policy: Any, space: spaces.Space, observations: Observations) -> bool:
    """Only a call can tell the two kinds of function apart."""
    if not callable(policy) or isinstance(space, spaces.Box):
        return callable(policy)
    try:
        result = policy(map_arrays(np.array, observations))
    except (IndexError, KeyError, TypeError, ValueError):  # It is asked again, for one observation.
        return True
    return tuple(np.shape(result)) != (len(arrays_of(observations)[0]), choices_of(space).sum())


def by_rule(rule: Callable[..., Any], space: Any, observations: Observations) -> np.ndarray:
    copies, n_rows = map_arrays(np.array, observations), len(arrays_of(observations)[0])
    actions = np.array([rule(select_rows(copies, row)) for row in range(n_rows)])
    if actions[0].size != np.prod(space.shape):
        raise ValueError(
            f"The function in policy must map one observation to an action of {space}, or a batch of observations to a "
            f"row of probabilities for each; for one observation it gave {actions[0].tolist()}"
        )
    return as_members("the function's actions", space, actions.reshape(-1, *space.shape), n_rows, bounded=True)


def as_probabilities(rule: Callable[..., Any], space: spaces.Space) -> Callable[[Observations], np.ndarray]:
    """For a rule that draws nothing at random."""

    def probabilities(observations: Observations) -> np.ndarray:
        columns = columns_of(space, by_rule(rule, space, observations))
        certain = np.zeros((len(columns), choices_of(space).sum()))
        np.put_along_axis(certain, columns, 1, axis=1)
        return certain

    return probabilities
