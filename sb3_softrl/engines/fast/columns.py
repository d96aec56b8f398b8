"""Observations as rows of float32 numbers, in which the kernels one-hot encode the discrete ones."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_softrl.common.observations import Observations, for_network, network_space


def plain(array: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
    """The array as a kernel takes it, which seldom needs a copy."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.writeable else array.copy()


class Columns:
    """Together with the kernels, what SB3's preprocessing and its flattening extractors do."""

    def __init__(self, policy: Any, space: Any) -> None:
        self._keys = list(policy.observation_space) if isinstance(space, spaces.Dict) else None
        parts = [space] if self._keys is None else [space[key] for key in self._keys]
        #: For each column, the size of its one-hot code, or 0 for a number.
        self.categories = np.concatenate([_categories(part) for part in parts], dtype=np.int64)
        self._shifted = None if network_space(space) is space else space
        self._image = policy.normalize_images and is_image_space(space)

    def of(self, observations: Observations) -> np.ndarray:
        if self._shifted is not None:
            observations = for_network(self._shifted, observations)
        if self._keys is not None:
            parts = [observations[key] for key in self._keys]
            observations = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float32)
        elif observations.ndim != 2:
            observations = observations.reshape(len(observations), -1)
        columns = plain(observations)
        return columns / 255 if self._image else columns


def _categories(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return np.zeros(np.prod(space.shape, dtype=int), int)
