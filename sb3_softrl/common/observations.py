"""Batches of observations, which are arrays or dicts of arrays, and spaces that do not count from 0."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

# An array, or a dict of arrays, whose first axis is the batch.
Observations = Any


def map_arrays(function: Callable[..., Any], *batches: Observations) -> Observations:
    """Apply ``function`` to the arrays, or to those under each key in turn."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def arrays_of(batch: Observations) -> list[np.ndarray]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def select_rows(batch: Observations, index: np.ndarray | slice) -> Observations:
    return {key: array[index] for key, array in batch.items()} if isinstance(batch, dict) else batch[index]


def zero_based(space: spaces.Space) -> spaces.Space:
    """The same space with every ``start`` at 0, which is what SB3's networks assume."""
    if start_of(space) is None:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, zero_based(part)) for key, part in space.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(space.n)  # type: ignore[attr-defined]


def start_of(space: spaces.Space) -> Any:
    """What to subtract from an element of the space to count from 0; ``None`` if there is nothing."""
    if isinstance(space, spaces.Dict):
        starts = {key: start_of(part) for key, part in space.items()}
        if all(start is None for start in starts.values()):
            return None
        return {key: 0 if start is None else start for key, start in starts.items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return np.asarray(space.start, np.int64)
    return None
