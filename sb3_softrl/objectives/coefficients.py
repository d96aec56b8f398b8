"""Steering the temperature so that the policy's entropy meets a target."""

import math
import warnings

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6


def steer(temperature: float, log_change: float) -> float:
    """``τ·exp(log_change)``, within bounds. Working on log τ makes the control blind to the scale of the rewards."""
    steered = temperature * math.exp(min(max(log_change, -1.0), 1.0))
    bounded = min(max(steered, MIN_TEMPERATURE), MAX_TEMPERATURE)
    if bounded not in (steered, temperature):
        warnings.warn(
            f"The temperature has reached its bound of {bounded:g} without meeting target_entropy. Masks, a prior or "
            "equally good actions can put a target out of reach.",
            stacklevel=2,
        )
    return bounded
