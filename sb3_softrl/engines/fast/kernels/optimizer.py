"""One whole step of the optimizer, which nothing can interrupt: autoscale's coordinates, clipping, and Adam."""

from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import ONE, ZERO
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, record, summing
from sb3_softrl.engines.fast.kernels.machine import Floats, at, start_of
from sb3_softrl.engines.fast.kernels.mlp import INDICES, NUMBERS
from sb3_softrl.engines.fast.kernels.products import dot

# The moments of a weight with no gradient would decay into denormal numbers, on which arithmetic is many times slower.
_NEGLIGIBLE = float32(1e-30)
# A layer that is stepped in standardised coordinates: its weight's index, and where its Units lie, end to end.
SCALED = np.dtype([(name, np.int64) for name in ("tensor", "n_in", "n_out", "start")])
_PULL, _TO_STANDARD, _TO_RAW = range(3)


class State(NamedTuple):
    """Flat vectors, in which tensor i lies from ``ends[i]`` to ``ends[i + 1]``."""

    ends: Any
    weights: Any
    gradient: Any
    mean: Any
    square: Any
    steps: Any  # of each tensor


class Rule(NamedTuple):
    """Adam and AdamW. RMSprop has β₁ = 0, and does not correct the bias of its average."""

    rate: float
    beta1: float
    beta2: float
    epsilon: float
    l2: float
    decay: float
    sign: float
    corrects: bool
    max_norm: float


class Scales(NamedTuple):
    """What :class:`sb3_softrl.engines.coordinates.Coordinates` holds. Without autoscale, all are empty."""

    layers: Any
    units: Any
    norms: Any  # for each tensor: the sum of its gradients' squared norms, and their number


STATE = record(State, INDICES, NUMBERS, NUMBERS, NUMBERS, NUMBERS, NUMBERS)
RULE = record(Rule, float, float, float, float, float, float, float, bool, float)
SCALES = record(Scales, array(SCALED), NUMBERS, array(np.float64, 2))


@summing
def _convert(scales: Scales, ends: np.ndarray, first: int, stop: int, vector: Floats, how: int) -> None:
    """The methods of ``Units``, on each scaled layer among tensors ``first`` to ``stop − 1``."""
    for index in range(len(scales.layers)):
        layer = scales.layers[index]
        n_in, n_out, centre = layer.n_in, layer.n_out, at(start_of(scales.units), layer.start)
        gain, bias = at(centre, n_in + n_out * n_in), at(vector, ends[layer.tensor + 1])
        for i in range(n_out if layer.tensor >= first and layer.tensor < stop else 0):
            row, factor = at(vector, ends[layer.tensor] + i * n_in), at(centre, n_in + i * n_in)
            own, shift, offset = bias[i], gain[n_out + i], ZERO
            if how == _PULL:
                for k in range(n_in):
                    row[k] = (row[k] - own * centre[k]) * factor[k]
                bias[i] = own * gain[i]
            elif how == _TO_STANDARD:
                for k in range(n_in):
                    offset += row[k] * centre[k]
                    row[k] /= factor[k]
                bias[i] = (own + (offset - shift)) / gain[i]
            else:
                for k in range(n_in):
                    row[k] *= factor[k]
                    offset += row[k] * centre[k]
                bias[i] = own * gain[i] - offset + shift


@summing
def _squared_norm(x: Floats, n: int) -> float:
    """In double precision, since a gradient may be of any size before it is balanced."""
    result = 0.0
    for k in range(n):
        result += np.float64(x[k]) * np.float64(x[k])
    return result


@inner
def _adam(state: State, tensor: int, rule: Rule, clip: float32) -> None:
    state.steps[tensor] += ONE
    count, start = np.float64(state.steps[tensor]), state.ends[tensor]
    rate = float32(rule.rate / (1 - rule.beta1**count))
    unbias = float32(1 / sqrt(1 - rule.beta2**count) if rule.corrects else 1.0)
    beta1, beta2 = float32(rule.beta1), float32(rule.beta2)
    share1, share2 = float32(1 - rule.beta1), float32(1 - rule.beta2)
    sign, l2, epsilon, kept = float32(rule.sign), float32(rule.l2), float32(rule.epsilon), float32(1 - rule.decay)
    weights, gradient = at(start_of(state.weights), start), at(start_of(state.gradient), start)
    means, squares = at(start_of(state.mean), start), at(start_of(state.square), start)
    for k in range(state.ends[tensor + 1] - start):
        gradient[k] = clipped = clip * gradient[k]
        g = sign * clipped + l2 * weights[k]
        mean, square = beta1 * means[k] + share1 * g, beta2 * squares[k] + share2 * g * g
        means[k], squares[k] = mean if abs(mean) > _NEGLIGIBLE else ZERO, square if square > _NEGLIGIBLE else ZERO
        weights[k] = kept * weights[k] - rate * mean / (unbias * sqrt(square) + epsilon)


@kernel(STATE, RULE, SCALES, int, int)
def step(state: State, rule: Rule, scales: Scales, first: int, stop: int) -> float:
    """Update tensors ``first`` to ``stop − 1``, unless their gradient's norm, which is returned, is not finite."""
    ends, gradient, weights = state.ends, start_of(state.gradient), start_of(state.weights)
    own, size = at(gradient, ends[first]), ends[stop] - ends[first]
    if len(scales.norms):
        _convert(scales, ends, first, stop, gradient, _PULL)
        squared = _squared_norm(own, size)
        if not squared < inf:
            return squared
        for tensor in range(first, stop):  # As `StandardStep` balances them.
            part, length = at(gradient, ends[tensor]), ends[tensor + 1] - ends[tensor]
            squared = _squared_norm(part, length)
            if squared:
                scales.norms[tensor, 0] += squared
                scales.norms[tensor, 1] += 1
                factor = sqrt(scales.norms[tensor, 1] / (scales.norms[tensor, 0] * len(scales.norms)))
                for k in range(length):
                    part[k] = part[k] * factor
    norm = np.float64(sqrt(dot(own, own, size)))
    if norm < inf:
        _convert(scales, ends, first, stop, weights, _TO_STANDARD)
        for tensor in range(first, stop):
            _adam(state, tensor, rule, float32(rule.max_norm / (norm + 1e-6) if norm > rule.max_norm else 1.0))
        _convert(scales, ends, first, stop, weights, _TO_RAW)
    return norm
