"""Writing and reading SB3's rollout buffers."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_softrl.common.observations import Observations, map_arrays

_FIELDS = ("observations", "actions", "log_probs", "values", "advantages", "returns")


def is_stock(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer)


def write_step(
    buffer: RolloutBuffer, observations: Observations, actions: np.ndarray, rewards: np.ndarray, starts: np.ndarray
) -> None:
    """``buffer.add`` without values and log-probabilities, which are cheaper to compute for all steps at once."""
    position, n_envs = buffer.pos, buffer.n_envs
    if isinstance(observations, dict):
        for key, stored in buffer.observations.items():  # type: ignore[attr-defined]
            stored[position] = observations[key].reshape(stored.shape[1:])
    else:
        buffer.observations[position] = observations if observations.ndim > 1 else observations.reshape(n_envs, -1)
    buffer.actions[position] = actions.reshape(n_envs, -1)
    buffer.rewards[position] = rewards
    buffer.episode_starts[position] = starts
    buffer.pos += 1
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


def flatten(arrays: Observations) -> Observations:
    """(T, N, ...) as (T·N, ...), without a copy."""
    return map_arrays(lambda array: array.reshape(-1, *array.shape[2:]), arrays)


def read_steps(buffer: RolloutBuffer) -> list[Observations]:
    """The observations, actions, log-probabilities, values, advantages and returns, with a row per step."""
    if _shuffles(buffer):
        samples = next(buffer.get(None))
        names = ("observations", "actions", "old_log_prob", "old_values", "advantages", "returns")
        return [map_arrays(_to_numpy, getattr(samples, name)) for name in names]
    fields = [getattr(buffer, name) for name in _FIELDS]
    if buffer.generator_ready:  # `get` has been called, and has flattened the arrays env by env.
        return [*fields[:2], *(field.reshape(-1) for field in fields[2:])]
    return [flatten(field) for field in fields]


def per_step(buffer: RolloutBuffer, array: np.ndarray) -> np.ndarray:
    """A (T, N, ...) array that is kept beside the buffer, in the order of :func:`read_steps`."""
    if _shuffles(buffer):
        raise ValueError(
            f"rollout_buffer_class={type(buffer).__name__} draws its samples in its own way, so they cannot be matched "
            "with action masks, or with the episodes of REINFORCE on several envs"
        )
    return buffer.swap_and_flatten(array) if buffer.generator_ready else flatten(array)


def _shuffles(buffer: RolloutBuffer) -> bool:
    kind, stock = type(buffer), DictRolloutBuffer if isinstance(buffer, DictRolloutBuffer) else RolloutBuffer
    return kind.get is not stock.get or kind._get_samples is not stock._get_samples


def _to_numpy(tensor: th.Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
