"""The error that stops a run before a bad number reaches a weight."""

import math


class NonFiniteError(FloatingPointError, ValueError):
    """A reward, observation, loss or gradient is NaN or infinite."""


def require_finite(quantity: str, value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteError(f"The {quantity} is {value}")
