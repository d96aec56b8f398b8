"""The errors that stop a run before a bad number reaches a weight, and the warning of one that learns nothing."""

import math


class NonFiniteError(FloatingPointError, ValueError):
    """A reward, observation, loss or gradient is NaN or infinite."""


class InfoError(ValueError):
    """A step's info lacks a number that a limit or ``info_keys`` names."""


class LearningWarning(UserWarning):
    """Says why a run is unlikely to learn, with the figure that shows it and the argument to change."""


def require_finite(quantity: str, value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteError(f"The {quantity} is {value}")
