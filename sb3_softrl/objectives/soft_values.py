"""The soft maximum, with gradients."""

import torch as th

from sb3_softrl.estimators.soft_maximum import soft_maximum


def soft_value(q: th.Tensor, temperature: float, log_prior: th.Tensor | None = None) -> th.Tensor:
    """``V = τ·log Σₐ prior·exp(Q/τ)``, from (n, A) to (n,); at τ = 0, the maximum over the prior's support.

    :param log_prior: Broadcasts against ``q``, with ``-inf`` at forbidden actions. ``None`` is the counting measure.
    """
    return soft_maximum(q, temperature, log_prior)
