"""SoftQL's proposal, which ``agent/mixture.py`` writes out. Its params are (B, C, 1 + 2d), and within their bounds."""

from math import log

import numpy as np
from numpy import float32

from sb3_softrl.agent.mixture import UNIFORM_SHARE
from sb3_softrl.engines.fast.kernels.activations import HALF, ONE, TWO, ZERO, exp, tanh
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel
from sb3_softrl.engines.fast.kernels.mlp import ROWS

_BLOCKS = array(float32, 3)
# The rows of `work`, (4, C, d). The first has each component's share, in its first column.
_SHARE, _SCALE, _BELOW, _INSIDE = range(4)


@inner
def _sigmoid(x: float32) -> float32:
    return HALF + HALF * tanh(HALF * x)


@inner
def _prepare(params: np.ndarray, row: int, work: np.ndarray) -> None:
    total, size = ZERO, work.shape[2]
    for c in range(params.shape[1]):
        total += exp(params[row, c, 0])
    for c in range(params.shape[1]):
        work[_SHARE, c, 0] = exp(params[row, c, 0]) / total * (1 - UNIFORM_SHARE)
        for d in range(size):
            work[_SCALE, c, d] = scale = exp(params[row, c, 1 + size + d])
            work[_BELOW, c, d] = below = _sigmoid((-ONE - params[row, c, 1 + d]) / scale)
            work[_INSIDE, c, d] = _sigmoid((ONE - params[row, c, 1 + d]) / scale) - below


@inner
def _densities(params: np.ndarray, actions: np.ndarray, row: int, work: np.ndarray, parts: np.ndarray) -> None:
    """``parts``, (C + 1, n), receives each component's part of each action's density, and then their sum."""
    count, size, last = actions.shape[1], work.shape[2], params.shape[1]
    for j in range(count):
        parts[last, j] = UNIFORM_SHARE * 0.5**size
    for c in range(last):
        for j in range(count):
            parts[c, j] = work[_SHARE, c, 0]
        for d in range(size):
            gain, height = ONE / work[_SCALE, c, d], ONE / (work[_SCALE, c, d] * work[_INSIDE, c, d])
            for j in range(count):
                tail = exp(-abs(actions[row, j, d] - params[row, c, 1 + d]) * gain)
                parts[c, j] *= height * tail / ((ONE + tail) * (ONE + tail))
        for j in range(count):
            parts[last, j] += parts[c, j]


@kernel(_BLOCKS, _BLOCKS, _BLOCKS, array(float, 2), _BLOCKS, array(float, 2))
def propose(
    params: np.ndarray,
    points: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
    work: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Write ``transform(points)`` into ``actions``, and their ``log_prob``."""
    for row in range(len(params)):
        _prepare(params, row, work)
        for j in range(points.shape[1]):
            c, passed = 0, work[_SHARE, 0, 0]
            while c < params.shape[1] and passed < points[row, j, 0]:
                c += 1
                passed += work[_SHARE, min(c, params.shape[1] - 1), 0]
            for d in range(work.shape[2]):
                action = 2.0 * points[row, j, 1 + d] - 1
                if c < params.shape[1]:
                    mass = min(max(work[_BELOW, c, d] + points[row, j, 1 + d] * work[_INSIDE, c, d], 1e-7), 1 - 1e-7)
                    action = params[row, c, 1 + d] + work[_SCALE, c, d] * log(mass / (1 - mass))
                actions[row, j, d] = min(max(action, -1.0), 1.0)
        _densities(params, actions, row, work, parts)
        for j in range(points.shape[1]):
            log_probs[row, j] = log(parts[params.shape[1], j])


@kernel(_BLOCKS, _BLOCKS, ROWS, _BLOCKS, _BLOCKS, array(float, 2))
def mixture_slopes(
    params: np.ndarray,
    actions: np.ndarray,
    weights: np.ndarray,
    slopes: np.ndarray,
    work: np.ndarray,
    parts: np.ndarray,
) -> float:
    """Returns ``−Σ weights·log_prob(actions)``, and writes its gradient in the params."""
    loss, size, last = 0.0, work.shape[2], params.shape[1]
    for row in range(len(params)):
        _prepare(params, row, work)
        _densities(params, actions, row, work, parts)
        total = 0.0
        for j in range(actions.shape[1]):
            loss -= weights[row, j] * log(parts[last, j])
            total += weights[row, j] * (1 - UNIFORM_SHARE * 0.5**size / parts[last, j])
        for c in range(last):
            own = 0.0
            for j in range(actions.shape[1]):
                parts[c, j] *= weights[row, j] / parts[last, j]  # The weight that this component answers for.
                own += parts[c, j]
            slopes[row, c, 0] = total * work[_SHARE, c, 0] / (1 - UNIFORM_SHARE) - own
            for d in range(size):
                location, scale, below, inside = (
                    params[row, c, 1 + d],
                    work[_SCALE, c, d],
                    work[_BELOW, c, d],
                    work[_INSIDE, c, d],
                )
                at_low, at_high = below * (ONE - below) / inside, (below + inside) * (ONE - below - inside) / inside
                in_location = own * (at_high - at_low)
                in_log_scale = own * (((ONE - location) * at_high + (ONE + location) * at_low) / scale - ONE)
                for j in range(actions.shape[1]):
                    z = (actions[row, j, d] - location) / scale
                    in_location += parts[c, j] * tanh(z / TWO)
                    in_log_scale += parts[c, j] * tanh(z / TWO) * z
                slopes[row, c, 1 + d], slopes[row, c, 1 + size + d] = -in_location / scale, -in_log_scale
    return loss
