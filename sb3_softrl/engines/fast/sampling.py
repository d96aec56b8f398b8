"""Drawing actions in a kernel, with the numbers that NumPy would draw."""

import ctypes
from typing import Any

import numpy as np

from sb3_softrl.engines.fast.columns import plain
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.heads import CHOICE, HEAD, NORMAL, SQUASHED
from sb3_softrl.engines.fast.network import NO_MASKS
from sb3_softrl.policies.distributions import Categorical, Family, Gaussian

_INDEX = np.dtype(np.int64)


class Sampler:
    def __init__(self, family: Family) -> None:
        if isinstance(family, Gaussian):
            heads = [(SQUASHED if family.squashed else NORMAL, first, family.size) for first in range(family.size)]
        else:
            heads = [(CHOICE, part.start, part.stop - part.start) for part in family.parts]
        self.heads, self._size = np.array(heads, HEAD), len(heads)
        self._kernels, self._discrete, self._single = compiling.load(), bool(family.parts), type(family) is Categorical
        # The last generator, which is kept alive, and its two addresses.
        self._source: tuple[Any, ...] = None, 0, 0

    def draw(
        self, params: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator, scale: float = 1.0
    ) -> np.ndarray:
        """``params`` are a network's own result, or have come through ``plain``. Logits are over ``scale``."""
        if not self._discrete:
            actions = rng.standard_normal((len(params), self._size), np.float32)
            self._kernels.add_noise(params, actions)
            return actions
        known, function, state = self._source
        if rng is not known:
            interface: Any = rng.bit_generator.ctypes
            function, state = ctypes.cast(interface.next_double, ctypes.c_void_p).value, interface.state_address
            self._source = rng, function, state
        choices = np.empty(len(params) * self._size, _INDEX)
        allowed = NO_MASKS if masks is None else plain(masks, 2, bool)
        self._kernels.choose(self.heads, params, allowed, scale, function, state, choices)
        return choices if self._single else choices.reshape(-1, self._size)
