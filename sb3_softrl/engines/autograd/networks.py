"""What the autograd engine does for any policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, for_network, map_arrays, network_space
from sb3_softrl.engines.coordinates import memory_of
from sb3_softrl.engines.interface import Engine
from sb3_softrl.engines.updates import finite_gradient_norm, polyak_average


class AutogradEngine(Engine):
    """Tensors on the policy's device, a guarded optimizer step, and target networks."""

    name = "autograd"

    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        self._policy = policy
        self._device = policy.device
        self._space = None if network_space(observation_space) is observation_space else observation_space

    def serves(self, policy: object, acting: bool = False) -> bool:
        return self._policy.device == self._device and policy is self._policy

    def tensor(self, array: np.ndarray) -> th.Tensor:
        # A copy is always aligned alike, and BLAS rounds by alignment: a view would make runs irreproducible.
        return th.tensor(np.ascontiguousarray(array), device=self._device)

    def inputs(self, observations: Observations, training: bool) -> Any:
        if self._policy.training != training:
            self._policy.set_training_mode(training)
        if self._space is not None:
            observations = for_network(self._space, observations)
        return map_arrays(self.tensor, observations)

    def step(self, loss: th.Tensor, max_grad_norm: float, spared: Sequence[th.Tensor] = ()) -> None:
        require_finite("loss", loss.item())
        optimizer = self._policy.optimizer
        optimizer.zero_grad()
        if not loss.requires_grad:
            return
        loss.backward()
        for parameter in spared:
            parameter.grad = None
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self.coordinates is None:
            return self._clip_and_step(trained, max_grad_norm)
        gradients = {one: memory_of(one.grad) for one in trained if one.grad is not None}
        self.coordinates.stepper(gradients).take(self._clip_and_step, trained, max_grad_norm)

    def _clip_and_step(self, trained: list[th.Tensor], max_grad_norm: float) -> None:
        optimizer = self._policy.optimizer
        if (norm := finite_gradient_norm(optimizer)) > max_grad_norm:
            th.nn.utils.clip_grads_with_norm_(trained, max_grad_norm, norm)
        # On the CPU, Adam defaults to a slow loop. The flag is set for this step only, so it is never saved.
        fusable = type(optimizer) is th.optim.Adam and self._device.type == "cpu"
        groups = [g for g in optimizer.param_groups if fusable and g["fused"] is None and g["foreach"] is None]
        try:
            for group in groups:
                group["fused"] = True
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = None

    @staticmethod
    def follow(network: th.nn.Module, target: th.nn.Module, rate: float) -> None:
        """Polyak-average a network into its target, and copy its running statistics."""
        polyak_average(network.parameters(), target.parameters(), rate)
        for source, follower in zip(network.buffers(), target.buffers(), strict=True):
            follower.copy_(source)
