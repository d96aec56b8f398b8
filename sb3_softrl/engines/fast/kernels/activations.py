"""exp, the activations and their derivatives, in forms that vectorise. A NaN passes through each of them."""

from math import factorial, inf

from numpy import float32

from sb3_softrl.engines.fast.kernels.compiling import inner
from sb3_softrl.engines.fast.kernels.machine import Floats, at, power_of_two

# ReLU is LEAKY with α = 0.
LINEAR, TANH, LEAKY, ELU, DUELING = range(5)
ZERO, HALF, ONE, TWO = float32(0), float32(0.5), float32(1), float32(2)

# tanh x ≈ x·P(x²)/Q(x²), fitted up to where a float32 tanh reaches 1. Its relative error is 2e-8 before rounding.
_FLAT = float32(9**2)
_P1, _P2, _P3, _P4 = map(float32, (0.13383980095386505, 0.003498996142297983, 2.0661263988586e-05, 1.3419825251e-08))
_Q1, _Q2, _Q3, _Q4 = map(float32, (0.4671730101108551, 0.025890206918120384, 0.00032910384470597, 7.8047304441e-07))
# eˣ = 2ᵏ·eʳ, with k the integer nearest x/ln 2. Adding `_ROUNDER` rounds, and ln 2 is split so that k·`_LN2` is exact.
_LOG2E, _LN2, _LN2_REST, _ROUNDER = map(float32, (1.4426950408889634, 0.693359375, -2.1219444005e-4, 1.5 * 2**23))
_E3, _E4, _E5, _E6, _E7 = (float32(1 / factorial(power)) for power in range(3, 8))
_LEAST, _MOST = float32(-80), float32(88)


@inner
def exp(x: float32) -> float32:
    """It is 0 below e⁻⁸⁰, so that no product with it is a slow denormal number."""
    rounded = x * _LOG2E + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LN2 - k * _LN2_REST
    y = (ONE + r * (ONE + r * (HALF + r * (_E3 + r * (_E4 + r * (_E5 + r * (_E6 + r * _E7))))))) * power_of_two(rounded)
    y = float32(inf) if x > _MOST else y
    return ZERO if x < _LEAST else y


@inner
def tanh(x: float32) -> float32:
    s = _FLAT if x * x > _FLAT else x * x
    y = x * (ONE + s * (_P1 + s * (_P2 + s * (_P3 + s * _P4)))) / (ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4))))
    y = ONE if y > ONE else y  # Exactly 1, so that a saturated unit has no gradient.
    return -ONE if y < -ONE else y


@inner
def activate(kind: int, alpha: float32, x: Floats, n: int) -> None:
    if kind == TANH:
        for i in range(n):
            x[i] = tanh(x[i])
    elif kind == LEAKY:
        for i in range(n):
            x[i] = x[i] if x[i] > ZERO else alpha * x[i]
    elif kind == ELU:
        for i in range(n):
            t = tanh(HALF * x[i])  # eˣ − 1 = 2t/(1 − t)
            negative = alpha * TWO * t / (ONE - t)
            x[i] = x[i] if x[i] > ZERO else negative


@inner
def times_derivative(kind: int, alpha: float32, y: Floats, x: Floats, n: int) -> None:
    """Multiply ``x`` by the activation's derivative where its output is ``y``. That needs α ≥ 0."""
    if kind == TANH:
        for i in range(n):
            x[i] *= ONE - y[i] * y[i]
    elif kind == LEAKY:
        for i in range(n):
            x[i] *= ONE if y[i] > ZERO else alpha
    elif kind == ELU:
        for i in range(n):
            x[i] *= ONE if y[i] > ZERO else y[i] + alpha


@inner
def duel(y: Floats, size: int, n: int) -> None:
    """``Q = V + A − mean(A)``, in place of ``size`` rows of advantages. The value's row follows, and is spoilt."""
    value, share = at(y, size * n), float32(1 / size)
    for i in range(size):
        for j in range(n):
            value[j] -= share * y[i * n + j]
    for i in range(size):
        for j in range(n):
            y[i * n + j] += value[j]


@inner
def duel_back(slopes: Floats, size: int, n: int) -> None:
    """The transpose of :func:`duel`. The value's row starts at 0."""
    value, share = at(slopes, size * n), float32(1 / size)
    for i in range(size):
        for j in range(n):
            value[j] += slopes[i * n + j]
    for i in range(size):
        for j in range(n):
            slopes[i * n + j] -= share * value[j]
