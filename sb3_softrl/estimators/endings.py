"""Which episodes' last steps say what follows an action."""

from typing import Any

import numpy as np

_MANY = 10


def usable_endings(data: Any, known: np.ndarray) -> np.ndarray:
    """(E,) flags. ``known`` says for each episode whether what followed it was logged.

    A step that was cut off has no use without that. At a time limit, the steps that are left would then be just those
    that terminated, and ending would look likelier than it is. So those go too, unless most endings are among them.
    """
    lengths, lost = data.episode_lengths, ~(known | data.terminated)
    at_limit = lengths == lengths.max()
    biased = data.terminated & at_limit
    if (lost & at_limit).sum() >= _MANY and 2 * biased.sum() < data.terminated.sum():
        lost |= biased
    return ~lost
