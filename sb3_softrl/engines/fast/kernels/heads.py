"""The action distributions of :mod:`sb3_softrl.policies.distributions`, for one sample at a time."""

from math import exp, expm1, log

import numpy as np
from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import HALF, ONE, TWO, ZERO, tanh
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, summing
from sb3_softrl.engines.fast.kernels.machine import Floats, at, next_uniform, start_of
from sb3_softrl.engines.fast.kernels.mlp import INDICES, NUMBERS, ROWS
from sb3_softrl.engines.fast.kernels.products import total
from sb3_softrl.policies.distributions import HALF_LOG_2PI, NODES, WEIGHTS

# One for each dimension of an action. A choice has `size` logits from `first` on. A normal has its mean at `first`,
# and its log σ at `first + size`.
HEAD = np.dtype([("kind", np.int64), ("first", np.int64), ("size", np.int64)])
CHOICE, NORMAL, SQUASHED = range(3)
HEADS, MASKS = array(HEAD), array(bool, 2)


@inner
def _normalize(logits: Floats, size: int) -> None:
    largest, mass = logits[0], ZERO
    for k in range(size):
        largest = logits[k] if logits[k] > largest else largest
    for k in range(size):
        mass += exp(logits[k] - largest)
    log_mass = log(mass)
    for k in range(size):
        logits[k] = logits[k] - largest - log_mass


@inner
def log_prob(heads: np.ndarray, params: Floats, action: Floats) -> float32:
    """log π(action). The logits among the params become log-probabilities."""
    result = ZERO
    for d in range(len(heads)):
        own, size = at(params, heads[d].first), heads[d].size
        if heads[d].kind != CHOICE:
            z = (action[d] - own[0]) * exp(-own[size])
            result -= HALF * z * z + own[size] + float32(HALF_LOG_2PI)
        elif action[d] >= ZERO and action[d] < size:
            _normalize(own, size)
            result += own[int(action[d])]
        else:
            raise ValueError("An action lies outside the action space")
    return result


@inner
def choice_slopes(
    log_p: Floats, old: Floats, size: int, taken: int, weight: float32, beta: float32, bonus: float32, slopes: Floats
) -> None:
    """The gradient of ``weight·log π + β·KL(old‖π) + bonus·H`` in the logits."""
    entropy, old_mass, largest = ZERO, ONE, old[0]
    if bonus:
        for k in range(size):
            entropy -= exp(log_p[k]) * log_p[k]
    if beta:
        for k in range(size):
            largest = old[k] if old[k] > largest else largest
        for k in range(size):
            slopes[k] = exp(old[k] - largest)
        old_mass = total(slopes, size)
    for k in range(size):
        p = exp(log_p[k])
        in_kl = p - slopes[k] / old_mass if beta else ZERO
        slopes[k] = beta * in_kl - weight * p - bonus * (p * (log_p[k] + entropy))
    slopes[taken] += weight


@inner
def normal_slopes(
    own: Floats, old: Floats, gap: int, taken: float32, weight: float32, beta: float32, bonus: float32, slopes: Floats
) -> None:
    """The same in the mean and in log σ, which lies ``gap`` further on."""
    std = exp(own[gap])
    z = (taken - own[0]) / std
    slopes[0], slopes[gap] = weight * z / std, weight * (z * z - ONE) + bonus
    if beta:
        shift = (own[0] - old[0]) / std
        slopes[0] += beta * shift / std
        slopes[gap] -= beta * (expm1(TWO * (old[gap] - own[gap])) + shift * shift)


@summing
def add_squashing_slopes(own: Floats, gap: int, bonus: float32, slopes: Floats) -> None:
    """Squashing adds ``E log(1 − tanh² u)`` to the entropy, whose derivative in u is ``−2·tanh u``."""
    mean, std, in_mean, in_std = own[0], exp(own[gap]), ZERO, ZERO
    for k in range(len(NODES)):
        slope = -TWO * WEIGHTS[k] * tanh(mean + std * NODES[k])
        in_mean += slope
        in_std += slope * NODES[k]
    slopes[0] += bonus * in_mean
    slopes[gap] += bonus * in_std * std


@kernel(HEADS, ROWS, ROWS, NUMBERS)
def score(heads: np.ndarray, params: np.ndarray, actions: np.ndarray, log_probs: np.ndarray) -> None:
    """:func:`log_prob` of each row."""
    last = heads[len(heads) - 1]
    if params.shape[1] != last.first + last.size + (last.kind != CHOICE) or actions.shape[1] != len(heads):
        raise ValueError("The params or the actions do not fit the action space")
    for row in range(min(len(log_probs), min(len(params), len(actions)))):
        own, action = at(start_of(params), row * params.shape[1]), at(start_of(actions), row * len(heads))
        log_probs[row] = log_prob(heads, own, action)


@kernel(HEADS, ROWS, MASKS, np.intp, np.intp, INDICES)
def choose(heads: np.ndarray, logits: np.ndarray, masks: np.ndarray, draw: int, state: int, out: np.ndarray) -> None:
    """Sample: the allowed choice with the largest logit after Gumbel noise, drawn as NumPy draws it."""
    n_rows, width = logits.shape
    last = heads[len(heads) - 1]
    if len(masks) and (len(masks) != n_rows or masks.shape[1] != width):
        raise ValueError("The masks do not have the shape of the logits")
    if last.first + last.size != width or len(out) != n_rows * len(heads):
        raise ValueError("The logits or the actions do not fit the action space")
    for row in range(n_rows):
        for d in range(len(heads)):
            chosen, best = -1, 0.0
            for k in range(heads[d].first, heads[d].first + heads[d].size):
                noisy = logits[row, k] - log(-log(1 - next_uniform(draw, state)))
                if (len(masks) == 0 or masks[row, k]) and (chosen < 0 or noisy > best):
                    chosen, best = k - heads[d].first, noisy
            out[row * len(heads) + d] = max(chosen, 0)


@kernel(ROWS, ROWS)
def add_noise(params: np.ndarray, normal: np.ndarray) -> None:
    """Sample: turn standard normal numbers into ``mean + σ·normal``."""
    n_rows, size = normal.shape
    if len(params) != n_rows or params.shape[1] != 2 * size:
        raise ValueError("The params or the noise do not fit the action space")
    for row in range(n_rows):
        for d in range(size):
            normal[row, d] = params[row, d] + exp(params[row, size + d]) * normal[row, d]
