"""Drawing actions in a kernel, with the numbers that NumPy would draw."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_softrl.agent.distributions import Categorical, Family
from sb3_softrl.engines.fast.columns import plain
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.heads import CHOICE, HEAD, NORMAL, SQUASHED
from sb3_softrl.engines.fast.network import NO_MASKS, NO_NUMBERS, CompiledNetwork

_INDEX = np.dtype(np.int64)


class Sampler:
    def __init__(self, family: Family) -> None:
        heads = [(CHOICE, part.start, part.stop - part.start) for part in family.parts]
        self._size, self._n_logits, self._n_normals = len(heads), family.n_logits, family.n_normals
        kind = SQUASHED if family.squashed else NORMAL
        heads += [(kind, self._n_logits + index, self._n_normals) for index in range(self._n_normals)]
        self.heads, self._kernels, self._single = (
            np.array(heads, HEAD),
            compiling.load(),
            isinstance(family, Categorical),
        )
        self._choices = self.heads[: self._size]
        # The last generator, which is kept alive, and its two addresses.
        self._source: tuple[Any, ...] = None, (0, 0)

    def draw(
        self, params: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator, scale: float = 1.0
    ) -> np.ndarray:
        """``params`` are a network's own result, or have come through ``plain``. Logits are over ``scale``."""
        if not self._n_normals:
            return self._choose(params, masks, rng, scale)
        if not self._size:
            return self._spread(params, rng)
        choices = self._choose(plain(params[:, : self._n_logits], 2), masks, rng, scale)
        return np.concatenate([choices, self._spread(plain(params[:, self._n_logits :], 2), rng)], 1, dtype=np.float32)

    def bound(
        self, network: CompiledNetwork, columns: Callable[[Any], np.ndarray], n_rows: int, rng: np.random.Generator
    ) -> Callable[[Any, Any], np.ndarray]:
        """From ``n_rows`` observations and their masks to actions, with all else looked up beforehand."""
        params, net, heads = np.empty((n_rows, network.n_outputs), np.float32), network.mlp, self._choices
        evaluate, act, (function, state) = self._kernels.evaluate, self._kernels.act, self._addresses(rng)

        def sample(observations: Any, masks: np.ndarray | None) -> np.ndarray:
            evaluate(net, columns(observations), params, NO_NUMBERS)
            return self.draw(params, masks, rng)

        def choose(observations: Any, masks: np.ndarray | None, _kept_alive: Any = rng) -> np.ndarray:
            choices, allowed = np.empty(n_rows, _INDEX), NO_MASKS if masks is None else plain(masks, 2, bool)
            act(net, columns(observations), params, heads, allowed, function, state, choices)
            return choices

        return choose if self._single else sample

    def _addresses(self, rng: np.random.Generator) -> tuple[int, int]:
        if rng is not self._source[0]:
            interface: Any = rng.bit_generator.ctypes
            self._source = rng, (ctypes.cast(interface.next_double, ctypes.c_void_p).value, interface.state_address)
        return self._source[1]

    def _spread(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        actions = rng.standard_normal((len(params), self._n_normals), np.float32)
        self._kernels.add_noise(params, actions)
        return actions

    def _choose(
        self, params: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator, scale: float
    ) -> np.ndarray:
        function, state = self._addresses(rng)
        choices = np.empty(len(params) * self._size, _INDEX)
        allowed = NO_MASKS if masks is None else plain(masks, 2, bool)
        self._kernels.choose(self._choices, params, allowed, scale, function, state, choices)
        return choices if self._single else choices.reshape(-1, self._size)
