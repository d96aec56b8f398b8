"""The soft maximum, with gradients."""

import math

import torch as th


def soft_value(q: th.Tensor, temperature: float, log_prior: th.Tensor | None = None) -> th.Tensor:
    """``V = τ·log Σₐ prior·exp(Q/τ)``, from (n, A) to (n,); at τ = 0, the maximum over the prior's support.

    :param log_prior: Broadcasts against ``q``, with ``-inf`` at forbidden actions. ``None`` is the counting measure.
    """
    if temperature == 0:
        return (q if log_prior is None else q.masked_fill(log_prior == -math.inf, -math.inf)).amax(dim=-1)
    return temperature * (q / temperature if log_prior is None else q / temperature + log_prior).logsumexp(dim=-1)
