"""The soft maximum of action values, and the policy that attains it. They take arrays or tensors."""

import math

from sb3_softrl.common.arrays import Array, by_column, largest, library


def soft_maximum(q: Array, temperature: float, log_prior: Array | None = None) -> Array:
    """``V = τ·log Σₐ prior(a)·exp(Q(a)/τ)``; at τ = 0, the maximum over the prior's support.

    :param q: Action values, (..., A).
    :param temperature: τ ≥ 0.
    :param log_prior: Broadcasts against ``q``, with ``-inf`` at forbidden actions. ``None`` is the counting measure.
    :return: Values, (...).
    """
    best, logits = _logits(q, temperature, log_prior)
    xp = library(logits)
    return best if temperature == 0 else best + temperature * xp.log(xp.exp(logits).sum(axis=-1))


def soft_policy(q: Array, temperature: float, log_prior: Array | None = None) -> Array:
    """``π = prior·exp((Q − V)/τ)``, (..., A). At τ = 0 the prior shares the probability among the best actions."""
    weights = library(q).exp(soft_logits(q, temperature, log_prior))
    return weights / weights.sum(axis=-1, keepdims=True)


def soft_logits(q: Array, temperature: float, log_prior: Array | None = None) -> Array:
    """``log π`` less its largest value, (..., A). It keeps what π itself would round to 0."""
    return _logits(q, temperature, log_prior)[1]


def _logits(q: Array, temperature: float, log_prior: Array | None) -> tuple[Array, Array]:
    """An offset c, and ``log prior + (Q − c)/τ``. The offset keeps its exponential from overflowing or vanishing."""
    q = by_column(q)
    if temperature > 0:
        tilted = q if log_prior is None else q + temperature * log_prior
        best = largest(tilted)
        return best[..., 0], (tilted - best) / temperature
    xp = library(q)
    log_prior = xp.zeros_like(q) if log_prior is None else log_prior
    allowed = xp.where(log_prior > -math.inf, q, -math.inf)
    best = largest(allowed)
    ties = xp.where(allowed == best, log_prior, -math.inf)
    return best[..., 0], ties - largest(ties)
