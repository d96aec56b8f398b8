"""A replay buffer's file: SB3's pickle, without the rows that were never filled."""

import pickle
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_softrl.common.observations import arrays_of


def write_buffer(buffer: ReplayBuffer, file: Any) -> None:
    """Pickle any of SB3's replay buffers, or a subclass of one."""
    # With optimize_memory_usage, the row after the last holds its next observation.
    used = buffer.size() + 1

    def is_unused(rest: np.ndarray) -> bool:
        """A subclass may keep something of its own in the later rows."""
        return type(buffer) in (ReplayBuffer, DictReplayBuffer) or not rest.ravel().view(np.uint8).any()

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
