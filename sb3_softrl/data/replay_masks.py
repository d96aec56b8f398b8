"""Action masks in a replay buffer of any class.

They are its attribute ``forbidden``, (steps, envs, 2, width): what the mask forbids in the state, and in the next
state. So an untouched row is unmasked. A next state in which everything is forbidden is one whose mask is not known.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_softrl.agent.masks import FINAL_MASK, read_masks


class _TakesMasks(ReplayBuffer):
    """Comes before a buffer's own class, so that ``add`` takes masks and never leaves an older step's in its row."""

    plain: type
    parts: Sequence[slice]
    forbidden: np.ndarray

    def add(self, *args: Any, action_masks: Any = None, next_action_masks: Any = None, **kwargs: Any) -> None:
        forbidden, position = np.zeros_like(self.forbidden[0]), self.pos
        for side, (name, masks) in enumerate(
            {"action_masks": action_masks, "next_action_masks": next_action_masks}.items()
        ):
            if masks is not None:  # A state that ends an episode may allow nothing.
                forbidden[:, side] = ~read_masks(masks, self.parts, self.n_envs, name, may_be_empty=side == 1)
        super().add(*args, **kwargs)
        if self.pos != position or self.buffer_size == 1:
            self.forbidden[position] = forbidden

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle names only the buffer's own class."""
        return object.__new__, (self.plain,), *super().__reduce_ex__(protocol)[2:]


@cache
def _taking_masks(plain: type, widths: tuple[tuple[int, int], ...]) -> type:
    return type(plain.__name__, (_TakesMasks, plain), {"plain": plain, "parts": [slice(*ends) for ends in widths]})


def plain_class(buffer: ReplayBuffer) -> type:
    bases = type(buffer).__bases__
    return bases[1] if bases[0] is _TakesMasks else type(buffer)


def keep_masks(buffer: Any, parts: Sequence[slice], wanted: bool) -> bool:
    """Let a buffer take masks, if they are ``wanted`` or it holds some, and say whether it does."""
    if type(buffer).__bases__[0] is _TakesMasks:
        return True
    if not (parts and (wanted or hasattr(buffer, "forbidden"))):
        return False
    if not hasattr(buffer, "forbidden"):
        buffer.forbidden = np.zeros((buffer.buffer_size, buffer.n_envs, 2, parts[-1].stop), bool)
    buffer.__class__ = _taking_masks(buffer.__class__, tuple((part.start, part.stop) for part in parts))
    return True


def write_masks(
    buffer: Any, position: int, actions: np.ndarray, both: tuple[Any, Any], dones: np.ndarray, infos: list[dict]
) -> None:
    """Give a step that was just added at ``position`` the masks that a VecEnv had before and after it."""
    (masks, next_masks), row = both, buffer.forbidden[position]
    if buffer.pos == position and buffer.buffer_size > 1:  # The buffer has turned the step down.
        return
    if masks is None:
        row[:] = False
        return
    if buffer.plain is not ReplayBuffer and not np.array_equal(buffer.actions[position].ravel(), actions.ravel()):
        raise ValueError(f"{buffer.plain.__name__}.add does not store a step at `pos`, so it cannot be given its masks")
    row[:, 0], row[:, 1] = ~masks, ~next_masks
    for index in dones.nonzero()[0].tolist():  # There, `next_masks` belongs to the new episode.
        final, name = infos[index].get(FINAL_MASK), f"info[{FINAL_MASK!r}]"
        row[index, 1] = True if final is None else ~read_masks(final, buffer.parts, 1, name, may_be_empty=True)
