"""The action distributions of :mod:`sb3_softrl.agent.distributions`, with their derivatives."""

import math
from math import inf, log
from typing import NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.agent.distributions import HALF_LOG_2PI, NODES, WEIGHTS
from sb3_softrl.engines.fast.kernels import mlp
from sb3_softrl.engines.fast.kernels.activations import HALF, ONE, TWO, ZERO, exp, tanh
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, summing
from sb3_softrl.engines.fast.kernels.machine import Floats, at, next_uniform, start_of
from sb3_softrl.engines.fast.kernels.mlp import INDICES, NUMBERS, ROWS
from sb3_softrl.engines.fast.kernels.products import fill

# One for each dimension of an action. A choice has `size` logits from `first` on. A normal has its mean at `first`,
# and its log σ at `first + size`.
HEAD = np.dtype([("kind", np.int64), ("first", np.int64), ("size", np.int64)])
CHOICE, NORMAL, SQUASHED = range(3)
HEADS, MASKS = array(HEAD), array(bool, 2)


class Chunk(NamedTuple):
    """``count`` samples. Each matrix has a row of ``n`` numbers for each param, or for each dimension of an action."""

    n: int
    count: int  # type: ignore[assignment]
    params: Floats
    old: Floats
    actions: Floats
    slopes: Floats  # like `params`
    weights: Floats  # one row: the loss's derivative in log π
    spare: Floats  # two rows


@inner
def _normalize(logits: Floats, size: int, chunk: Chunk) -> None:
    """Turn ``size`` rows of logits into log-probabilities."""
    n, count, largest, mass = chunk.n, chunk.count, chunk.spare, at(chunk.spare, chunk.n)
    fill(largest, count, float32(-inf)), fill(mass, count, ZERO)
    for k in range(size):
        row = at(logits, k * n)
        for j in range(count):
            largest[j] = row[j] if row[j] > largest[j] else largest[j]
    for k in range(size):
        row = at(logits, k * n)
        for j in range(count):
            row[j] -= largest[j]
            mass[j] += exp(row[j])
    for j in range(count):
        mass[j] = log(mass[j])
    for k in range(size):
        row = at(logits, k * n)
        for j in range(count):
            row[j] -= mass[j]


@inner
def log_probs(heads: np.ndarray, chunk: Chunk, result: Floats) -> None:
    """Write log π(action). The logits among the params become log-probabilities."""
    n, count = chunk.n, chunk.count
    fill(result, count, ZERO)
    for d in range(len(heads)):
        own, size, taken = at(chunk.params, heads[d].first * n), heads[d].size, at(chunk.actions, d * n)
        if heads[d].kind == CHOICE:
            _normalize(own, size, chunk)
            for j in range(count):
                if not (taken[j] >= ZERO and taken[j] < size):
                    raise ValueError("An action lies outside the action space")
                result[j] += own[int(taken[j]) * n + j]
        else:
            log_std = at(own, size * n)
            for j in range(count):
                z = (taken[j] - own[j]) * exp(-log_std[j])
                result[j] -= HALF * z * z + log_std[j] + float32(HALF_LOG_2PI)


@inner
def choice_slopes(chunk: Chunk, d: int, first: int, size: int, beta: float32, bonus: float32) -> None:
    """The gradient of ``weight·log π + β·KL(old‖π) + bonus·H`` in the logits of dimension ``d``."""
    n, count, weights, entropy, taken = chunk.n, chunk.count, chunk.weights, chunk.spare, at(chunk.actions, d * chunk.n)
    if beta:
        _normalize(at(chunk.old, first * n), size, chunk)
    fill(entropy, count, ZERO)
    for k in range(first, first + size if bonus else first):
        log_p = at(chunk.params, k * n)
        for j in range(count):
            entropy[j] -= exp(log_p[j]) * log_p[j]
    for k in range(first, first + size):
        log_p, old, slopes = at(chunk.params, k * n), at(chunk.old, k * n), at(chunk.slopes, k * n)
        for j in range(count):
            p = exp(log_p[j])
            in_kl = p - exp(old[j]) if beta else ZERO
            slopes[j] = beta * in_kl - weights[j] * p - bonus * (p * (log_p[j] + entropy[j]))
    for j in range(count):
        chunk.slopes[(first + int(taken[j])) * n + j] += weights[j]


@inner
def normal_slopes(chunk: Chunk, d: int, first: int, size: int, beta: float32, bonus: float32) -> None:
    """The same in the mean and in log σ."""
    here, there, weights, taken = (
        first * chunk.n,
        (first + size) * chunk.n,
        chunk.weights,
        at(chunk.actions, d * chunk.n),
    )
    mean, old_mean, in_mean = at(chunk.params, here), at(chunk.old, here), at(chunk.slopes, here)
    log_std, old_log_std, in_log_std = at(chunk.params, there), at(chunk.old, there), at(chunk.slopes, there)
    for j in range(chunk.count):
        precision = exp(-log_std[j])
        z = (taken[j] - mean[j]) * precision
        in_mean[j], in_log_std[j] = weights[j] * z * precision, weights[j] * (z * z - ONE) + bonus
    for j in range(chunk.count if beta else 0):
        precision = exp(-log_std[j])
        shift = (mean[j] - old_mean[j]) * precision
        in_mean[j] += beta * shift * precision
        in_log_std[j] -= beta * (exp(TWO * (old_log_std[j] - log_std[j])) - ONE + shift * shift)


