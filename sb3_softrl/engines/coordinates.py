"""Stepping a network as if its inputs and outputs were standardised, while its weights stay in the env's units."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch as th
from torch import nn

from sb3_softrl.common.errors import require_finite

# A NumPy array, or a tensor on another device.
Array = Any


def memory_of(tensor: th.Tensor) -> Array:
    """The tensor's numbers, through NumPy where it can reach them, since its calls are quicker."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()


class Units(NamedTuple):
    """A linear layer ``W·x + b`` written as ``gain·(W̃·(x − centre)/scale + b̃) + shift``. The methods work in place."""

    centre: Array  # (in,)
    factor: Array  # (out, in): gain/scale
    gain: Array  # (out,)
    shift: Array  # (out,)

    def to_standard(self, weight: Array, bias: Array) -> None:
        bias += weight @ self.centre - self.shift
        bias /= self.gain
        weight /= self.factor

    def to_raw(self, weight: Array, bias: Array) -> None:
        self.push(weight, bias)
        bias += self.shift

    def push(self, weight: Array, bias: Array) -> None:
        """From a change in (W̃, b̃) to the change in (W, b)."""
        weight *= self.factor
        bias *= self.gain
        bias -= weight @ self.centre

    def pull(self, weight: Array, bias: Array) -> None:
        """From the gradient in (W, b) to the gradient in (W̃, b̃): the transpose of :meth:`push`."""
        weight -= bias[:, None] * self.centre
        weight *= self.factor
        bias *= self.gain


class StandardStep(NamedTuple):
    layers: list[tuple[Units, tuple[Array, Array], tuple[Array, Array]]]  # with their weights, and their gradients
    gradients: list[tuple[Array, list[float]]]  # with their records of norms
    n_parameters: int

    def take(self, step: Callable[..., None], *arguments: Any) -> None:
        """Call what clips the gradients and steps the optimizer, while they and the weights are standardised."""
        for units, _, gradients in self.layers:
            units.pull(*gradients)
        self._balance()
        before = [(array, array * 1) for _, weights, _ in self.layers for array in weights]
        try:
            for units, weights, _ in self.layers:
                units.to_standard(*weights)
            step(*arguments)
            for units, weights, _ in self.layers:
                units.to_raw(*weights)
        except BaseException:  # Not even Ctrl-C may leave weights in the wrong units.
            for array, copy in before:
                array[...] = copy
            raise

    def _balance(self) -> None:
        """Divide each gradient by its root mean square so far, so that all of them together have a norm near 1.

        The terms of a loss grow with the reward by different powers. Undivided, one takes up all of ``max_grad_norm``,
        or falls below Adam's ε.
        """
        norms = [
            scipy.linalg.blas.snrm2(one.ravel()) if type(one) is np.ndarray else float(one.norm())
            for one, _ in self.gradients
        ]
        require_finite("gradient", sum(norms))
        for (gradient, record), norm in zip(self.gradients, norms, strict=True):
            if norm:
                record[:] = total, count = record[0] + norm * norm, record[1] + 1
                gradient *= math.sqrt(count / (total * self.n_parameters))


class Coordinates:
    """The units of some of a policy's layers.

    :param norms: For each parameter, the sum of its gradients' squared norms and their number. Steps add to it.
    :param critic_weight: What scales the critic's gradient on its way into layers that the actor uses too.
    """

    def __init__(
        self, layers: Mapping[nn.Linear, Units], norms: Mapping[th.Tensor, list[float]], critic_weight: float = 1.0
    ) -> None:
        self.layers = layers
        self.critic_weight = critic_weight
        self.norms = norms
        self._placed = [
            (layer.weight, layer.bias, Units._make(memory_of(layer.weight.new_tensor(array)) for array in units))
            for layer, units in layers.items()
        ]

    def stepper(self, gradients: Mapping[th.Tensor, Array]) -> StandardStep:
        """For the parameters that have these gradients. It serves as long as the memory of both stays where it is."""
        layers = [
            (units, (memory_of(weight), memory_of(bias)), (gradients[weight], gradients[bias]))
            for weight, bias, units in self._placed
            if weight in gradients and bias in gradients
        ]
        records = [(gradient, self.norms[one]) for one, gradient in gradients.items() if one in self.norms]
        return StandardStep(layers, records, len(self.norms))

    def convert(self, vector: np.ndarray, parameters: Sequence[th.Tensor], how: Callable[..., None]) -> np.ndarray:
        """A flat vector over ``parameters``, after ``Units.push`` or ``Units.pull``."""
        result = vector.astype(np.float64)
        parts = np.split(result, list(accumulate(parameter.numel() for parameter in parameters)))
        views = {one: part.reshape(one.shape) for one, part in zip(parameters, parts, strict=False)}
        for layer, units in self.layers.items():
            if layer.weight in views and layer.bias in views:
                how(units, views[layer.weight], views[layer.bias])
        return result.astype(np.float32)
