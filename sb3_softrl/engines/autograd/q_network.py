"""A Q-network through PyTorch."""

import numpy as np
import torch as th

from sb3_softrl.common.observations import Observations, select_rows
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
        batch_size: int,
    ) -> tuple[float, np.ndarray]:
        total, all_errors = 0.0, []
        for rows in (slice(start, start + batch_size) for start in range(0, len(targets), batch_size)):
            picks = self.tensor(actions.reshape(len(actions), -1)[rows])
            q = self._forward(select_rows(observations, rows)).gather(1, picks).sum(dim=1)
            errors = q - self.tensor(targets[rows])
            loss = (errors.square() if weights is None else self.tensor(weights[rows]) * errors.square()).mean()
            self.step(loss, max_grad_norm)
            total += loss.item()
            all_errors.append(errors.detach().cpu().numpy())
        return total, np.concatenate(all_errors)

    def descend(self, loss: QLoss, max_grad_norm: float) -> float:
        total = loss(self._forward)
        self.step(total, max_grad_norm)
        return total.item()

    def _forward(self, observations: Observations) -> th.Tensor:
        return self._policy.q_net(self.inputs(observations, training=True))

    def update_target(self, rate: float) -> None:
        self.follow(self._policy.q_net, self._policy.q_net_target, rate)
