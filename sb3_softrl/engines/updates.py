"""Changes to weights that both engines make through PyTorch."""

from collections.abc import Iterable
from typing import Any

import torch as th

from sb3_softrl.common.errors import require_finite


@th.no_grad()
def polyak_average(sources: Iterable[th.Tensor], targets: Iterable[th.Tensor], rate: float) -> None:
    """``target ← (1 − rate)·target + rate·source``."""
    for source, target in zip(sources, targets, strict=True):
        target.lerp_(source, rate)


def finite_gradient_norm(optimizer: th.optim.Optimizer) -> th.Tensor:
    gradients = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
    norm = th.nn.utils.get_total_norm(gradients)
    require_finite("gradient", norm.item())
    return norm


def refuse_bad_step(optimizer: th.optim.Optimizer, *_: Any) -> None:
    """A hook for an optimizer that a subclass steps by itself, past the engine's checks."""
    finite_gradient_norm(optimizer)
