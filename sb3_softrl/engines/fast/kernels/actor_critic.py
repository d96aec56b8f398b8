"""The gradient of soft actor-critic's loss, with its targets. ``algorithms/soft_ac.py`` writes both out."""

from math import log
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.agent.distributions import HALF_LOG_2PI
from sb3_softrl.agent.gaussian_policy import MIDDLE, REACH
from sb3_softrl.engines.fast.kernels.activations import HALF, ONE, TWO, ZERO, exp, tanh
from sb3_softrl.engines.fast.kernels.compiling import inner, kernel, record
from sb3_softrl.engines.fast.kernels.machine import Floats, at, start_of
from sb3_softrl.engines.fast.kernels.mlp import (
    MLP,
    NUMBERS,
    ROWS,
    Mlp,
    backward,
    forward,
    input_slopes,
    output_slopes,
    padded,
)

_MIDDLE, _REACH, _LOG_2, _HALF_LOG_2PI = map(float32, (MIDDLE, REACH, log(2), HALF_LOG_2PI))


class States(NamedTuple):
    """States with the actor's noise in each, and the prior there, as in ``BoxDensity``."""

    columns: Any
    noise: Any
    gain: Any  # no rows if it is 0, and then `offset` has one number
    shift: Any
    offset: Any


class Settings(NamedTuple):
    temperature: float
    squashed_prior: bool
    lowest: float  # of a next state's value
    highest: float
    trains_actor: bool
    lowest_critic: bool


STATES, SETTINGS = (
    record(States, ROWS, ROWS, ROWS, ROWS, NUMBERS),
    record(Settings, float, bool, float, float, bool, bool),
)


@inner
def _copy_states(joined: np.ndarray, columns: np.ndarray, first: int, count: int) -> None:
    for j in range(count):
        for k in range(columns.shape[1]):
            joined[j, k] = columns[first + j, k]


@inner
def _draw(
    actor: Mlp, states: States, squashed: bool, first: int, count: int, joined: np.ndarray, work: np.ndarray
) -> Floats:
    """Write each state and its new action into ``joined``, and return the actor's outputs.

    The rows of ``work`` receive log(π/prior), log π and, for each dimension, the slope of log prior in the draw.
    """
    n, size, width, flat = padded(count), states.noise.shape[1], states.columns.shape[1], len(states.gain) == 0
    outputs = forward(actor, states.columns, first, count, start_of(actor.scratch), n)
    _copy_states(joined, states.columns, first, count)
    for j in range(count):
        work[0, j], work[1, j] = -states.offset[0 if flat else first + j], ZERO
    for d in range(size):
        for j in range(count):
            noise, log_std = states.noise[first + j, d], _MIDDLE + _REACH * tanh(outputs[(size + d) * n + j] / _REACH)
            u = outputs[d * n + j] + exp(log_std) * noise
            joined[j, width + d] = a = tanh(u)
            log_slope = TWO * (_LOG_2 - abs(u) - log(ONE + exp(-TWO * abs(u))))
            log_prob = -HALF * noise * noise - log_std - _HALF_LOG_2PI
            gain, shift = (ZERO, ZERO) if flat else (states.gain[first + j, d], states.shift[first + j, d])
            z = (u if squashed else a) * gain - shift
            work[0, j] += log_prob + HALF * z * z - (ZERO if squashed else log_slope)
            work[1, j] += log_prob - log_slope
            work[2 + d, j] = -z * gain if squashed else -z * gain * (ONE - a * a) - TWO * a
    return outputs


@inner
def _q(critic: Mlp, joined: np.ndarray, count: int) -> Floats:
    return forward(critic, joined, 0, count, start_of(critic.scratch), padded(count))


@inner
def _part(q: float32, other_q: float32, settings: Settings) -> float32:
    """The first critic's weight in Q."""
    return HALF if not settings.lowest_critic else ONE if q <= other_q else ZERO


