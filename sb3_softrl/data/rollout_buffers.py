"""Writing into SB3's rollout buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_softrl.common.observations import Observations, map_arrays


def is_stock(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


def write_observations(buffer: Any, observations: Observations) -> None:
    """Begin ``buffer.add``. The other fields cost less when they are written for all steps at once."""
    position = buffer.pos
    if isinstance(observations, dict):
        for key, stored in buffer.observations.items():
            stored[position] = observations[key].reshape(stored.shape[1:])
    else:
        buffer.observations[position] = observations if observations.ndim > 1 else observations[:, None]
    buffer.pos = position = position + 1
    buffer.full = position == buffer.buffer_size


def write_steps(buffer: Any, steps: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
    """The actions, rewards and episode starts of the steps so far."""
    for index, field in enumerate((buffer.actions, buffer.rewards, buffer.episode_starts) if steps else ()):
        field[: len(steps)] = np.concatenate([step[index] for step in steps]).reshape(len(steps), *field.shape[1:])


def add(buffer: Any, observations: Observations, actions: np.ndarray, *numbers: np.ndarray) -> None:
    """``buffer.add`` without its copies. The numbers are the rewards, episode starts, values and log-probabilities."""
    at = buffer.pos
    buffer.actions[at] = actions if actions.ndim > 1 else actions[:, None]
    buffer.rewards[at], buffer.episode_starts[at], buffer.values[at], buffer.log_probs[at] = numbers
    write_observations(buffer, observations)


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
