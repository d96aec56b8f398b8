"""The families of :mod:`sb3_softrl.policies.distributions` in PyTorch, for autograd and for users."""

import math
from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import distributions as td
from torch.nn import functional

from sb3_softrl.policies.distributions import FORBIDDEN, HALF_LOG_2PI, NODES, WEIGHTS, Categorical, Family, Gaussian

SUPPORTED = (
    sb3.CategoricalDistribution,
    sb3.MultiCategoricalDistribution,
    sb3.BernoulliDistribution,
    sb3.DiagGaussianDistribution,
    sb3.StateDependentNoiseDistribution,
)


def params_of(distribution: sb3.Distribution) -> th.Tensor:
    """The params of one of SB3's distributions."""
    inner = distribution.distribution
    if isinstance(inner, list):
        return th.cat([part.logits for part in inner], dim=1)  # type: ignore[attr-defined]
    if isinstance(inner, td.Bernoulli):
        return th.stack([th.zeros_like(inner.logits), inner.logits], dim=2).flatten(1)
    if isinstance(inner, td.Categorical):
        return inner.logits
    if not isinstance(inner, td.Normal):
        raise TypeError(f"The policy's Box actions must come from a Normal, whose KL is known exactly; got {inner}")
    return th.cat([inner.mean, inner.stddev.log()], dim=1)


def _log_softmax(parts: Sequence[slice], logits: th.Tensor) -> th.Tensor:
    if len(parts) == 1:
        return logits.log_softmax(dim=1)
    return th.cat([logits[:, part].log_softmax(dim=1) for part in parts], dim=1)


def log_prob(family: Family, params: th.Tensor, actions: th.Tensor) -> th.Tensor:
    if isinstance(family, Gaussian):
        mean, log_std = params.chunk(2, dim=1)
        return -(0.5 * ((actions - mean) / log_std.exp()) ** 2 + log_std + HALF_LOG_2PI).sum(dim=1)
    if isinstance(family, Categorical):
        return -functional.cross_entropy(params, actions, reduction="none")
    offsets = actions.new_tensor([part.start for part in family.parts])
    return _log_softmax(family.parts, params).gather(1, actions + offsets).sum(dim=1)


def entropy(family: Family, params: th.Tensor) -> th.Tensor:
    if not isinstance(family, Gaussian):
        log_p = _log_softmax(family.parts, params)
        return -(log_p.exp() * log_p).sum(dim=1)
    mean, log_std = params.chunk(2, dim=1)
    terms = log_std + (0.5 + HALF_LOG_2PI)
    if family.squashed:
        u = mean[..., None] + log_std.exp()[..., None] * params.new_tensor(NODES)
        terms = terms + 2 * (math.log(2) - u - functional.softplus(-2 * u)) @ params.new_tensor(WEIGHTS)
    return terms.sum(dim=1)


def kl(family: Family, old: th.Tensor, new: th.Tensor) -> th.Tensor:
    if not isinstance(family, Gaussian):
        log_p = _log_softmax(family.parts, old)
        return (log_p.exp() * (log_p - _log_softmax(family.parts, new))).sum(dim=1)
    (old_mean, old_log_std), (mean, log_std) = old.chunk(2, dim=1), new.chunk(2, dim=1)
    log_ratio = 2 * (old_log_std - log_std)
    return 0.5 * (log_ratio.expm1() - log_ratio + ((mean - old_mean) / log_std.exp()) ** 2).sum(dim=1)


def as_distribution(family: Family, space: spaces.Space, params: th.Tensor) -> td.Distribution:
    """A distribution whose batch shape is ``params.shape[:-1]`` and whose event is one whole action.

    Discrete choices count from 0. A squashed Gaussian is over the env's box; any other is not clipped.
    """
    if isinstance(family, Gaussian):
        shape = family.space.shape
        mean, log_std = (half.reshape(*params.shape[:-1], *shape) for half in params.chunk(2, dim=-1))
        normal = td.Independent(td.Normal(mean, log_std.exp()), len(shape))
        if not family.squashed:
            return normal
        centre, radius = (params.new_tensor(array).reshape(shape) for array in (family.centre, family.radius))
        return td.TransformedDistribution(normal, [td.TanhTransform(), td.AffineTransform(centre, radius)])
    if isinstance(space, spaces.MultiBinary):
        return td.Independent(td.Bernoulli(logits=params[..., 1::2] - params[..., ::2]), 1)
    logits = params.masked_fill(params <= FORBIDDEN / 2, -math.inf)
    if isinstance(family, Categorical):
        return td.Categorical(logits=logits)
    widest = max(part.stop - part.start for part in family.parts)
    padded = [
        functional.pad(logits[..., part], (0, widest - part.stop + part.start), value=-math.inf)
        for part in family.parts
    ]
    return td.Independent(td.Categorical(logits=th.stack(padded, dim=-2)), 1)
