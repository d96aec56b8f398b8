"""The rules that steer β towards a KL, and τ towards an entropy or a KL from the prior."""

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


def adapt_temperature_to_kl(temperature: float, kl: float, last_kl: float, target: float, grip: float = 1.0) -> float:
    """Raise τ if ``KL(π‖prior)`` is above its target or growing, and lower it if it is below or shrinking.

    This is proportional-integral control of log τ. The policy lags behind τ, so the integral alone would oscillate.

    :param grip: The spread of ``τ·log(π/prior)`` over that of the score, which is 1 at the optimum. If it is small, τ
        is not what holds the policy back, so τ falls slowly.
    """
    error, last_error = (min(max(value / target - 1, -1.0), 2.0) for value in (kl, last_kl))
    gain = 0.05 if error > 0 else 0.05 * min(2 * grip, 1.0)
    steered = temperature * math.exp(gain * error + 0.5 * (error - last_error))
    return min(max(steered, MIN_TEMPERATURE), MAX_TEMPERATURE)
