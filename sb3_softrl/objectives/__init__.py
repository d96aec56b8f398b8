"""Losses as short pure functions of tensors, and the rules that adapt their coefficients.

They are the reference: the autograd engine calls them, and the fast engine's closed forms are tested against them.
"""

from sb3_softrl.objectives.coefficients import adapt_kl_coef, adapt_temperature, adapt_temperature_to_kl
from sb3_softrl.objectives.divergences import categorical_kl, gaussian_kl, sampled_kl
from sb3_softrl.objectives.policy_gradient import standardized, surrogate, value_errors
from sb3_softrl.objectives.soft_values import soft_value

__all__ = [
    "adapt_kl_coef",
    "adapt_temperature",
    "adapt_temperature_to_kl",
    "categorical_kl",
    "gaussian_kl",
    "sampled_kl",
    "soft_value",
    "standardized",
    "surrogate",
    "value_errors",
]
