"""One whole step of the optimizer, which nothing can interrupt: balancing, clipping, and Adam."""

from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import ONE, ZERO
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, record, summing
from sb3_softrl.engines.fast.kernels.machine import Floats, at, start_of
from sb3_softrl.engines.fast.kernels.mlp import INDICES, NUMBERS
from sb3_softrl.engines.interface import MEMORY

# The moments of a weight with no gradient would decay into denormal numbers, on which arithmetic is many times slower.
_NEGLIGIBLE = float32(1e-30)


class State(NamedTuple):
    """Flat vectors, in which tensor i lies from ``ends[i]`` to ``ends[i + 1]``."""

    ends: Any
    weights: Any
    gradient: Any
    mean: Any
    square: Any
    steps: Any  # of each tensor
    sizes: Any  # the normaliser's `gradient_sizes`; empty if gradients are not balanced
    slots: Any  # each tensor's row among them
    work: Any  # room for two numbers for each tensor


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


STATE = record(State, INDICES, NUMBERS, NUMBERS, NUMBERS, NUMBERS, NUMBERS, array(float, 2), INDICES, array(float, 2))
RULE = record(Rule, float, float, float, float, float, float, float, bool, float)
FLAGS = array(bool)


@summing
def _squared_norm(x: Floats, n: int) -> float:
    """In double precision if need be, since a gradient may be of any size before it is balanced."""
    quick, result = ZERO, 0.0
    for k in range(n):
        quick += x[k] * x[k]
    if 1e-20 < quick < 1e30:
        return np.float64(quick)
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


@kernel(NUMBERS, NUMBERS, float)
def follow(target: np.ndarray, source: np.ndarray, rate: float) -> None:
    """Move a target network's weights this share of the way. It is exact at 0 and at 1."""
    share, moved, own = float32(rate), start_of(target), start_of(source)
    for k in range(min(len(target), len(source))):
        moved[k] = own[k] if share == ONE else moved[k] + share * (own[k] - moved[k])


@kernel(STATE, RULE, FLAGS)
def step(state: State, rule: Rule, tensors: np.ndarray) -> float:
    """Update the tensors that are flagged, unless their gradient's norm, which is returned, is not finite."""
    ends, sizes, work, squared_norm = state.ends, state.sizes, state.work, 0.0
    for tensor in range(len(work)):
        length, slot, factor = ends[tensor + 1] - ends[tensor], state.slots[tensor], 1.0
        squared = _squared_norm(at(start_of(state.gradient), ends[tensor]), length) if tensors[tensor] else 0.0
        if not squared < inf:
            return squared
        if squared and len(sizes):
            factor = min(sqrt((MEMORY * sizes[slot, 1] + 1) / ((MEMORY * sizes[slot, 0] + squared) * len(sizes))), 1e30)
        work[tensor, 0], work[tensor, 1] = squared, factor
        squared_norm += squared * factor * factor
    norm = sqrt(squared_norm)
    clip = rule.max_norm / (norm + 1e-6) if norm > rule.max_norm else 1.0
    for tensor in range(len(work)):
        if work[tensor, 0] and len(sizes):
            slot = state.slots[tensor]
            sizes[slot, 0], sizes[slot, 1] = MEMORY * sizes[slot, 0] + work[tensor, 0], MEMORY * sizes[slot, 1] + 1
        if tensors[tensor]:
            _adam(state, tensor, rule, float32(clip * work[tensor, 1]))
    return norm
