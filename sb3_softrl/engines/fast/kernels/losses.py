"""The losses that the engine knows in closed form. Each adds its gradient on rows ``start`` to ``stop − 1``."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.engines.fast.kernels.activations import ONE, TWO, ZERO, exp
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, record
from sb3_softrl.engines.fast.kernels.heads import (
    CHOICE,
    HEADS,
    MASKS,
    SQUASHED,
    Chunk,
    add_squashing_slopes,
    choice_slopes,
    log_probs,
    normal_slopes,
)
from sb3_softrl.engines.fast.kernels.machine import Floats, at, start_of
from sb3_softrl.engines.fast.kernels.mlp import (
    MLP,
    NUMBERS,
    ROWS,
    Mlp,
    backward,
    forward,
    output_slopes,
    padded,
    read_params,
    write_slopes,
)
from sb3_softrl.engines.fast.kernels.products import total
from sb3_softrl.objectives.policy_gradient import MAX_LOG_RATIO


class Decisions(NamedTuple):
    """Steps for the actor, with the settings of its loss."""

    columns: Any
    masks: Any  # a flag for each logit, or empty if they allow all
    actions: Any
    old_params: Any
    old_log_probs: Any
    advantages: Any
    kl_weight: float
    entropy_weight: float
    clip_range: float


class Targets(NamedTuple):
    """Steps for a critic or a Q-network. ``picks``, ``weights`` and ``old_values`` may be empty."""

    columns: Any
    picks: Any  # for each row, the outputs whose sum is its value; the first by default
    targets: Any
    weights: Any
    old_values: Any  # a value counts as at most `clip_range` from these
    errors: Any  # receives each value less its target
    clip_range: float


DECISIONS = record(Decisions, ROWS, MASKS, ROWS, ROWS, NUMBERS, NUMBERS, float, float, float)
TARGETS = record(Targets, ROWS, array(np.int64, 2), NUMBERS, NUMBERS, NUMBERS, NUMBERS, float)
_CAP = float32(MAX_LOG_RATIO)


@inner
def _chunk_of(net: Mlp, steps: Decisions, outputs: Floats, first: int, count: int) -> Chunk:
    """Lay the masked params of ``count`` steps, their old params and their actions out in the network's scratch."""
    n, n_params, params = padded(count), len(net.sources), at(start_of(net.scratch), 2 * net.height * net.width)
    old, actions, slopes = at(params, n_params * n), at(params, 2 * n_params * n), at(params, 3 * n_params * n)
    read_params(net, start_of(net.weights), outputs, n, count, params, n, 1)
    for p in range(n_params):
        for j in range(count):
            old[p * n + j] = steps.old_params[first + j, p]
        for j in range(count if p < steps.masks.shape[1] else 0):
            params[p * n + j] = params[p * n + j] if steps.masks[first + j, p] else float32(FORBIDDEN)
    for d in range(steps.actions.shape[1]):
        for j in range(count):
            actions[d * n + j] = steps.actions[first + j, d]
    return Chunk(n, count, params, old, actions, slopes, at(slopes, n_params * n), at(slopes, (n_params + 1) * n))


