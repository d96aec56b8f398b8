"""``KL(old‖new)``, for each row. The two exact ones also take NumPy arrays."""

import torch as th

from sb3_softrl.common.arrays import Array, library, log_softmax
from sb3_softrl.objectives.policy_gradient import log_ratios


def categorical_kl(old_logits: Array, logits: Array) -> Array:
    """``Σₐ π_old·log(π_old/π)``, from (n, A) to (n,). Give a forbidden action a very low logit, such as −1e30."""
    log_old = log_softmax(old_logits)
    return (library(logits).exp(log_old) * (log_old - log_softmax(logits))).sum(axis=-1)


def gaussian_kl(old_mean: Array, old_log_std: Array, mean: Array, log_std: Array) -> Array:
    """``½ Σᵢ (σ_old²/σ² − 1 − log(σ_old²/σ²) + (μ − μ_old)²/σ²)``, from (n, d) to (n,)."""
    xp, log_ratio = library(mean), 2 * (old_log_std - log_std)
    return 0.5 * (xp.expm1(log_ratio) - log_ratio + ((mean - old_mean) / xp.exp(log_std)) ** 2).sum(axis=-1)


def sampled_kl(log_probs: th.Tensor, old_log_probs: th.Tensor) -> th.Tensor:
    """``ρ − 1 − log ρ`` for actions drawn from π_old, (n,). It is never negative, and its mean is the KL."""
    log_ratio = log_ratios(log_probs, old_log_probs)
    return log_ratio.exp() - 1 - log_ratio
