"""``KL(old‖new)``, for each row."""

import torch as th

from sb3_softrl.objectives.policy_gradient import log_ratios


def categorical_kl(old_logits: th.Tensor, logits: th.Tensor) -> th.Tensor:
    """``Σₐ π_old·log(π_old/π)``, from (n, A) to (n,). Give a forbidden action a very low logit, such as −1e30."""
    log_old = old_logits.log_softmax(dim=-1)
    return (log_old.exp() * (log_old - logits.log_softmax(dim=-1))).sum(dim=-1)


def gaussian_kl(old_mean: th.Tensor, old_log_std: th.Tensor, mean: th.Tensor, log_std: th.Tensor) -> th.Tensor:
    """``½ Σᵢ (σ_old²/σ² − 1 − log(σ_old²/σ²) + (μ − μ_old)²/σ²)``, from (n, d) to (n,)."""
    log_ratio = 2 * (old_log_std - log_std)
    return 0.5 * (log_ratio.expm1() - log_ratio + ((mean - old_mean) / log_std.exp()) ** 2).sum(dim=-1)


def sampled_kl(log_probs: th.Tensor, old_log_probs: th.Tensor) -> th.Tensor:
    """``ρ − 1 − log ρ`` for actions drawn from π_old, (n,). It is never negative, and its mean is the KL."""
    log_ratio = log_ratios(log_probs, old_log_probs)
    return log_ratio.exp() - 1 - log_ratio
