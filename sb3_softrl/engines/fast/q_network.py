"""A Q-network through the kernels."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.agent.distributions import Categorical
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations
from sb3_softrl.engines.fast.columns import plain
from sb3_softrl.engines.fast.coverage import Fingerprint, stacks, weights_of
from sb3_softrl.engines.fast.engine import Cut, FastEngine
from sb3_softrl.engines.fast.flat import FlatWeights
from sb3_softrl.engines.fast.kernels.losses import Targets
from sb3_softrl.engines.fast.network import NO_NUMBERS, Network, Traces
from sb3_softrl.engines.fast.sampling import Sampler
from sb3_softrl.engines.interface import QEngine, QLoss
from sb3_softrl.engines.updates import polyak_average

_NO_ROWS, _TINY = np.zeros((0, 0), np.float32), float(np.finfo(np.float32).tiny)


class FastQEngine(FastEngine, QEngine):
    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        super().__init__(policy, observation_space)
        online, target = stacks(policy)
        self._target_weights = FlatWeights(weights_of(target))
        self._online = Network(online, self._columns, self._weights, self._optimizer.gradient)
        self._target = Network(target, self._columns, self._target_weights, NO_NUMBERS)
        self._sampler = Sampler(Categorical(self._online.n_params))
        self._fingerprint = Fingerprint(policy)

    def q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        return (self._target if target else self._online).params(observations)

    def target_values(self, observations: Observations, temperature: float, log_prior: np.ndarray | None) -> np.ndarray:
        if temperature < _TINY:
            return super().target_values(observations, temperature, log_prior)
        q = self._target.params(observations)
        values = np.empty(len(q), np.float32)
        self._kernels.soft_maxima(q, _NO_ROWS if log_prior is None else plain(log_prior, 2), temperature, values)
        return values

    def sample(self, q: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
        return self._sampler.draw(plain(q, 2), None, rng, temperature)

    def regress(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        max_grad_norm: float,
        batch_size: int,
    ) -> tuple[float, np.ndarray]:
        total, errors = 0.0, np.empty(len(targets), np.float32)
        picks, shares = (
            plain(actions.reshape(len(actions), -1), 2, np.int64),
            NO_NUMBERS if weights is None else plain(weights),
        )
        steps = Targets(self._columns.of(observations), picks, plain(targets), shares, NO_NUMBERS, errors, np.inf)
        with self._optimizer.stepping(max_grad_norm, self.coordinates) as step:
            for start in range(0, len(targets), batch_size):
                self._optimizer.gradient.fill(0)
                loss = self._online.add_squared_error(steps, start, start + batch_size, 1 / batch_size) / batch_size
                require_finite("loss", loss)
                step(0, 0)
                total += loss
        return total, errors

    def descend(self, loss: QLoss, max_grad_norm: float) -> float:
        cuts: list[Cut] = []

        def forward(observations: Observations) -> th.Tensor:
            traces: Traces = []
            q = th.from_numpy(self._online.params(observations, traces)).requires_grad_()
            cuts.append((0, self._online, traces, q))
            return q

        total = loss(forward)
        self._step_through(total, cuts, max_grad_norm)
        return total.item()

    def update_target(self, rate: float) -> None:
        polyak_average([th.from_numpy(self._weights.data)], [th.from_numpy(self._target_weights.data)], rate)
        self._target_weights.mark_changed()
