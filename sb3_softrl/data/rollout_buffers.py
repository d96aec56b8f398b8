"""SB3's rollout buffers: filling one from a record, and reading an update's steps from it."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_softrl.agent.batches import RolloutBatch
from sb3_softrl.agent.sequences import Sequences, order_of
from sb3_softrl.common.observations import in_shape_of, map_arrays, select_rows
from sb3_softrl.data.collector import Record
from sb3_softrl.data.rollout import Rollout, flatten

_FIELDS = ("observations", "actions", "log_probs", "values", "advantages", "returns")
_SAMPLED = ("observations", "actions", "old_log_prob", "old_values", "advantages", "returns")


def is_stock(buffer: RolloutBuffer) -> bool:
    return type(buffer) in (RolloutBuffer, DictRolloutBuffer) and "add" not in vars(buffer)


def widen_actions(buffer: Any) -> None:
    """In float16 or in integers, a Box action would be stored as another than the one that was drawn."""
    if isinstance(buffer.action_space, spaces.Box) and buffer.actions.dtype not in (np.float32, np.float64):
        buffer.actions = np.zeros(buffer.actions.shape, np.float32)


def empty(buffer: Any, size: int, record: Record) -> None:
    """Make room for ``size`` steps. Under ``VecNormalize``, observations are floats whatever the space says."""

    def room(own: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        return recorded[:size].reshape(own.shape) if stock else own.astype(recorded.dtype, copy=False)

    buffer.buffer_size, stock = size, is_stock(buffer)
    buffer.reset()
    widen_actions(buffer)
    if isinstance(getattr(buffer, "observations", None), np.ndarray | dict):
        buffer.observations = map_arrays(room, buffer.observations, record.observations)


def write(buffer: Any, record: Record, first_starts: Any, stop: int, last: bool = False) -> np.ndarray:
    """Bring a stock buffer up to step ``stop`` for a callback. Returns the rewards, which that may have changed.

    :param last: The rollout ends there, whatever its length was meant to be.
    """
    if last and stop != buffer.buffer_size:
        empty(buffer, stop, record)
    if not is_stock(buffer) or stop > buffer.buffer_size:
        return record.rewards[:stop]
    if (start := buffer.pos) + 1 == stop:
        buffer.actions[start], buffer.rewards[start] = (
            record.actions[start].reshape(buffer.n_envs, -1),
            record.rewards[start],
        )
        buffer.episode_starts[start] = record.ends[start - 1] if start else first_starts
    elif start < stop:
        buffer.actions[start:stop] = np.concatenate(record.actions[start:stop]).reshape(stop - start, buffer.n_envs, -1)
        buffer.rewards[start:stop] = record.rewards[start:stop]
        buffer.episode_starts[0], buffer.episode_starts[1:stop] = first_starts, record.ends[: stop - 1]
    buffer.pos, buffer.full = stop, stop == buffer.buffer_size
    return buffer.rewards


def complete(buffer: Any, rollout: Rollout, rewards: np.ndarray, values: np.ndarray, log_probs: np.ndarray) -> Rollout:
    """Add what is known once the steps have been evaluated. Any other buffer gets all of each step, through ``add``."""
    if is_stock(buffer):
        buffer.rewards[:], buffer.values[:], buffer.log_probs[:] = rewards, values, log_probs
    else:
        for step, actions in enumerate(rollout.actions):
            estimates = (th.as_tensor(one[step], device=buffer.device) for one in (values[..., None], log_probs))
            buffer.add(
                select_rows(rollout.observations, step),
                actions,
                rewards[step],
                rollout.episode_starts[step],
                *estimates,
            )
    return rollout._replace(episode_starts=buffer.episode_starts)


def steps_of(
    rollout: Rollout | None, buffer: RolloutBuffer, agent: Any, used: np.ndarray | None = None
) -> RolloutBatch:
    """One row per step, or per step that ``used``, (T, N), marks.

    What SB3's buffer has a field for is read from it, since a callback or a custom buffer may have changed that.
    ``rollout`` is ``None`` for a buffer that something else has filled.
    """
    masks, params, info = (None, None, {}) if rollout is None else (rollout.masks, rollout.old_params, rollout.info)
    if rollout is not None and rollout.idle is not None:
        used = ~rollout.idle if used is None else used & ~rollout.idle
    fields: list[Any] = [getattr(buffer, name) for name in _FIELDS]
    order: Any = flatten
    memory = None if rollout is None else rollout.memory
    if agent.memory_shape and memory is None:
        raise ValueError("A recurrent policy can train only on the rollout that it has just collected")
    if _draws_its_own(buffer):
        if masks is not None or used is not None or memory is not None or info:
            raise ValueError(
                f"rollout_buffer_class={type(buffer).__name__} draws its samples in its own way, so they cannot be "
                "matched with action masks, info_keys, a memory, a VectorEnv's reset steps, or the episodes of "
                "REINFORCE on several envs"
            )
        samples, params = next(buffer.get(None)), None
        fields = [map_arrays(lambda tensor: tensor.cpu().numpy(), getattr(samples, name)) for name in _SAMPLED]
    elif buffer.generator_ready:  # `get` has been called, and has flattened the arrays env by env.
        fields, order = [*fields[:2], *(field.reshape(-1) for field in fields[2:])], buffer.swap_and_flatten
    else:
        fields = [flatten(field) for field in fields]
    observations, actions = in_shape_of(buffer.observation_space, fields[0]), agent.family.from_buffer(fields[1])
    masks = None if masks is None else order(masks)
    if memory is not None:
        observations = Sequences(observations, order(memory), order(order_of(memory)).reshape(-1))
    params = agent.params(observations, masks) if params is None else order(params)
    info = {key: order(one).reshape(-1) for key, one in info.items()}
    batch = RolloutBatch._make([observations, actions, masks, params, *fields[2:], info])
    return batch if used is None else batch.rows(order(used).reshape(-1))


def _draws_its_own(buffer: RolloutBuffer) -> bool:
    kind, stock = type(buffer), DictRolloutBuffer if isinstance(buffer, DictRolloutBuffer) else RolloutBuffer
    return kind.get is not stock.get or kind._get_samples is not stock._get_samples
