"""The families of :mod:`sb3_softrl.agent.distributions` in PyTorch, for autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from stable_baselines3.common import distributions as sb3
from torch import distributions as td
from torch.nn import functional

from sb3_softrl.agent.distributions import FORBIDDEN, HALF_LOG_2PI, NODES, WEIGHTS, Categorical, Family, Gaussian
from sb3_softrl.agent.product import Product
from sb3_softrl.objectives import categorical_kl, gaussian_kl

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
    if isinstance(inner, th.Tensor):
        return inner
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


def _total(terms: list[th.Tensor]) -> th.Tensor:
    return sum(terms[1:], terms[0])


def log_prob(family: Family, params: th.Tensor, actions: th.Tensor) -> th.Tensor:
    if isinstance(family, Product):
        taken = [actions[:, values] if side.box else actions[:, values].long() for side, _, values in family.sides]
        return _total(
            [log_prob(side, params[:, own], one) for (side, own, _), one in zip(family.sides, taken, strict=True)]
        )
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
    if isinstance(family, Product):
        return _total([entropy(side, params[:, own]) for side, own, _ in family.sides])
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
    if isinstance(family, Product):
        return _total([kl(side, old[:, own], new[:, own]) for side, own, _ in family.sides])
    if isinstance(family, Gaussian):
        return gaussian_kl(*old.chunk(2, dim=1), *new.chunk(2, dim=1))
    if isinstance(family, Categorical):
        return categorical_kl(old, new)
    return th.stack([categorical_kl(old[:, part], new[:, part]) for part in family.parts]).sum(dim=0)
