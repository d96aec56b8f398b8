"""Evidence that ``log_prob`` does not describe what ``sample`` draws.

If π drew the outputs, then for any q that was fixed beforehand, Σ log(q/π) exceeds t with a probability of at most
exp(−t). So a q that explains the draws far better than π does is proof of a mismatch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.finetune._samplers import log_probs_of

_IMPOSSIBLE, _ROUNDING_PER_TOKEN = 20.0, 0.05
# The outputs that q is fitted to, and as many that it is tried on.
OUTPUTS = 256

MESSAGE = (
    "sampler.log_prob is not the log-probability of what sampler.sample draws: another distribution explains the "
    "draws better than chance allows. Sample with no top-k, top-p, beam search or sampling temperature, or apply the "
    "same in log_prob. It must be normalised, and not a loss."
)


def prior_fits_better(prior_kls: np.ndarray, lengths: np.ndarray) -> bool:
    return bool(prior_kls.sum() < -_IMPOSSIBLE - _ROUNDING_PER_TOKEN * lengths.sum())


def other_weights_fit_better(sampler: Any, weights: list[Any], draw: Callable[[], list[tuple[Any, Any]]]) -> bool:
    """q is the sampler after a step up the likelihood of its own draws. The weights are put back.

    :param draw: Gives new micro-batches of inputs and outputs.
    """
    direction = [th.zeros_like(weight) for weight in weights]
    for part in draw():
        gradients = th.autograd.grad(log_probs_of("sampler", sampler, *part).sum(), weights, materialize_grads=True)
        for total, gradient in zip(direction, gradients, strict=True):
            total += gradient
    slope, parts = sum(one.double().square().sum().item() for one in direction), draw()
    if not 0 < slope < np.inf:
        return False
    with th.no_grad():
        start, before = [weight.clone() for weight in weights], _likelihood(sampler, parts)
        best = 0.0
        try:
            for nats in 4.0 ** np.arange(1, 7):  # What the step gains on the first draws, to first order.
                for weight, origin, one in zip(weights, start, direction, strict=True):
                    weight.copy_(origin + nats / slope * one)
                gain = _likelihood(sampler, parts) - before
                if not best < gain <= _IMPOSSIBLE:
                    return gain > _IMPOSSIBLE
                best = gain
        finally:
            for weight, origin in zip(weights, start, strict=True):
                weight.copy_(origin)
    return False


def _likelihood(sampler: Any, parts: list[tuple[Any, Any]]) -> float:
    return sum(sampler.log_prob(*part).double().sum().item() for part in parts)
