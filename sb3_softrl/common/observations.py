"""Batches of observations, which are arrays or dicts of arrays, and spaces that do not count from 0."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.arrays import astype, like

# An array, or a dict of arrays, whose first axis is the batch.
Observations = Any


def map_arrays(function: Callable[..., Any], *batches: Observations) -> Observations:
    """Apply ``function`` to the arrays, or to those under each key in turn."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def arrays_of(batch: Observations) -> list[np.ndarray]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def count_rows(batch: Observations) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def select_rows(batch: Observations, index: np.ndarray | slice | int) -> Observations:
    if isinstance(batch, dict):
        return {key: select_rows(array, index) for key, array in batch.items()}
    taken = type(batch) is type(index) is np.ndarray and index.dtype.kind == "i"
    return batch.take(index, axis=0) if taken else batch[index]  # `take` is several times quicker.


def as_batch(observation: Any) -> Observations:
    """One env's observation as a batch of one."""
    return map_arrays(lambda part: np.asarray(part)[None], observation)


def in_shape_of(space: Any, batch: Observations) -> Observations:
    """A buffer's rows as the env gives them: SB3 stores a Discrete observation as a vector of one."""
    if isinstance(space, spaces.Dict):
        return {key: in_shape_of(space[key], part) for key, part in batch.items()}
    return batch.reshape(-1, *space.shape)


def network_space(space: Any) -> spaces.Space:
    """The same space as SB3's networks need it: in int64 from 0 if discrete, and a scalar Box as a vector of one."""
    if isinstance(space, spaces.Dict):
        parts = [(key, network_space(part)) for key, part in space.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
    if not hasattr(space, "start") or (space.dtype == np.int64 and not np.any(space.start)):
        return space
    return (
        spaces.MultiDiscrete(space.nvec) if isinstance(space, spaces.MultiDiscrete) else spaces.Discrete(int(space.n))
    )


def for_network(space: Any, batch: Observations) -> Observations:
    """Observations of ``space`` as elements of :func:`network_space`."""
    if isinstance(space, spaces.Dict):
        return {key: for_network(space[key], part) for key, part in batch.items()}
    if isinstance(space, spaces.Box) and not space.shape:
        return batch.reshape(-1, 1)
    if not (hasattr(space, "start") and space.start.any()):
        return batch
    return astype(batch, np.int64) - like(batch, np.array(space.start, np.int64, ndmin=1))


def with_scalars_as_vectors(space: Any, observation: Any) -> Any:
    """What a caller passed for ``space``, one observation or a batch, in the shapes of :func:`network_space`."""
    if isinstance(space, spaces.Dict) and isinstance(observation, dict):
        return {key: with_scalars_as_vectors(space.get(key), part) for key, part in observation.items()}
    return np.asarray(observation)[..., None] if isinstance(space, spaces.Box) and not space.shape else observation
