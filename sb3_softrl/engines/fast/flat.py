"""Torch parameters and Adam's state as views of flat NumPy vectors, so that both libraries see one memory."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch as th
from torch.autograd.graph import increment_version
from torch.optim.adam import adam

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.coordinates import Coordinates

# The moments of a weight with no gradient decay into denormal numbers, on which arithmetic is many times slower.
# Those far below Adam's ε are zeroed often enough that they never get there.
_FLUSH_EVERY = 64
_NEGLIGIBLE = 1e-30


class FlatWeights:
    """Moves parameters into one vector, ``data``, and leaves each of them a view of its part."""

    def __init__(self, parameters: Sequence[th.Tensor]) -> None:
        self.parameters = list(parameters)
        self._ends = list(accumulate((parameter.numel() for parameter in parameters), initial=0))
        self.data = self.new_vector()
        for parameter, view in zip(parameters, self.views(self.data), strict=True):
            parameter.data = _adopt(view, parameter)

    def new_vector(self) -> np.ndarray:
        # Torch aligns it for SIMD. No one else sees this tensor, so `share_memory()` cannot move it.
        return th.zeros(self._ends[-1], dtype=th.float32, device="cpu").numpy()

    def span(self, first: int, stop: int) -> slice:
        """Where parameters ``first`` to ``stop − 1`` lie in a vector."""
        return slice(self._ends[first], self._ends[stop])

    def views(self, vector: np.ndarray) -> list[np.ndarray]:
        """A vector cut into the shapes of the leading parameters, as many as it holds."""
        return [
            vector[start:stop].reshape(parameter.shape)
            for parameter, (start, stop) in zip(self.parameters, pairwise(self._ends), strict=True)
            if stop <= len(vector)
        ]

    def mark_changed(self) -> None:
        """Tell autograd of a write, so that a graph built before it fails and gives no stale gradient."""
        increment_version(self.parameters)


class FlatAdam:
    """Steps ``optimizer`` with one pass over flat vectors. Its state and hyper-parameters stay the optimizer's own.

    :param boundaries: Indices that cut the parameters into networks, each of which can be stepped alone.
    """

    def __init__(self, weights: FlatWeights, optimizer: th.optim.Optimizer, boundaries: Sequence[int]) -> None:
        self._weights = weights
        self._optimizer = optimizer
        self._boundaries = boundaries
        self.gradient, self._mean, self._square = (weights.new_vector() for _ in range(3))
        self._steps = np.zeros(len(weights.parameters), np.float32)
        views = zip(*map(weights.views, (self.gradient, self._mean, self._square)), strict=True)
        for index, (parameter, (gradient, mean, square)) in enumerate(zip(weights.parameters, views, strict=True)):
            parameter.grad = th.from_numpy(gradient)
            state = optimizer.state[parameter]
            for key, view in (("step", self._steps[index, ...]), ("exp_avg", mean), ("exp_avg_sq", square)):
                state[key] = _adopt(view, state.get(key))
        self._gradients = [parameter.grad for parameter in weights.parameters]
        pairs = list(zip(weights.parameters, weights.views(self.gradient), strict=True))
        self._stepper = lru_cache(maxsize=4)(
            lambda coordinates, first, last: coordinates.stepper(dict(pairs[boundaries[first] : boundaries[last + 1]]))
        )
        # For each run of networks: its gradient, its step counts, and the arguments of torch's kernel.
        self._runs = {
            (first, last): self._describe(boundaries[first], boundaries[last + 1])
            for first in range(len(boundaries) - 1)
            for last in range(first, len(boundaries) - 1)
        }

    def _describe(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray, list[list[th.Tensor]]]:
        span = self._weights.span(first, stop)
        vectors = (self._weights.data, self.gradient, self._mean, self._square)
        tensors = [[th.from_numpy(vector[span])] for vector in vectors]
        return self.gradient[span], self._steps[first:stop], [*tensors, [], [th.from_numpy(self._steps[first, ...])]]

    def span(self, network: int) -> slice:
        return self._weights.span(self._boundaries[network], self._boundaries[network + 1])

    @contextmanager
    def taking_gradients(self) -> Iterator[tuple[np.ndarray, set[int]]]:
        """Around ``backward()``. Yields a vector to add gradients to, and a set for the networks that get any.

        A loss may also read the weights themselves, as a penalty on them does. What autograd finds there is added too.
        """
        parameters, total, reached = self._weights.parameters, np.zeros_like(self.gradient), set[int]()
        for parameter in parameters:
            parameter.grad = None
        yield total, reached
        for index, (parameter, view) in enumerate(zip(parameters, self._gradients, strict=True)):
            if parameter.grad is not None:
                total[self._weights.span(index, index + 1)] += parameter.grad.numpy().ravel()
                reached.add(bisect(self._boundaries, index) - 1)
            parameter.grad = view
        self.gradient[:] = total

    def step(self, first: int, last: int, max_grad_norm: float, coordinates: Coordinates | None) -> None:
        """Clip the gradient of networks ``first`` to ``last`` by its joint norm, and update them."""
        if coordinates is not None:
            return self._stepper(coordinates, first, last).take(self.step, first, last, max_grad_norm, None)
        gradient, steps, _ = self._runs[first, last]
        norm = math.sqrt(gradient.dot(gradient))
        require_finite("gradient", norm)
        if norm > max_grad_norm:
            gradient *= max_grad_norm / (norm + 1e-6)
        steps += 1
        together = steps[0] == steps[-1]
        group, kernel = self._optimizer.param_groups[0], _adam_kernel()
        for run in [(first, last)] if together else [(one, one) for one in range(first, last + 1)]:
            kernel(
                *self._runs[run][2],
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        if int(steps[0]) % _FLUSH_EVERY == 0:
            for moment in (self._mean, self._square):
                moment *= np.abs(moment) > _NEGLIGIBLE
        self._weights.mark_changed()


def _public_adam(*tensors: Any, **settings: Any) -> None:
    """One step of Adam whose count has been raised already. Torch's function raises the count too."""
    weights, gradients, means, squares, maxima, steps = tensors
    adam(weights, gradients, means, squares, maxima, [step - 1 for step in steps], foreach=False, **settings)


@cache
def _adam_kernel() -> Callable[..., None]:
    """Torch's fused kernel is several times faster, but private. It is used only if it gives the public result."""

    def result(kernel: Callable[..., None]) -> th.Tensor:
        rows = th.tensor([[1.0, -2.0], [0.5, 3.0], [0.25, -1.0], [2.0, 4.0]], dtype=th.float32, device="cpu")
        settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3, "eps": 0.2}
        kernel(*([row] for row in rows), [], [rows.new_tensor(3.0)], **settings, amsgrad=False, maximize=False)
        return rows[[0, 2, 3]]

    with suppress(AttributeError, TypeError, RuntimeError):
        if th.allclose(result(th._fused_adam_), result(_public_adam)):
            return th._fused_adam_
    return _public_adam


def _adopt(view: np.ndarray, tensor: th.Tensor | None) -> th.Tensor:
    """A tensor on the memory of ``view``, holding the value of ``tensor``."""
    if tensor is not None:
        view[...] = tensor.detach().numpy()
    return th.from_numpy(view)
