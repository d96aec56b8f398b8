"""A replay buffer's file: SB3's pickle, without the rows that were never filled."""

import os
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_softrl.common.observations import arrays_of
from sb3_softrl.storage.archive import PathOrFile, existing_file


def write_buffer(buffer: ReplayBuffer, file: Any) -> None:
    """Pickle any of SB3's replay buffers, or a subclass of one."""
    # With optimize_memory_usage, the row after the last holds its next observation.
    used = buffer.size() + 1

    def is_unused(rest: np.ndarray) -> bool:
        """A subclass may keep something of its own in the later rows."""
        return (
            getattr(buffer, "plain", type(buffer)) in (ReplayBuffer, DictReplayBuffer)
            or not rest.ravel().view(np.uint8).any()
        )

    trimmed = {
        id(array)
        for value in vars(buffer).values()
        for array in arrays_of(value)
        if type(array) is np.ndarray and array.shape[:1] == (buffer.buffer_size,) and not array.dtype.hasobject
        if used < len(array) and is_unused(array[used:])
    }

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) not in trimmed:
                return NotImplemented
            # This unpickles as `array = np.zeros(shape); array[:used] = rows`, and so needs nothing from this package.
            return np.zeros, (value.shape, value.dtype), None, None, iter([(slice(used), value[:used])])

    Pickler(file, protocol=5).dump(buffer)


def read_buffer(path: PathOrFile, model: Any, load: Callable[[Any], None]) -> None:
    """Have SB3's ``load`` replace the model's buffer. If the file is not a buffer for it, the present one stays."""
    source = existing_file(path, ".pkl") if isinstance(path, str | os.PathLike) else path
    present = model.replay_buffer
    try:
        load(source)
        for name in ("observation_space", "action_space", "n_envs"):
            if (found := getattr(model.replay_buffer, name)) != getattr(model, name):
                raise ValueError(f"{source} has {name}={found}, but the model has {getattr(model, name)}")
    except BaseException as error:
        model.replay_buffer = present
        if isinstance(error, pickle.UnpicklingError | EOFError | AssertionError):
            raise ValueError(f"{source} is truncated, or is not a replay buffer for this model ({error})") from None
        raise
