"""The rules that steer β towards a KL, and τ towards an entropy."""

import math
import warnings

MIN_KL_COEF, MAX_KL_COEF = 1e-4, 1e4
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """Double β if the last KL was above ``1.5·target``, and halve it if below ``target/1.5`` (Schulman et al. 2017)."""
    factor = 2.0 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1.0
    return min(max(factor * kl_coef, MIN_KL_COEF), MAX_KL_COEF)


def adapt_temperature(temperature: float, log_change: float) -> float:
    """``τ·exp(log_change)``, by at most a factor of e. On log τ, the control is blind to the scale of the rewards."""
    steered = temperature * math.exp(min(max(log_change, -1.0), 1.0))
    bounded = min(max(steered, MIN_TEMPERATURE), MAX_TEMPERATURE)
    if bounded not in (steered, temperature):
        warnings.warn(
            f"The temperature has reached its bound of {bounded:g} without meeting target_entropy. Masks, a prior or "
            "equally good actions can put a target out of reach.",
            stacklevel=2,
        )
    return bounded
