"""Action masks in a replay buffer of any class.

They are its attribute ``forbidden``, (steps, envs, 2, width): what the mask forbids in the state, and in the next
state. So an untouched row is unmasked. A next state in which everything is forbidden is one whose mask is not known.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_softrl.agent.masks import read_masks
from sb3_softrl.agent.product import family_of


class MaskedReplayBuffer(ReplayBuffer):
    """Its ``add`` takes masks, and never leaves an older step's in its row."""

    plain: type = ReplayBuffer
    forbidden: np.ndarray

    def add(self, *args: Any, action_masks: Any = None, next_action_masks: Any = None, **kwargs: Any) -> None:
        forbidden, position = np.zeros_like(self.forbidden[0]), self.pos
        given = {"action_masks": action_masks, "next_action_masks": next_action_masks}
        for side, (name, masks) in enumerate(given.items()):
            if masks is not None:  # A state that ends an episode may allow nothing.
                parts = family_of(self.action_space).parts
                forbidden[:, side] = ~read_masks(masks, parts, self.n_envs, name, may_be_empty=side == 1)
        super().add(*args, **kwargs)
        self.forbidden[position] = forbidden


class MaskedDictReplayBuffer(MaskedReplayBuffer, DictReplayBuffer):
    plain = DictReplayBuffer


_MASKED = {kind.plain: kind for kind in (MaskedReplayBuffer, MaskedDictReplayBuffer)}


def with_masks(buffer: Any, parts: Sequence[slice], wanted: bool) -> Any:
    """The buffer with a place for masks, if they are ``wanted``. A stock one also takes them in ``add``."""
    if parts and wanted and not hasattr(buffer, "forbidden"):
        buffer.forbidden = np.zeros((buffer.buffer_size, buffer.n_envs, 2, parts[-1].stop), bool)
    if not (hasattr(buffer, "forbidden") and type(buffer) in _MASKED):
        return buffer
    masked = object.__new__(_MASKED[type(buffer)])
    masked.__dict__ = buffer.__dict__
    return masked