@inner
def _fit(critic: Mlp, joined: np.ndarray, count: int, targets: Floats, weights: Floats) -> float:
    values, slopes, loss = _q(critic, joined, count), output_slopes(critic, padded(count)), 0.0
    for j in range(count):
        slopes[j] = weights[j] * (values[j] - targets[j])
        loss += HALF * slopes[j] * (values[j] - targets[j])
    backward(critic, start_of(critic.scratch), padded(count), 0, True)
    return loss


@kernel(MLP, MLP, MLP, MLP, MLP, STATES, STATES, ROWS, NUMBERS, NUMBERS, NUMBERS, SETTINGS, int, int, ROWS, ROWS)
def add_soft_actor_critic(
    actor: Mlp,
    one: Mlp,
    other: Mlp,
    one_target: Mlp,
    other_target: Mlp,
    here: States,
    there: States,
    actions: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    start: int,
    stop: int,
    joined: np.ndarray,
    work: np.ndarray,
) -> tuple[float, float, float, float]:
    """Returns the weighted sums of the critics' loss, the actor's, log(π/prior) and log π. The last three are 0
    unless the actor is trained.
    """
    size, width, chunk = actions.shape[1], here.columns.shape[1], len(joined)
    if len(actor.sources) != 2 * size or len(one.sources) != 1 or joined.shape[1] != width + size:
        raise ValueError("The networks do not fit the action space")
    if min(min(len(actions), len(rewards)), min(len(discounts), len(weights))) < stop:
        raise ValueError("The fields of the batch differ in length")
    temperature, squashed = float32(settings.temperature), settings.squashed_prior
    targets = at(start_of(work), (2 + size) * chunk)
    critic_loss = actor_loss = log_ratios = log_probs = 0.0
    for first in range(start, stop, chunk):
        count = min(chunk, stop - first)
        n, shares = padded(count), at(start_of(weights), first)

        _draw(actor, there, squashed, first, count, joined, work)
        q, other_q = _q(one_target, joined, count), _q(other_target, joined, count)
        for j in range(count):  # Each choice is written so that a NaN passes.
            part = _part(q[j], other_q[j], settings)
            value = part * q[j] + (ONE - part) * other_q[j] - temperature * work[0, j]
            value = settings.lowest if value < settings.lowest else value
            value = settings.highest if value > settings.highest else value
            targets[j] = rewards[first + j] + discounts[first + j] * value

        _copy_states(joined, here.columns, first, count)
        for j in range(count):
            for d in range(size):
                joined[j, width + d] = actions[first + j, d]
        critic_loss += _fit(one, joined, count, targets, shares) + _fit(other, joined, count, targets, shares)
        if not settings.trains_actor:
            continue

        outputs = _draw(actor, here, squashed, first, count, joined, work)
        q, other_q = _q(one, joined, count), _q(other, joined, count)
        in_q, in_other_q = output_slopes(one, n), output_slopes(other, n)
        for j in range(count):
            in_q[j] = -shares[j] * _part(q[j], other_q[j], settings)
            in_other_q[j] = -shares[j] - in_q[j]
            actor_loss += shares[j] * temperature * work[0, j] + in_q[j] * q[j] + in_other_q[j] * other_q[j]
            log_ratios, log_probs = log_ratios + shares[j] * work[0, j], log_probs + shares[j] * work[1, j]
        backward(one, start_of(one.scratch), n, size, False)
        backward(other, start_of(other.scratch), n, size, False)
        slopes, in_a, in_other_a = output_slopes(actor, n), input_slopes(one, size, n), input_slopes(other, size, n)
        for d in range(size):
            for j in range(count):
                a, bent, pull = (
                    joined[j, width + d],
                    tanh(outputs[(size + d) * n + j] / _REACH),
                    shares[j] * temperature,
                )
                in_u = (in_a[d * n + j] + in_other_a[d * n + j]) * (ONE - a * a) - pull * work[2 + d, j]
                in_log_std = in_u * exp(_MIDDLE + _REACH * bent) * here.noise[first + j, d] - pull
                slopes[d * n + j], slopes[(size + d) * n + j] = in_u, in_log_std * (ONE - bent * bent)
        backward(actor, start_of(actor.scratch), n, 0, True)
    return critic_loss, actor_loss, log_ratios, log_probs
