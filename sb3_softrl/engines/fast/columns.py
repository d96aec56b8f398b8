"""Observations as rows of float32 numbers, in which the kernels one-hot encode the discrete ones."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_softrl.common.observations import Observations, for_network, network_space


def plain(array: np.ndarray, n_axes: int = 1, dtype: Any = np.float32) -> np.ndarray:
    """The array as a kernel takes it, which seldom needs a copy."""
    array = np.ascontiguousarray(array, dtype)
    if array.ndim != n_axes:
        raise ValueError(f"A field of the batch has the shape {array.shape}, where it should have {n_axes} axes")
    return array


class Columns:
    """Together with the kernels, what SB3's preprocessing and its flattening extractors do."""

    def __init__(self, policy: Any, space: Any) -> None:
        self.keys = list(policy.observation_space) if isinstance(space, spaces.Dict) else None
        parts = [space] if self.keys is None else [space[key] for key in self.keys]
        #: For each column, the size of its one-hot code, or 0 for a number.
        self.categories = np.concatenate([_categories(part) for part in parts], dtype=np.int64)
        self._shifted = None if network_space(space) is space else space
        self._image = policy.normalize_images and is_image_space(space)
        self._ready = not (self.keys or self._shifted is not None or self._image)

    def of(self, observations: Observations) -> np.ndarray:
        if self._ready and observations.ndim == 2:
            return np.ascontiguousarray(observations, np.float32)
        if self._shifted is not None:
            observations = for_network(self._shifted, observations)
        if self.keys is not None:
            parts = [observations[key] for key in self.keys]
            return plain(np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float32), 2)
        columns = plain(observations.reshape(len(observations), -1), 2)
        return columns / np.float32(255) if self._image else columns


def _categories(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return np.zeros(np.prod(space.shape, dtype=int), int)
