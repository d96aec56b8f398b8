"""The soft maximum of action values, and the policy that attains it."""

import numpy as np


def soft_maximum(q: np.ndarray, temperature: float, log_prior: np.ndarray | None = None) -> np.ndarray:
    """``V = τ·log Σₐ prior(a)·exp(Q(a)/τ)``; at τ = 0, the maximum over the prior's support.

    :param q: Action values, (..., A).
    :param temperature: τ ≥ 0.
    :param log_prior: Broadcasts against ``q``, with ``-inf`` at forbidden actions. ``None`` is the counting measure.
    :return: Values, (...).
    """
    best, logits = _logits(q, temperature, log_prior)
    return best if temperature == 0 else best + temperature * np.log(np.add.reduce(np.exp(logits), axis=-1))


def soft_policy(q: np.ndarray, temperature: float, log_prior: np.ndarray | None = None) -> np.ndarray:
    """``π = prior·exp((Q − V)/τ)``, (..., A). At τ = 0 the prior shares the probability among the best actions."""
    weights = np.exp(soft_logits(q, temperature, log_prior))
    return weights / weights.sum(axis=-1, keepdims=True)


def soft_logits(q: np.ndarray, temperature: float, log_prior: np.ndarray | None = None) -> np.ndarray:
    """``log π`` less its largest value, (..., A). It keeps what π itself would round to 0."""
    return _logits(q, temperature, log_prior)[1]


def _logits(q: np.ndarray, temperature: float, log_prior: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """An offset c, and ``log prior + (Q − c)/τ``. The offset keeps its exponential from overflowing or vanishing."""
    if temperature > 0:
        tilted = q if log_prior is None else q + temperature * log_prior
        best = np.maximum.reduce(tilted, axis=-1, keepdims=True)
        return best[..., 0], (tilted - best) / temperature
    if log_prior is None:
        log_prior = np.zeros(1, q.dtype)
    allowed = np.where(log_prior > -np.inf, q, -np.inf)
    best = allowed.max(axis=-1, keepdims=True)
    ties = np.where(allowed == best, log_prior, -np.inf)
    return best[..., 0], ties - ties.max(axis=-1, keepdims=True)
