"""SoftQL's proposal distribution: a mixture on [−1, 1]ᵈ with a density that is bounded above and below."""

import math

import numpy as np
import torch as th

from sb3_softrl.common.arrays import Array, library, like, log_softmax, softplus

# The share of the uniform density. It bounds every importance weight, and finds the modes that the rest has missed.
UNIFORM_SHARE = 0.125
_LOG_SCALES = (math.log(1e-3), math.log(2.0))
_MAX_LOGIT = 4.0


def output_bounds(n_components: int, n_dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest parameters of a :class:`LogisticMixture`, each (C, 1 + 2d)."""
    low = [-_MAX_LOGIT] + [-1.0] * n_dimensions + [_LOG_SCALES[0]] * n_dimensions
    high = [_MAX_LOGIT] + [1.0] * n_dimensions + [_LOG_SCALES[1]] * n_dimensions
    return np.array([low] * n_components, np.float32), np.array([high] * n_components, np.float32)


class LogisticMixture:
    """The uniform density mixed with C products of logistic densities, each truncated to [−1, 1].

    ``exp(Q/τ)`` often peaks at a bound, where a squashed Gaussian's density falls to 0 and its weights explode. A
    truncated logistic can peak there, has exponential tails, and inverts in closed form.

    :param params: For each of B states and C components: a logit, d locations and d log-scales, (B, C, 1 + 2d),
        within :func:`output_bounds`. An array or a tensor, as the other arguments then are.
    """

    def __init__(self, params: Array) -> None:
        self._xp = xp = library(params)
        self._dimensions = size = (params.shape[2] - 1) // 2
        self.locations, self._log_scales = params[..., 1 : 1 + size], params[..., 1 + size :]
        self._log_shares = log_softmax(params[..., 0]) + math.log(1 - UNIFORM_SHARE)
        self._scales = xp.exp(self._log_scales)
        # The untruncated mass below the box and inside it. The bounds on the parameters keep the second above 0.2.
        self._below, up_to = (0.5 + 0.5 * xp.tanh((end - self.locations) / (2 * self._scales)) for end in (-1, 1))
        self._inside = up_to - self._below

    def transform(self, points: Array) -> Array:
        """Turn uniform points of the unit cube, (B, n, 1 + d), into samples, (B, n, d).

        A point's first coordinate picks the component, and the others are quantiles within it.
        """
        xp, n_components, size = self._xp, self._log_shares.shape[1], self._dimensions
        picks = (xp.exp(self._log_shares).cumsum(1)[:, None] < points[..., :1]).sum(axis=2)[..., None]
        table = xp.concatenate([self.locations, self._scales, self._below, self._inside], axis=2)
        picked = xp.where(picks == like(points, np.arange(n_components)), xp.ones_like(points[..., :1]), 0) @ table
        locations, scales, below, inside = (picked[..., i * size : (i + 1) * size] for i in range(4))
        mass = (below + points[..., 1:] * inside).clip(1e-7, 1 - 1e-7)
        samples = locations + scales * xp.log(mass / (1 - mass))
        return xp.where(picks == n_components, 2 * points[..., 1:] - 1, samples.clip(-1, 1))

    def log_prob(self, actions: Array) -> Array:
        """The log-density of actions in the box, (B, n, d) to (B, n)."""
        xp = self._xp
        # The n actions go last: both libraries vectorise along that axis, and C and d are short.
        z = (actions.swapaxes(1, 2)[:, None] - self.locations[..., None]) / self._scales[..., None]
        offsets = self._log_shares - (self._log_scales + xp.log(self._inside)).sum(axis=2)
        uniform = math.log(UNIFORM_SHARE) - self._dimensions * math.log(2)
        terms = offsets[..., None] + (z - 2 * softplus(z)).sum(axis=2) - uniform
        # exp() is very slow where it underflows, and such terms count for nothing.
        top = xp.amax(terms, axis=1).clip(min=0)
        top = top if xp is np else top.detach()
        return uniform + top + xp.log(xp.exp((terms - top[:, None]).clip(min=-30)).sum(axis=1) + xp.exp(-top))

    # What training needs, on arrays. The fast engine has the same two in kernels.

    @classmethod
    def propose(cls, params: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The samples at these points, and their log-densities."""
        actions = (mixture := cls(params)).transform(points)
        return actions, mixture.log_prob(actions).astype(np.float64)

    @classmethod
    def cross_entropy(cls, params: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """``−Σ weights·log_prob(actions)``, and its gradient in the params."""
        leaf = th.tensor(params, requires_grad=True)
        loss = -(th.from_numpy(weights) * cls(leaf).log_prob(th.from_numpy(actions))).sum()
        return loss.item(), th.autograd.grad(loss, leaf)[0].numpy()
