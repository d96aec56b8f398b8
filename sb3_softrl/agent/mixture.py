"""SoftQL's proposal distribution: a mixture on [−1, 1]ᵈ with a density that is bounded above and below."""

import math

import torch as th
from torch.nn.functional import softplus

# The share of the uniform density. It bounds every importance weight, and finds the modes that the rest has missed.
UNIFORM_SHARE = 0.125
_LOG_SCALES = (math.log(1e-3), math.log(2.0))
_MAX_LOGIT = 4.0


def output_bounds(n_components: int, n_dimensions: int) -> tuple[th.Tensor, th.Tensor]:
    """The lowest and highest parameters of a :class:`LogisticMixture`, each (C, 1 + 2d)."""
    low = [-_MAX_LOGIT] + [-1.0] * n_dimensions + [_LOG_SCALES[0]] * n_dimensions
    high = [_MAX_LOGIT] + [1.0] * n_dimensions + [_LOG_SCALES[1]] * n_dimensions
    return th.tensor(low).repeat(n_components, 1), th.tensor(high).repeat(n_components, 1)


class LogisticMixture:
    """The uniform density mixed with C products of logistic densities, each truncated to [−1, 1].

    ``exp(Q/τ)`` often peaks at a bound, where a squashed Gaussian's density falls to 0 and its weights explode. A
    truncated logistic can peak there, has exponential tails, and inverts in closed form.

    :param params: For each of B states and C components: a logit, d locations and d log-scales, (B, C, 1 + 2d),
        within :func:`output_bounds`.
    """

    def __init__(self, params: th.Tensor) -> None:
        self._dimensions = (params.shape[2] - 1) // 2
        logits, self.locations, self._log_scales = params.split([1, self._dimensions, self._dimensions], dim=2)
        self._log_shares = logits[..., 0].log_softmax(dim=1) + math.log(1 - UNIFORM_SHARE)
        self._scales = self._log_scales.exp()
        # The untruncated mass below the box and inside it. The bounds on the parameters keep the second above 0.2.
        self._below = th.sigmoid((-1 - self.locations) / self._scales)
        self._inside = th.sigmoid((1 - self.locations) / self._scales) - self._below

    def transform(self, points: th.Tensor) -> th.Tensor:
        """Turn uniform points of the unit cube, (B, n, 1 + d), into samples, (B, n, d).

        A point's first coordinate picks the component, and the others are quantiles within it.
        """
        n_components = self._log_shares.shape[1]
        picks = (self._log_shares.exp().cumsum(dim=1)[:, None] < points[..., :1]).sum(dim=2, keepdim=True)
        table = th.cat([self.locations, self._scales, self._below, self._inside], dim=2)
        picked = table.gather(1, picks.clamp(max=n_components - 1).expand(-1, -1, table.shape[2]))
        locations, scales, below, inside = picked.chunk(4, dim=2)
        quantiles = points[..., 1:]
        samples = locations + scales * th.logit(below + quantiles * inside, eps=1e-7)
        return th.where(picks == n_components, 2 * quantiles - 1, samples.clamp(-1, 1))

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """The log-density of actions in the box, (B, n, d) to (B, n)."""
        # The n actions go last: torch vectorises along that axis, and C and d are short.
        z = (actions.transpose(1, 2)[:, None].contiguous() - self.locations[..., None]) / self._scales[..., None]
        offsets = self._log_shares - (self._log_scales + self._inside.log()).sum(dim=2)
        components = offsets[..., None] + (z - 2 * softplus(z)).sum(dim=2)
        uniform = math.log(UNIFORM_SHARE) - self._dimensions * math.log(2)
        terms = th.cat([components, th.full_like(components[:, :1], uniform)], dim=1)
        # exp() is very slow where it underflows, and such terms count for nothing.
        largest = terms.detach().amax(dim=1)
        return largest + (terms - largest[:, None]).clamp(min=-30).exp().sum(dim=1).log()
