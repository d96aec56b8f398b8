"""Writing into SB3's rollout buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_softrl.common.observations import Observations, map_arrays


def is_stock(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


def write_step(
    buffer: Any,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    starts: np.ndarray,
    estimates: Sequence[np.ndarray] = (),
) -> None:
    """``buffer.add``. The values and log-probabilities may be left out: for all steps at once they cost less."""
    position = buffer.pos
    if isinstance(observations, dict):
        for key, stored in buffer.observations.items():
            stored[position] = observations[key].reshape(stored.shape[1:])
    else:
        buffer.observations[position] = observations if observations.ndim > 1 else observations[:, None]
    buffer.actions[position] = actions if actions.ndim > 1 else actions[:, None]
    buffer.rewards[position] = rewards
    buffer.episode_starts[position] = starts
    if estimates:
        buffer.values[position], buffer.log_probs[position] = estimates
    buffer.pos = position + 1
    buffer.full = buffer.pos == buffer.buffer_size


def resize(buffer: RolloutBuffer, size: int) -> None:
    """Cut or extend every per-step array of a buffer to ``size`` steps."""
    leading = (buffer.buffer_size, buffer.n_envs)

    def resized(array: object) -> object:
        if not isinstance(array, np.ndarray) or array.shape[:2] != leading:
            return array
        if size <= len(array):
            return array[:size]
        return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])

    for name, value in vars(buffer).items():
        if isinstance(value, np.ndarray) or name == "observations":
            setattr(buffer, name, map_arrays(resized, value))
    buffer.buffer_size = size
    buffer.full = buffer.pos == size


def widen_actions(buffer: Any) -> None:
    """In float16, an action would be stored as another than the one that was drawn."""
    if buffer.actions.dtype == np.float16:
        buffer.actions = np.zeros(buffer.actions.shape, np.float32)
