"""LayerNorm, ``y = γ·x̂ + β`` with ``x̂ = (x − mean)/σ`` over the ``size`` units of each of ``n`` samples.

``weights`` holds γ and then β. ``spare`` has four rows of ``n`` numbers. The first two receive the mean and 1/σ.
"""

from math import sqrt

from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import ONE, ZERO
from sb3_softrl.engines.fast.kernels.compiling import inner, summing
from sb3_softrl.engines.fast.kernels.machine import Floats, at
from sb3_softrl.engines.fast.kernels.products import fill


@inner
def _measure(x: Floats, size: int, n: int, epsilon: float32, spare: Floats) -> None:
    mean, inverse, share = spare, at(spare, n), float32(1 / size)
    fill(spare, 2 * n, ZERO)
    for i in range(size):
        for j in range(n):
            mean[j] += share * x[i * n + j]
    for i in range(size):
        for j in range(n):
            inverse[j] += share * (x[i * n + j] - mean[j]) * (x[i * n + j] - mean[j])
    for j in range(n):
        inverse[j] = ONE / sqrt(inverse[j] + epsilon)


@inner
def _through(x: Floats, v: Floats, size: int, n: int, spare: Floats) -> None:
    """``v ← (v − mean(v) − x̂·mean(v·x̂))/σ``: the product with x̂'s Jacobian, which is symmetric."""
    mean, inverse, level, along, share = spare, at(spare, n), at(spare, 2 * n), at(spare, 3 * n), float32(1 / size)
    fill(level, 2 * n, ZERO)
    for i in range(size):
        for j in range(n):
            level[j] += share * v[i * n + j]
            along[j] += share * v[i * n + j] * (x[i * n + j] - mean[j]) * inverse[j]
    for i in range(size):
        for j in range(n):
            v[i * n + j] = (v[i * n + j] - level[j] - (x[i * n + j] - mean[j]) * inverse[j] * along[j]) * inverse[j]


@inner
def norm_forward(x: Floats, y: Floats, weights: Floats, size: int, n: int, epsilon: float32, spare: Floats) -> None:
    _measure(x, size, n, epsilon, spare)
    for i in range(size):
        gamma, beta = weights[i], weights[size + i]
        for j in range(n):
            y[i * n + j] = gamma * (x[i * n + j] - spare[j]) * spare[n + j] + beta


@summing
def norm_backward(
    x: Floats,
    in_x: Floats,
    in_y: Floats,
    weights: Floats,
    gradient: Floats,
    to_weights: bool,
    size: int,
    n: int,
    epsilon: float32,
    spare: Floats,
) -> None:
    """From the gradient in y: write that in x, and add that in the weights to ``gradient``."""
    _measure(x, size, n, epsilon, spare)
    for i in range(size):
        gamma, in_gamma, in_beta = weights[i], ZERO, ZERO
        for j in range(n):
            in_gamma += in_y[i * n + j] * (x[i * n + j] - spare[j]) * spare[n + j]
            in_beta += in_y[i * n + j]
            in_x[i * n + j] = gamma * in_y[i * n + j]
        if to_weights:
            gradient[i] += in_gamma
            gradient[size + i] += in_beta
    _through(x, in_x, size, n, spare)


@inner
def norm_push(
    x: Floats,
    x_change: Floats,
    y_change: Floats,
    weights: Floats,
    changes: Floats,
    size: int,
    n: int,
    epsilon: float32,
    spare: Floats,
) -> None:
    """How fast y changes with x and the weights. ``x_change`` is spoilt."""
    _measure(x, size, n, epsilon, spare)
    _through(x, x_change, size, n, spare)
    norm_forward(x, y_change, changes, size, n, epsilon, spare)
    for i in range(size):
        for j in range(n):
            y_change[i * n + j] += weights[i] * x_change[i * n + j]
