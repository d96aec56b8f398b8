"""Observations as rows of float32 numbers, in which the kernels one-hot encode the discrete ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_softrl.agent.edges import Frame
from sb3_softrl.common.observations import Observations, for_network, network_space

_FLOAT = np.dtype(np.float32)


def plain(array: np.ndarray, n_axes: int = 1, dtype: Any = _FLOAT) -> np.ndarray:
    """The array as a kernel takes it, which seldom needs a copy."""
    array = np.ascontiguousarray(array, dtype)
    if array.ndim != n_axes:
        raise ValueError(f"A field of the batch has the shape {array.shape}, where it should have {n_axes} axes")
    return array


class Columns:
    """Together with the kernels, what SB3's preprocessing and its flattening extractors do."""

    def __init__(self, policy: Any, space: Any, features: Mapping[Any, slice]) -> None:
        self._keys = list(policy.observation_space) if isinstance(space, spaces.Dict) else None
        parts = {None: space} if self._keys is None else {key: space[key] for key in self._keys}
        blocks = {key: _categories(part) for key, part in parts.items()}
        #: For each column, the size of its one-hot code, or 0 for a number.
        self.categories = np.concatenate(list(blocks.values()), dtype=np.int64)
        # For each column, the normaliser's feature that it is, or −1.
        self._features = np.concatenate([np.r_[features.get(key, [-1] * len(one))] for key, one in blocks.items()])
        #: Whether the features' centres are subtracted here, before float32 can round a large one.
        self.centres_itself = not all(np.can_cast(parts[key].dtype, np.float32) for key in features)
        self._centres = np.zeros(len(self.categories))
        self._shifted = None if network_space(space) is space else space
        self._image = policy.normalize_images and is_image_space(space)
        self._ready = not (self._keys or self._shifted is not None or self._image or self.centres_itself)

    def take_units(self, frame: Frame) -> None:
        self._centres = np.append(frame.centre, 0)[self._features][None]

    def of(self, observations: Observations) -> np.ndarray:
        if self._ready and observations.ndim == 2:
            return np.ascontiguousarray(observations, _FLOAT)
        if self._shifted is not None:
            observations = for_network(self._shifted, observations)
        if self._keys is None:
            columns = observations.reshape(len(observations), -1)
        else:
            columns = np.concatenate([(part := observations[key]).reshape(len(part), -1) for key in self._keys], axis=1)
        columns = plain(columns - self._centres if self.centres_itself else columns, 2)
        return columns / np.float32(255) if self._image else columns

    @staticmethod
    def joined(columns: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Each row with its action, or once with each of its actions."""
        actions = actions.reshape(-1, actions.shape[-1])
        return np.concatenate([columns.repeat(len(actions) // len(columns), axis=0), actions], 1, dtype=np.float32)


def _categories(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return np.zeros(np.prod(space.shape, dtype=int), int)
