"""What the fast engine does for either kind of policy."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.columns import Columns
from sb3_softrl.engines.fast.coverage import Fingerprint, trained_networks
from sb3_softrl.engines.fast.flat import FlatWeights
from sb3_softrl.engines.fast.flat_optimizer import FlatOptimizer
from sb3_softrl.engines.fast.kernels import compiling, descent, heads, losses, mlp, optimizer  # noqa: F401
from sb3_softrl.engines.fast.network import Network, Traces
from sb3_softrl.engines.interface import Engine

# A network with its number, its traces, and its outputs as a leaf of autograd's graph.
Cut = tuple[int, Network, Traces, th.Tensor]


class FastEngine(Engine):
    name = "numpy"
    _fingerprint: Fingerprint

    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        self._kernels = compiling.load()
        networks = trained_networks(policy)
        self._columns = Columns(policy, observation_space)
        self._weights = FlatWeights(list(chain(*networks)))
        boundaries = list(accumulate(map(len, networks), initial=0))
        self._optimizer = FlatOptimizer(self._weights, policy.optimizer, boundaries)

    def serves(self, policy: object, acting: bool = False) -> bool:
        return self._fingerprint.matches(policy, acting)

    def tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array.copy())

    def _step_through(self, loss: th.Tensor, cuts: Sequence[Cut], max_grad_norm: float) -> None:
        """Step on a loss that autograd differentiates as far as the networks' outputs, and the engine from there."""
        require_finite("loss", loss.item())
        reached = self._optimizer.backward(loss)
        for number, network, traces, outputs in cuts:
            if outputs.grad is not None:
                network.pull_back(traces, outputs.grad.numpy().reshape(len(outputs), -1))
                reached.add(number)
        if reached:
            with self._optimizer.stepping(max_grad_norm, self.coordinates) as step:
                step(min(reached), max(reached))
