"""The families of :mod:`sb3_softrl.policies.distributions` in PyTorch, for autograd and for users."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import distributions as td
from torch.nn import functional

from sb3_softrl.objectives import categorical_kl, gaussian_kl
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


def peer_logits(model: Any, inputs: Any, masks: th.Tensor | None) -> th.Tensor:
    """The logits of a MaskablePPO, or of a DQN's last ε-greedy policy, which is greedy among the allowed actions."""
    policy = model.policy
    if hasattr(policy, "q_net"):
        q, epsilon = policy.q_net(inputs), model.exploration_final_eps
        allowed = th.ones_like(q, dtype=th.bool) if masks is None else masks
        greedy = functional.one_hot(q.masked_fill(~allowed, -math.inf).argmax(dim=1), q.shape[1])
        logits = ((1 - epsilon) * greedy + epsilon / allowed.sum(dim=1, keepdim=True)).log().clamp(min=FORBIDDEN)
    else:
        distribution = policy.get_distribution(inputs)
        parts = distribution.distributions if hasattr(distribution, "distributions") else [distribution.distribution]
        logits = th.cat([part.logits for part in parts], dim=1)
    return logits if masks is None else th.where(masks, logits, FORBIDDEN)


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


def log_tanh_slope(u: th.Tensor) -> th.Tensor:
    """``log(1 − tanh² u)``."""
    return 2 * (math.log(2) - u - functional.softplus(-2 * u))


def entropy(family: Family, params: th.Tensor) -> th.Tensor:
    if not isinstance(family, Gaussian):
        log_p = _log_softmax(family.parts, params)
        return -(log_p.exp() * log_p).sum(dim=1)
    mean, log_std = params.chunk(2, dim=1)
    terms = log_std + (0.5 + HALF_LOG_2PI)
    if family.squashed:
        u = mean[..., None] + log_std.exp()[..., None] * params.new_tensor(NODES)
        terms = terms + log_tanh_slope(u) @ params.new_tensor(WEIGHTS)
    return terms.sum(dim=1)


def kl(family: Family, old: th.Tensor, new: th.Tensor) -> th.Tensor:
    if isinstance(family, Gaussian):
        return gaussian_kl(*old.chunk(2, dim=1), *new.chunk(2, dim=1))
    if isinstance(family, Categorical):
        return categorical_kl(old, new)
    return th.stack([categorical_kl(old[:, part], new[:, part]) for part in family.parts]).sum(dim=0)


class _SquashedNormal(td.TransformedDistribution):
    """In float32 tanh rounds to ±1, whose density is not finite. Such an action counts as the nearest one inside."""

    def log_prob(self, value: th.Tensor) -> th.Tensor:
        normal: Any = self.base_dist
        centre, radius = self.transforms[1].loc, self.transforms[1].scale  # type: ignore[attr-defined]
        eps, varies = th.finfo(th.float32).eps, radius > 0  # A dimension with equal bounds has no say.
        offset, scale = value - centre, th.where(varies, radius, 1)
        u = (offset / scale).clamp(eps / 2 - 1, 1 - eps / 2).atanh()
        terms = th.where(varies, normal.base_dist.log_prob(u) - log_tanh_slope(u) - scale.log(), 0)
        terms = terms.masked_fill(offset.abs() - radius > eps * centre.abs() + eps * radius, -math.inf)
        return terms.reshape(*terms.shape[: terms.ndim - len(self.event_shape)], -1).sum(dim=-1)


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
        dtype = params.dtype if max(family.high.max(), -family.low.min()) <= th.finfo(params.dtype).max else th.float64
        centre, radius = (params.new_tensor(one, dtype=dtype).reshape(shape) for one in (family.centre, family.radius))
        return _SquashedNormal(normal, [td.TanhTransform(), td.AffineTransform(centre, radius)])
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