@summing
def add_squashing_slopes(chunk: Chunk, first: int, size: int, bonus: float32) -> None:
    """Squashing adds ``E log(1 − tanh² u)`` to the entropy, whose derivative in u is ``−2·tanh u``."""
    for here in range(first * chunk.n, first * chunk.n + chunk.count):
        there = here + size * chunk.n
        mean, std, in_mean, in_std = chunk.params[here], exp(chunk.params[there]), ZERO, ZERO
        for k in range(len(NODES)):
            slope = -TWO * WEIGHTS[k] * tanh(mean + std * NODES[k])
            in_mean += slope
            in_std += slope * NODES[k]
        chunk.slopes[here] += bonus * in_mean
        chunk.slopes[there] += bonus * in_std * std


@kernel(HEADS, ROWS, ROWS, NUMBERS)
def score(heads: np.ndarray, params: np.ndarray, actions: np.ndarray, work: np.ndarray) -> None:
    """:func:`log_probs`, into the first third of ``work``. There is a column for each sample."""
    last, n = heads[len(heads) - 1], params.shape[1]
    if len(params) != last.first + last.size + (last.kind != CHOICE) or len(actions) != len(heads):
        raise ValueError("The params or the actions do not fit the action space")
    if actions.shape[1] != n or len(work) != 3 * n:
        raise ValueError("The params and the actions differ in length")
    own, spare = start_of(params), at(start_of(work), n)
    log_probs(heads, Chunk(n, n, own, own, start_of(actions), own, spare, spare), start_of(work))


@kernel(HEADS, ROWS, MASKS, float, np.intp, np.intp, INDICES)
def choose(
    heads: np.ndarray, logits: np.ndarray, masks: np.ndarray, scale: float, draw: int, state: int, out: np.ndarray
) -> None:
    """Sample ``softmax(logits/scale)``: the best allowed choice after Gumbel noise, drawn as NumPy draws it."""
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
                noisy = logits[row, k] - scale * log(-log(1 - next_uniform(draw, state)))
                if (len(masks) == 0 or masks[row, k]) and (chosen < 0 or noisy > best):
                    chosen, best = k - heads[d].first, noisy
            out[row * len(heads) + d] = max(chosen, 0)


@kernel(mlp.MLP, ROWS, ROWS, HEADS, MASKS, np.intp, np.intp, INDICES)
def act(
    net: mlp.Mlp,
    columns: np.ndarray,
    logits: np.ndarray,
    heads: np.ndarray,
    masks: np.ndarray,
    draw: int,
    state: int,
    out: np.ndarray,
) -> None:
    """Evaluate and choose in one call, since a call costs as much as a small network does."""
    mlp.evaluate(net, columns, logits, net.scratch[:0])
    choose(heads, logits, masks, 1.0, draw, state, out)


@kernel(ROWS, ROWS, float32, NUMBERS)
def soft_maxima(q: np.ndarray, log_prior: np.ndarray, temperature: float32, values: np.ndarray) -> None:
    """``V = τ·log Σₐ prior·exp(Q/τ)`` of each row, for τ > 0. ``log_prior`` has no row, one for all, or one each."""
    n_rows, size = q.shape
    if len(values) != n_rows or (len(log_prior) and log_prior.shape[1] != size) or 1 < len(log_prior) < n_rows:
        raise ValueError("The prior does not have the shape of the Q-values")
    for row in range(n_rows):
        best, mass, own = float32(-inf), ZERO, min(row, len(log_prior) - 1)
        for k in range(size):
            tilted = q[row, k] + (temperature * log_prior[own, k] if own >= 0 else ZERO)
            best = tilted if tilted > best else best
        for k in range(size):
            mass += math.exp((q[row, k] + (temperature * log_prior[own, k] if own >= 0 else ZERO) - best) / temperature)
        values[row] = best + temperature * log(mass)


@kernel(ROWS, ROWS)
def add_noise(params: np.ndarray, normal: np.ndarray) -> None:
    """Sample: turn standard normal numbers into ``mean + σ·normal``."""
    n_rows, size = normal.shape
    if len(params) != n_rows or params.shape[1] != 2 * size:
        raise ValueError("The params or the noise do not fit the action space")
    for row in range(n_rows):
        for d in range(size):
            normal[row, d] = params[row, d] + math.exp(params[row, size + d]) * normal[row, d]
