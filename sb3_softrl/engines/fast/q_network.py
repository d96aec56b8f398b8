"""A Q-network by hand."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.coverage import Fingerprint, stacks, weights_of
from sb3_softrl.engines.fast.flat import FlatWeights
from sb3_softrl.engines.fast.networks import Cut, NumpyEngine, mlp_of
from sb3_softrl.engines.interface import QEngine, QLoss
from sb3_softrl.engines.updates import polyak_average


class NumpyQEngine(NumpyEngine, QEngine):
    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        super().__init__(policy, observation_space)
        online, target = stacks(policy)
        self._target_weights = FlatWeights(weights_of(target))
        self._online = mlp_of(online, self._weights.views(self._weights.data), self._weights.views(self._adam.gradient))
        self._target = mlp_of(target, self._target_weights.views(self._target_weights.data), [])
        self._fingerprint = Fingerprint(policy)

    def q_values(self, observations: np.ndarray, target: bool = False) -> np.ndarray:
        return self._outputs(self._target if target else self._online, observations)

    def regress(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        max_grad_norm: float,
    ) -> tuple[float, np.ndarray]:
        trace: list[np.ndarray] = []
        q = self._online.forward(self._features(observations), trace)
        taken = np.arange(len(q)), actions
        errors = q[taken] - targets
        weighted = errors if weights is None else errors * weights
        loss = float(weighted.dot(errors)) / len(q)
        require_finite("loss", loss)
        gradient = np.zeros(q.shape, np.float32)
        gradient[taken] = weighted * (2 / len(q))
        self._online.backward(trace, self._online.slopes(trace), gradient)
        self._adam.step(0, 0, max_grad_norm, self.coordinates)
        return loss, errors

    def descend(self, loss: QLoss, max_grad_norm: float) -> float:
        cuts: list[Cut] = []

        def forward(observations: np.ndarray) -> th.Tensor:
            trace: list[np.ndarray] = []
            q = th.from_numpy(self._online.forward(self._features(observations), trace)).requires_grad_()
            cuts.append((0, q, partial(self._online.backward, trace, self._online.slopes(trace))))
            return q

        total = loss(forward)
        self._step_through(total, cuts, max_grad_norm)
        return total.item()

    def update_target(self, rate: float) -> None:
        polyak_average([th.from_numpy(self._weights.data)], [th.from_numpy(self._target_weights.data)], rate)
        self._target_weights.mark_changed()
