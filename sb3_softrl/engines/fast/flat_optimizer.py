"""A torch optimizer that a kernel steps. Its state and hyper-parameters stay its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.flat import FlatWeights, adopt, aligned_zeros
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.optimizer import Rule, State


class FlatOptimizer:
    """:param sizes: The normaliser's ``gradient_sizes``, or no rows if gradients are not to be balanced."""

    def __init__(self, weights: FlatWeights, optimizer: th.optim.Optimizer, sizes: np.ndarray) -> None:
        self._weights, self._optimizer, self.mark_changed = weights, optimizer, weights.mark_changed
        self._kernel, count = compiling.load().step, len(weights.parameters)
        self._is_adam = isinstance(optimizer, th.optim.Adam | th.optim.AdamW)
        self.gradient, mean, square = (aligned_zeros(len(weights.data)) for _ in range(3))
        steps, ends = np.zeros(count, np.float32), np.array(weights.ends, np.int64)
        slots = np.argsort([weights.indices[parameter] for parameter in optimizer.param_groups[0]["params"]])
        self.state = State(ends, weights.data, self.gradient, mean, square, steps, sizes, slots, np.zeros((count, 2)))
        moments = {"exp_avg": mean, "exp_avg_sq": square} if self._is_adam else {"square_avg": square}
        views = {"step": [steps[index, ...] for index in range(count)]}
        views |= {key: weights.views(vector) for key, vector in moments.items()}
        self._gradients = list(map(th.from_numpy, weights.views(self.gradient)))
        for index, parameter in enumerate(weights.parameters):
            parameter.grad, state = self._gradients[index], optimizer.state[parameter]
            state.update({key: adopt(parts[index], state.get(key)) for key, parts in views.items()})

    @contextmanager
    def gathering(self) -> Iterator[np.ndarray]:
        """Around a backward pass: the gradient starts at 0, and gains what autograd finds in the weights themselves.

        Yields a flag for each parameter, and sets those in which autograd found any, as under a penalty on them.
        """
        parameters = self._weights.parameters
        for parameter in parameters:
            parameter.grad = None
        self.gradient.fill(0)
        yield (reached := np.zeros(len(parameters), bool))
        for index, (parameter, view) in enumerate(zip(parameters, self._gradients, strict=True)):
            if parameter.grad is not None:
                view += parameter.grad
                reached[index] = True
            parameter.grad = view

    def rule(self, max_grad_norm: float) -> Rule:
        """The optimizer's present settings."""
        group = self._optimizer.param_groups[0]
        rate, penalty, sign = float(group["lr"]), float(group["weight_decay"]), -1.0 if group["maximize"] else 1.0
        beta1, beta2 = group["betas"] if self._is_adam else (0, group["alpha"])
        l2, decay = (0.0, rate * penalty) if group.get("decoupled_weight_decay") else (penalty, 0.0)
        numbers = rate, float(beta1), float(beta2), float(group["eps"]), l2, decay, sign
        return Rule(*numbers, self._is_adam, float(max_grad_norm))

    def step(self, rule: Rule, tensors: np.ndarray) -> None:
        """Balance and clip the gradient of the parameters that are flagged, and update them."""
        norm = self._kernel(self.state, rule, tensors)
        self.mark_changed()
        require_finite("gradient", norm)
