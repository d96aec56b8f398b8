"""A multilayer perceptron in NumPy: forward, backward and forward-mode derivatives."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

# The weight, (out, in), and the bias, (out,), of each layer in turn.
Layers = Sequence[tuple[np.ndarray, np.ndarray]]


@lru_cache(maxsize=4)
def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


class Mlp:
    """Linear layers with tanh or ReLU between them. It reads the arrays it is given, and owns none.

    :param layers: The weights.
    :param gradients: Where :meth:`backward` writes, shaped like ``layers``.
    """

    def __init__(self, layers: Layers, gradients: Layers, relu: bool) -> None:
        self._layers = layers
        self._gradients = gradients
        self._relu = relu
        *self._hidden, self._last = [(weight.T, bias) for weight, bias in layers]
        self._zero = np.zeros((), np.float32)

    def forward(self, x: np.ndarray, trace: list[np.ndarray] | None = None) -> np.ndarray:
        """Map (n, in) to (n, out). ``trace`` receives the input of each layer."""
        for weight, bias in self._hidden:
            if trace is not None:
                trace.append(x)
            x = x.dot(weight)
            x += bias
            if self._relu:
                np.maximum(x, self._zero, out=x)
            else:
                np.tanh(x, out=x)
        if trace is not None:
            trace.append(x)
        x = x.dot(self._last[0])
        x += self._last[1]
        return x

    def slopes(self, trace: list[np.ndarray]) -> list[np.ndarray]:
        """The derivative of each hidden activation, from its output."""
        return [h > self._zero if self._relu else 1 - h * h for h in trace[1:]]

    def backward(self, trace: list[np.ndarray], slopes: list[np.ndarray], gradient: np.ndarray) -> None:
        """Turn the gradient in the outputs into the gradient in the weights."""
        ones = _ones(len(gradient))
        for index in reversed(range(len(trace))):
            in_weight, in_bias = self._gradients[index]
            gradient.T.dot(trace[index], out=in_weight)
            ones.dot(gradient, out=in_bias)
            if index:
                gradient = gradient.dot(self._layers[index][0])
                gradient *= slopes[index - 1]

    def tangent(self, trace: list[np.ndarray], slopes: list[np.ndarray], direction: Layers) -> np.ndarray:
        """How fast the outputs change as the weights move along ``direction``."""
        change = trace[0].dot(direction[0][0].T)
        change += direction[0][1]
        for index in range(1, len(trace)):
            change *= slopes[index - 1]
            change = change.dot(self._layers[index][0].T)
            change += trace[index].dot(direction[index][0].T)
            change += direction[index][1]
        return change
