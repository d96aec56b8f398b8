"""A torch optimizer that a kernel steps. Its state and hyper-parameters stay its own."""

from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.coordinates import Coordinates
from sb3_softrl.engines.fast.flat import FlatWeights, adopt, aligned_zeros
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.optimizer import SCALED, Rule, Scales, State

_UNSCALED = Scales(np.zeros(0, SCALED), np.zeros(0, np.float32), np.zeros((0, 2)))


class FlatOptimizer:
    """:param boundaries: Indices that cut the parameters into networks, each of which can be stepped alone."""

    def __init__(self, weights: FlatWeights, optimizer: th.optim.Optimizer, boundaries: Sequence[int]) -> None:
        self._weights, self._optimizer, self.boundaries = weights, optimizer, boundaries
        self._kernel = compiling.load().step
        self._is_adam = isinstance(optimizer, th.optim.Adam | th.optim.AdamW)
        self.gradient, mean, square = (aligned_zeros(len(weights.data)) for _ in range(3))
        steps = np.zeros(len(weights.parameters), np.float32)
        self._state = State(np.array(weights.ends, np.int64), weights.data, self.gradient, mean, square, steps)
        moments = {"exp_avg": mean, "exp_avg_sq": square} if self._is_adam else {"square_avg": square}
        views = {"step": [steps[index, ...] for index in range(len(steps))]}
        views |= {key: weights.views(vector) for key, vector in moments.items()}
        self._gradients = list(map(th.from_numpy, weights.views(self.gradient)))
        for index, parameter in enumerate(weights.parameters):
            parameter.grad, state = self._gradients[index], optimizer.state[parameter]
            state.update({key: adopt(parts[index], state.get(key)) for key, parts in views.items()})
        self._coordinates: Coordinates | None = None
        self._scales, self._records = _UNSCALED, list[list[float]]()

    def backward(self, loss: th.Tensor) -> set[int]:
        """Run autograd. The gradient becomes what it finds in the weights themselves, as under a penalty on them.

        Returns the networks in which it found any.
        """
        parameters, reached = self._weights.parameters, set()
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        self.gradient.fill(0)
        for index, (parameter, view) in enumerate(zip(parameters, self._gradients, strict=True)):
            if parameter.grad is not None:
                view.copy_(parameter.grad)
                reached.add(bisect(self.boundaries, index) - 1)
            parameter.grad = view
        return reached

    def stepping(self, max_grad_norm: float, coordinates: Coordinates | None) -> "FlatOptimizer":
        """For ``with``, which gives the function that steps. The settings are read now."""
        group = self._optimizer.param_groups[0]
        rate, penalty, sign = float(group["lr"]), float(group["weight_decay"]), -1.0 if group["maximize"] else 1.0
        beta1, beta2 = map(float, group["betas"] if self._is_adam else (0, group["alpha"]))
        l2, decay = (0.0, rate * penalty) if group.get("decoupled_weight_decay") else (penalty, 0.0)
        rule = Rule(rate, beta1, beta2, float(group["eps"]), l2, decay, sign, self._is_adam, float(max_grad_norm))
        if coordinates is not self._coordinates:
            self._scales, self._records = (_UNSCALED, []) if coordinates is None else self._pack(coordinates)
            self._coordinates = coordinates
        #: What the kernel ``step`` takes, before the tensors to update.
        self.arguments = self._state, rule, self._scales
        return self

    def _pack(self, coordinates: Coordinates) -> tuple[Scales, list[list[float]]]:
        layers, units = [], [_UNSCALED.units]
        for layer, arrays in coordinates.layers.items():
            n_out, n_in = layer.weight.shape
            layers.append((self._weights.indices[layer.weight], n_in, n_out, sum(map(len, units))))
            units += map(np.ravel, arrays)
        records = [coordinates.norms[parameter] for parameter in self._weights.parameters]
        return Scales(
            np.array(layers, SCALED), np.concatenate(units, dtype=np.float32), np.array(records, float)
        ), records

    def __enter__(self) -> Callable[[int, int], None]:
        if self._records:
            self._scales.norms[:] = self._records
        return self._step

    def _step(self, first: int, last: int) -> None:
        """Clip the gradient of networks ``first`` to ``last`` by its joint norm, and update them."""
        bounds = self.boundaries
        require_finite("gradient", self._kernel(*self.arguments, bounds[first], bounds[last + 1]))

    def __exit__(self, *_: Any) -> None:
        self._weights.mark_changed()
        if self._records:
            for record, values in zip(self._records, self._scales.norms.tolist(), strict=True):
                record[:] = values
