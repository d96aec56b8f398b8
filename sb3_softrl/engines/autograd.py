"""The engine that runs any policy through PyTorch. In an update, tensors stay on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.agent.networks import TARGET
from sb3_softrl.agent.sequences import Sequences, observations_in
from sb3_softrl.common.arrays import Array, as_numpy, is_numpy
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, count_rows, select_rows
from sb3_softrl.engines.interface import MEMORY, Engine, Linearized

# A long batch is evaluated in pieces of about this many input numbers, to bound the memory that activations take.
_PIECE = 2**21


class AutogradEngine(Engine):
    name = "autograd"

    def __init__(self, agent: Any, balanced: bool = False) -> None:
        super().__init__(agent, balanced)
        self._reached: dict[str, list[th.Tensor]] = {}
        self._layout = self._read_layout()

    def _read_layout(self) -> list[tuple[int, bool]]:
        return [(id(parameter), parameter.requires_grad) for parameter in self._policy.parameters()]

    def serves(self, acting: bool = False) -> bool:
        return self._policy.device == self._device and (acting or self._layout == self._read_layout())

    def _run(self, names: Sequence[str], observations: Any, actions: Any, training: bool) -> list[th.Tensor]:
        # A target network is always in evaluation mode, so it need not switch the policy's.
        if self._policy.training != training and not all(name.endswith(TARGET) for name in names):
            self._policy.set_training_mode(training)
        actions = self.tensor(actions) if is_numpy(actions) else actions
        if type(observations) is not Sequences:
            return self.agent.run(names, self.inputs(observations), actions)
        steps = Sequences(self.inputs(observations.observations), observations.memory, observations.order)
        results, observations.after = self.agent.run(names, steps, actions), steps.after
        return results

    def outputs(self, name: str, observations: Observations) -> np.ndarray:
        return as_numpy(self.evaluate([name], observations)[0])

    @th.no_grad()
    def evaluate(self, names: Sequence[str], observations: Observations, actions: Any = None) -> list[Array]:
        numbers = sum(array.size for array in arrays_of(observations_in(observations)))
        # Cutting a sequence would put a stored memory in place of the present weights' own.
        if numbers <= _PIECE or type(observations) is Sequences:
            return self._run(names, observations, actions, False)
        n_rows = count_rows(observations)
        size = max(1, _PIECE * n_rows // numbers)
        pieces = [
            self._run(names, select_rows(observations, rows), None if actions is None else actions[rows], False)
            for rows in (slice(start, start + size) for start in range(0, n_rows, size))
        ]
        return [th.cat(parts) for parts in zip(*pieces, strict=True)]

    def forward(
        self, names: Sequence[str], observations: Observations, actions: Any = None, frozen: bool = False
    ) -> list[th.Tensor]:
        held = [parameter for parameter in self._trained() if parameter.requires_grad] if frozen else []
        try:
            for parameter in held:
                parameter.requires_grad_(False)
            return self._run(names, observations, actions, not frozen)
        finally:
            for parameter in held:
                parameter.requires_grad_()

    def step(self, loss: th.Tensor, max_grad_norm: float, spared: Sequence[th.Tensor] = ()) -> None:
        require_finite("loss", loss.item())
        optimizer, trained = self._policy.optimizer, self._trained()
        for parameter in trained:
            parameter.grad = None
        if not loss.requires_grad:
            return
        loss.backward()
        for parameter in spared:
            parameter.grad = None
        if slots := [index for index, parameter in enumerate(trained) if parameter.grad is not None]:
            self._rescale([trained[index].grad for index in slots], slots, len(trained), max_grad_norm)
        # On the CPU, Adam defaults to a slow loop. The flag is set for this step only, so it is never saved.
        # The fused kernel reads memory in order, whatever the strides are.
        in_order = all(map(th.Tensor.is_contiguous, trained))
        fusable = type(optimizer) is th.optim.Adam and self._device.type == "cpu" and in_order
        groups = [g for g in optimizer.param_groups if fusable and g["fused"] is None and g["foreach"] is None]
        try:
            for group in groups:
                group["fused"] = True
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = None

    def _rescale(self, gradients: list[Any], slots: list[int], count: int, max_grad_norm: float) -> None:
        """Balance the gradients, and clip their joint norm."""
        squares = np.square(th.stack(th._foreach_norm(gradients)).tolist())
        if not 1e-20 < squares.min() <= squares.max() < 1e30 and self._device.type != "mps":  # Beyond float32.
            squares = np.square(th.stack(th._foreach_norm(gradients, dtype=th.float64)).tolist())
        require_finite("gradient", squares.sum())
        factors = np.ones(len(slots))
        if self._balanced:
            sizes, rows = self._gradient_sizes(count), np.array(slots)[moved := squares > 0]
            sizes[rows] = now = MEMORY * sizes[rows] + np.stack([squares[moved], factors[moved]], axis=1)
            factors[moved] = np.minimum(np.sqrt(now[:, 1] / (now[:, 0] * count)), 1e30)
        if (norm := math.sqrt(squares @ factors**2)) > max_grad_norm:
            factors *= max_grad_norm / (norm + 1e-6)
        if (factors != 1).any():
            th._foreach_mul_(gradients, self.tensor(factors.astype(np.float32)).unbind())

    @th.no_grad()
    def update_targets(self, rate: float) -> None:
        for network, target in self.agent.followed():
            for source, follower in zip(network.parameters(), target.parameters(), strict=True):
                follower.lerp_(source, rate)
            for source, follower in zip(network.buffers(), target.buffers(), strict=True):
                follower.copy_(source)

    def regress(
        self,
        name: str,
        observations: Observations,
        targets: Array,
        size: int,
        max_grad_norm: float = np.inf,
        picks: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        spared: str | None = None,
    ) -> tuple[list[float], Array]:
        losses, all_errors, kept = [], [], () if spared is None else self._parameters_of(spared)
        targets = self.tensor(targets) if is_numpy(targets) else targets
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            # A change in batch-norm statistics would move the spared network too.
            (values,) = self._run([name], select_rows(observations, rows), None, spared is None)
            values = values if picks is None else values.gather(1, self.tensor(picks.reshape(len(picks), -1)[rows]))
            errors = values.sum(dim=1) - targets[rows]
            loss = (errors.square() if weights is None else self.tensor(weights[rows]) * errors.square()).mean()
            self.step(loss, max_grad_norm, kept)
            losses.append(loss.item())
            all_errors.append(errors.detach())
        return losses, th.cat(all_errors)

    # One network's weights as a vector. These stay in evaluation mode, because dropout or a change in batch-norm
    # statistics would move the network without regard to a trust region.

    def _parameters_of(self, name: str) -> list[th.Tensor]:
        """The trainable ones that the network's outputs depend on."""
        if name not in self._reached:
            trainable = [parameter for parameter in self._policy.parameters() if parameter.requires_grad]
            (outputs,) = self._run([name], _any_batch(self.agent.observation_space), None, False)
            found = th.autograd.grad(outputs.sum(), trainable, allow_unused=True) if outputs.requires_grad else ()
            self._reached[name] = [one for one, grad in zip(trainable, found, strict=False) if grad is not None]
        return self._reached[name]

    def weights(self, name: str) -> np.ndarray:
        return _flattened(self._parameters_of(name))

    def set_weights(self, name: str, weights: np.ndarray) -> None:
        parameters = self._parameters_of(name)
        with th.no_grad():
            for own, part in zip(parameters, self.tensor(weights).split([p.numel() for p in parameters]), strict=True):
                own.copy_(part.view_as(own))

    def linearize(self, name: str, observations: Observations) -> Linearized:
        if not (parameters := self._parameters_of(name)):
            raise ValueError(f"Every weight of the {name} is frozen, so there is nothing to train")
        # The fused LSTMs of oneDNN and cuDNN have no second derivative.
        with th.backends.mkldnn.flags(enabled=False, allow_tf32=None), th.backends.cudnn.flags(enabled=False):
            (outputs,) = self._run([name], observations, None, False)
            # Jᵀ·u is linear in u, so its own pull-back in u is J.
            probe = th.zeros_like(outputs, requires_grad=True)
            pulled = th.cat(
                [one.reshape(-1) for one in th.autograd.grad(outputs, parameters, probe, create_graph=True)]
            )
        return Linearized(
            as_numpy(outputs),
            lambda slopes: _flattened(th.autograd.grad(outputs, parameters, self.tensor(slopes), retain_graph=True)),
            lambda direction: as_numpy(th.autograd.grad(pulled, probe, self.tensor(direction), retain_graph=True)[0]),
        )


def _flattened(tensors: Sequence[th.Tensor]) -> np.ndarray:
    return as_numpy(th.cat([tensor.reshape(-1) for tensor in tensors])) if tensors else np.zeros(0, np.float32)


def _any_batch(space: Any) -> Observations:
    """To trace the graph with. Sampling an observation would advance the space's generator."""
    if isinstance(space, spaces.Dict):
        return {key: _any_batch(part) for key, part in space.items()}
    return np.asarray(getattr(space, "start", np.zeros(space.shape, space.dtype)))[None]
