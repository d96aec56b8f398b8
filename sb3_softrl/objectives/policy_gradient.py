"""The objective of PPO (Schulman et al. 2017), of which REINFORCE's, A2C's and TRPO's are special cases."""

import math
from typing import Any, NamedTuple

import torch as th

# Importance ratios are capped at exp(30), whose square still fits in a float32.
MAX_LOG_RATIO = 30.0


def log_ratios(log_probs: th.Tensor, old_log_probs: th.Tensor) -> th.Tensor:
    return (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO)


def surrogate(
    log_probs: th.Tensor, old_log_probs: th.Tensor, advantages: th.Tensor, clip_range: float | None = None
) -> th.Tensor:
    """``ρ·A`` with ``ρ = π/π_old``, to be maximised; with a ``clip_range`` ε, ``min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)``.

    Where ``π = π_old`` its gradient is ``A·∇log π``. All tensors are (n,).
    """
    ratios = log_ratios(log_probs, old_log_probs).exp()
    if clip_range is None:
        return ratios * advantages
    return th.min(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)


def value_errors(
    values: th.Tensor, returns: th.Tensor, old_values: th.Tensor | None = None, clip_range: float | None = None
) -> th.Tensor:
    """``(V − return)²``; with a ``clip_range``, V counts as at most that far from ``old_values``. All are (n,)."""
    if clip_range is not None:
        values = old_values + (values - old_values).clamp(-clip_range, clip_range)  # type: ignore[operator]
    return th.nn.functional.mse_loss(values, returns, reduction="none")


def standardized(advantages: th.Tensor) -> th.Tensor:
    """(n,) advantages at mean 0 and deviation 1. A single one is left as it is."""
    return advantages if len(advantages) == 1 else (advantages - advantages.mean()) / (advantages.std() + 1e-8)


class Surrogate(NamedTuple):
    """The settings of one gradient step on :meth:`loss`.

    ``divisor`` is the batch's size by default. The step is skipped if the sampled KL is already above ``max_kl``.
    """

    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    value_weight: float = 0.0
    clip_range: float | None = None
    value_clip_range: float | None = None
    divisor: int | None = None
    max_kl: float | None = None
    max_grad_norm: float = math.inf

    def loss(self, now: Any, batch: Any) -> tuple[th.Tensor, dict[str, float]]:
        """``Σ (−ρ·A + β·KL(π_old‖π) − entropy_weight·H + value_weight·(V − return)²) / divisor``, and its parts."""
        loss = policy_loss = -surrogate(now.log_probs, batch.old_log_probs, batch.advantages, self.clip_range).sum()
        if self.kl_weight:
            loss = loss + self.kl_weight * now.kl.sum()
        if self.entropy_weight:
            loss = loss - self.entropy_weight * now.entropy.sum()
        value_loss = loss.new_zeros(())
        if self.value_weight:
            value_loss = value_errors(now.values, batch.returns, batch.old_values, self.value_clip_range).sum()
            loss = loss + self.value_weight * value_loss
        divisor = self.divisor or len(batch.advantages)
        return loss / divisor, {"policy_loss": policy_loss.item() / divisor, "value_loss": value_loss.item() / divisor}
