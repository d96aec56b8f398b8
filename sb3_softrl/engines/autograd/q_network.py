"""A Q-network through PyTorch."""

import numpy as np
import torch as th

from sb3_softrl.common.observations import Observations
from sb3_softrl.engines.autograd.networks import AutogradEngine
from sb3_softrl.engines.interface import QEngine, QLoss


class AutogradQEngine(AutogradEngine, QEngine):
    @th.no_grad()
    def q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        network = self._policy.q_net_target if target else self._policy.q_net
        # The target network is always in evaluation mode, so it need not switch the policy's.
        return network(self.inputs(observations, training=target and self._policy.training)).cpu().numpy()

    def regress(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        max_grad_norm: float,
    ) -> tuple[float, np.ndarray]:
        errors = self._forward(observations).gather(1, self.tensor(actions)[:, None])[:, 0] - self.tensor(targets)
        loss = (errors.square() if weights is None else self.tensor(weights) * errors.square()).mean()
        self.step(loss, max_grad_norm)
        return loss.item(), errors.detach().cpu().numpy()

    def descend(self, loss: QLoss, max_grad_norm: float) -> float:
        total = loss(self._forward)
        self.step(total, max_grad_norm)
        return total.item()

    def _forward(self, observations: Observations) -> th.Tensor:
        return self._policy.q_net(self.inputs(observations, training=True))

    def update_target(self, rate: float) -> None:
        self.follow(self._policy.q_net, self._policy.q_net_target, rate)
