"""A policy's params as a ``torch.distributions.Distribution``, for users."""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from torch import distributions as td
from torch.nn import functional

from sb3_softrl.agent.distributions import FORBIDDEN, Categorical, Family, Gaussian, log_tanh_slope
from sb3_softrl.agent.product import Product
from sb3_softrl.agent.q_actions import Combinations
from sb3_softrl.common.structures import leaf_at, nest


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


class _Combination(td.Distribution):
    """A choice among combinations, whose event is the components, counted from 0."""

    def __init__(self, family: Combinations, logits: th.Tensor) -> None:
        self._choice, self._codes = td.Categorical(logits=logits), th.as_tensor(family.codes, device=logits.device)
        self._steps = self._codes.new_tensor([math.prod(family.sizes[i + 1 :]) for i in range(len(family.sizes))])
        super().__init__(self._choice.batch_shape, self._codes.shape[1:], validate_args=False)

    @property
    def mode(self) -> th.Tensor:
        return self._codes[self._choice.mode]

    def sample(self, sample_shape: Any = ()) -> th.Tensor:
        return self._codes[self._choice.sample(sample_shape)]

    def log_prob(self, value: th.Tensor) -> th.Tensor:
        return self._choice.log_prob((value * self._steps).sum(dim=-1))

    def entropy(self) -> th.Tensor:
        return self._choice.entropy()


class _Composite(td.Distribution):
    """Its event is a dict or a tuple of tensors. ``parts`` holds the distribution of each in the same way."""

    def __init__(self, family: Product, params: th.Tensor) -> None:
        self._family = family
        self._leaves = [as_distribution(leaf.family, leaf.space, params[..., leaf.params]) for leaf in family.leaves]
        self.parts = nest(family.space, iter(self._leaves))
        super().__init__(params.shape[:-1], validate_args=False)

    @property
    def mode(self) -> Any:
        return nest(self._family.space, (one.mode for one in self._leaves))

    def sample(self, sample_shape: Any = ()) -> Any:
        return nest(self._family.space, (one.sample(sample_shape) for one in self._leaves))

    def log_prob(self, value: Any) -> th.Tensor:
        both = zip(self._leaves, self._family.leaves, strict=True)
        return th.stack([one.log_prob(leaf_at(value, leaf.path)) for one, leaf in both]).sum(dim=0)

    def entropy(self) -> th.Tensor:
        return th.stack([one.entropy() for one in self._leaves]).sum(dim=0)


def as_distribution(family: Family, space: spaces.Space, params: th.Tensor) -> td.Distribution:
    """A distribution whose batch shape is ``params.shape[:-1]`` and whose event is one whole action.

    Discrete choices count from 0. A squashed Gaussian is over the env's box; any other is not clipped.
    """
    if isinstance(family, Product):
        return _Composite(family, params)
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
    if isinstance(family, Combinations):
        return _Combination(family, logits)
    if isinstance(family, Categorical):
        return td.Categorical(logits=logits)
    widest = max(part.stop - part.start for part in family.parts)
    padded = [
        functional.pad(logits[..., part], (0, widest - part.stop + part.start), value=-math.inf)
        for part in family.parts
    ]
    return td.Independent(td.Categorical(logits=th.stack(padded, dim=-2)), 1)