@kernel(MLP, HEADS, DECISIONS, int, int, float32)
def add_surrogate(
    net: Mlp, heads: np.ndarray, steps: Decisions, start: int, stop: int, scale: float32
) -> tuple[float, float]:
    """``scale·Σ (−min(ρ·A, clip(ρ)·A) + β·KL(old‖π) − entropy_weight·H)``. Returns Σ ρ·A, and the summed sampled KL."""
    n_params, masked = len(net.sources), steps.masks.shape[1] > 0
    last = heads[len(heads) - 1]
    if last.first + last.size + (last.kind != CHOICE) != n_params:
        raise ValueError("The network's outputs do not fit the action space")
    if steps.old_params.shape[1] != n_params or steps.actions.shape[1] != len(heads):
        raise ValueError("The actions or the old params do not fit the action space")
    n_logits = 0
    for d in range(len(heads)):
        n_logits += heads[d].size if heads[d].kind == CHOICE else 0
    if masked and (steps.masks.shape[1] != n_logits or len(steps.masks) < stop):
        raise ValueError("The masks do not fit the action space")
    if min(min(len(steps.actions), len(steps.old_params)), min(len(steps.old_log_probs), len(steps.advantages))) < stop:
        raise ValueError("The fields of the batch differ in length")
    trace, beta = start_of(net.scratch), float32(scale * steps.kl_weight)
    bonus, clip_range, gains, divergence = float32(-scale * steps.entropy_weight), float32(steps.clip_range), 0.0, 0.0
    for first in range(start, stop, net.width):
        count = min(net.width, stop - first)
        n = padded(count)
        chunk = _chunk_of(net, steps, forward(net, steps.columns, first, count, trace, n), first, count)
        weights, own_gains, own_divergences = chunk.weights, chunk.spare, at(chunk.spare, n)
        old_log_probs, advantages = at(start_of(steps.old_log_probs), first), at(start_of(steps.advantages), first)
        log_probs(heads, chunk, weights)
        for j in range(count):
            log_ratio = weights[j] - old_log_probs[j]
            capped = log_ratio >= _CAP
            log_ratio = _CAP if capped else log_ratio
            ratio = exp(log_ratio)
            gain, bound = ratio * advantages[j], advantages[j] + abs(advantages[j]) * clip_range
            own_gains[j], own_divergences[j] = bound if gain > bound else gain, ratio - ONE - log_ratio
            weights[j] = ZERO if capped | (gain > bound) else -scale * gain  # ∂(ρ·A)/∂log π = ρ·A
        gains, divergence = gains + float(total(own_gains, count)), divergence + float(total(own_divergences, count))

        for d in range(len(heads)):
            if heads[d].kind == CHOICE:
                choice_slopes(chunk, d, heads[d].first, heads[d].size, beta, bonus)
            else:
                normal_slopes(chunk, d, heads[d].first, heads[d].size, beta, bonus)
            if heads[d].kind == SQUASHED and bonus:
                add_squashing_slopes(chunk, heads[d].first, heads[d].size, bonus)
        write_slopes(net, count, chunk.slopes, n, 1)
        backward(net, trace, n, 0, True)
    return gains, divergence


@kernel(MLP, TARGETS, int, int, float32)
def add_squared_error(net: Mlp, steps: Targets, start: int, stop: int, scale: float32) -> float:
    """``scale·Σ weight·(value − target)²``. Returns the sum, unscaled."""
    picked, weighted, clipped = len(steps.picks) > 0, len(steps.weights) > 0, len(steps.old_values) > 0
    if (picked and len(steps.picks) < stop) or (weighted and len(steps.weights) < stop):
        raise ValueError("The fields of the batch differ in length")
    if (clipped and len(steps.old_values) < stop) or min(len(steps.targets), len(steps.errors)) < stop:
        raise ValueError("The fields of the batch differ in length")
    n_picks = steps.picks.shape[1] if picked else 0
    trace, limit, loss = start_of(net.scratch), float32(steps.clip_range), 0.0
    for first in range(start, stop, net.width):
        count = min(net.width, stop - first)
        n = padded(count)
        outputs, in_outputs = forward(net, steps.columns, first, count, trace, n), output_slopes(net, n)
        for j in range(count):
            row, value = first + j, ZERO if picked else outputs[j]
            for k in range(n_picks):
                if steps.picks[row, k] < 0 or steps.picks[row, k] >= len(net.sources):
                    raise ValueError("An action lies outside the action space")
                value += outputs[steps.picks[row, k] * n + j]
            weight, flow = steps.weights[row] if weighted else ONE, TWO * scale
            change = value - steps.old_values[row] if clipped else ZERO
            if abs(change) > limit:
                value, flow = steps.old_values[row] + (limit if change > 0 else -limit), ZERO
            steps.errors[row] = error = value - steps.targets[row]
            loss += weight * error * error
            for k in range(max(n_picks, 1)):
                in_outputs[(steps.picks[row, k] if picked else 0) * n + j] += flow * weight * error
        backward(net, trace, n, 0, True)
    return loss


@kernel(NUMBERS, int)
def standardize(advantages: np.ndarray, size: int) -> None:
    """Bring each ``size`` of them to mean 0 and deviation 1. A single one is left as it is."""
    for start in range(0, len(advantages) - 1 if size > 1 else 0, size):
        count, own, mean, square = min(size, len(advantages) - start), at(start_of(advantages), start), 0.0, 0.0
        for k in range(count):
            mean += own[k]
        mean /= count
        for k in range(count):
            square += (own[k] - mean) * (own[k] - mean)
        factor = 1 / (sqrt(square / (count - 1)) + 1e-8)
        for k in range(count):
            own[k] = (own[k] - mean) * factor
