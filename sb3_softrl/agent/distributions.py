"""Families of action distributions: exact entropy and KL, sampling, and the way from a draw to the env's action.

A member of a family is one row of ``params``: logits for discrete actions, or the mean followed by the log standard
deviation for Box actions. Actions count from 0 and are neither clipped nor squashed until :meth:`Family.to_env`.
A method that takes an ``Array`` works on NumPy arrays and on tensors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy
from gymnasium import spaces

from sb3_softrl.common.arrays import Array, astype, is_numpy, library, like, log_softmax, pick, softplus
from sb3_softrl.objectives import categorical_kl, gaussian_kl

# The logit of a forbidden action. Its probability is exactly 0, and unlike -inf it keeps 0·log 0 from being NaN.
FORBIDDEN = -1e30
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# Gauss-Hermite quadrature against the standard normal, for the entropy of a squashed Gaussian.
NODES, WEIGHTS = (array.astype(np.float32) for array in np.polynomial.hermite_e.hermegauss(32))
WEIGHTS /= WEIGHTS.sum()
# The width of a box's edge, as a share of its radius: see `Gaussian.played_log_prob`.
_EDGE = 1e-5


def log_tanh_slope(u: Array) -> Array:
    """``log(1 − tanh² u)``, without cancellation at large ``|u|``."""
    return 2 * (math.log(2) - u - softplus(-2 * u))


class Family(ABC):
    """The distributions over one action space. Each method maps (n, P) params to n results."""

    # The columns of each discrete choice in the params, and so in a mask. A Box action has none.
    parts: Sequence[slice] = ()
    squashed = False
    # Of the action's Box dimensions, whose params come after the logits and whose values after the choices.
    box: "Gaussian | None" = None

    @property
    def n_logits(self) -> int:
        return self.parts[-1].stop if self.parts else 0

    @property
    def n_normals(self) -> int:
        return self.box.size if self.box else 0

    def columns(self, actions: Array) -> Array:
        """Where the choices of each action stand in the params: (n, parts)."""
        choices = astype(actions[:, None] if actions.ndim == 1 else actions[:, : len(self.parts)], np.int64)
        return choices if len(self.parts) == 1 else choices + like(choices, np.array([p.start for p in self.parts]))

    def masked(self, params: Array, allowed: Array | None) -> Array:
        """The params with no probability where ``allowed``, which has a flag for each logit, is False."""
        if allowed is None:
            return params
        xp, allowed = library(params), like(params, allowed)
        if not self.box:
            return xp.where(allowed, params, FORBIDDEN)
        logits, rest = params[:, : self.n_logits], params[:, self.n_logits :]
        return xp.concatenate([xp.where(allowed, logits, FORBIDDEN), rest], axis=1)

    def squashing(self, actions: Array) -> Array:
        """What to subtract from ``log_prob`` for the density of the squashed action on [−1, 1]ᵈ."""
        return log_tanh_slope(actions[:, len(self.parts) :]).sum(axis=1) if self.squashed else 0

    def encoded(self, actions: Array) -> Array:
        """As a network's input: each choice one-hot, then the Box dimensions as they are played, in [−1, 1]."""
        blocks = []
        if self.parts:
            hits = self.columns(actions)[..., None] == like(actions, np.arange(self.n_logits))
            blocks.append(hits.any(axis=1))
        if self.box:
            draws = actions[:, len(self.parts) :]
            blocks.append(library(draws).tanh(draws) if self.squashed else self.box.unit(draws).clip(-1, 1))
        return library(actions).concatenate([astype(block, np.float32) for block in blocks], axis=1)

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The best choice after Gumbel noise."""
        return self.mode(params + rng.gumbel(size=params.shape))

    @abstractmethod
    def mode(self, params: Array) -> Array: ...

    def log_prob(self, params: Array, actions: Array) -> Array:
        return pick(self.normalized(params), self.columns(actions)).sum(axis=1)

    def entropy(self, params: Array) -> Array:
        log_p = self.normalized(params)
        return -(library(params).exp(log_p) * log_p).sum(axis=1)

    def kl(self, old: Array, new: Array) -> Array:
        """``KL(old‖new)``, summed over the dimensions of an action."""
        first, *others = (categorical_kl(old[:, part], new[:, part]) for part in self.parts)
        return sum(others, first)

    def normalized(self, logits: Array) -> Array:
        """The log-probability of each choice."""
        return by_part(log_softmax, self.parts, logits)

    @abstractmethod
    def to_env(self, actions: Array) -> Array:
        """The same actions as elements of the env's action space."""

    @abstractmethod
    def from_buffer(self, actions: Array) -> Array:
        """A buffer's (n, action_dim) array in the shape and type that the other methods take."""

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Multiplication by each row's Fisher matrix, which for a choice is ``diag(p) − p·pᵀ``."""

        def block(p: np.ndarray, tangent: np.ndarray) -> np.ndarray:
            return p * (tangent - np.einsum("ij,ij->i", p, tangent)[:, None])

        probabilities = np.exp(self.normalized(params))
        return lambda tangent: by_part(block, self.parts, probabilities, tangent)


def by_part(function: Callable[..., Array], parts: Sequence[slice], *arrays: Array) -> Array:
    """Apply a function to the columns of each choice in turn, and put its results side by side."""
    if len(parts) == 1:
        return function(*arrays)
    results = [function(*(None if array is None else array[:, part] for array in arrays)) for part in parts]
    return library(results[0]).concatenate(results, axis=1)


class Categorical(Family):
    """A Discrete action. Actions are (n,)."""

    def __init__(self, size: int, start: int = 0, dtype: Any = np.int64) -> None:
        self.parts = [slice(0, size)]
        self._start, self._dtype, self._as_drawn = start, dtype, start == 0 and dtype == np.int64

    def mode(self, params: Array) -> Array:
        return params.argmax(1)

    def log_prob(self, params: Array, actions: Array) -> Array:
        if is_numpy(params):
            return super().log_prob(params, actions)
        return -library(params).nn.functional.cross_entropy(params, actions, reduction="none")  # One node, not three.

    def to_env(self, actions: Array) -> Array:
        return actions if self._as_drawn else astype(actions + self._start, self._dtype)

    def from_buffer(self, actions: Array) -> Array:
        return astype(actions.reshape(-1), np.int64)


class Categoricals(Family):
    """Independent choices whose logits stand side by side: MultiDiscrete, or MultiBinary with two logits a bit."""

    def __init__(self, space: Any) -> None:
        sizes = [2] * space.shape[0] if isinstance(space, spaces.MultiBinary) else space.nvec.tolist()
        self.parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self._start, self._dtype = np.array(getattr(space, "start", 0), np.int64), space.dtype

    def mode(self, params: Array) -> Array:
        return library(params).stack([params[:, part].argmax(1) for part in self.parts], 1)

    def to_env(self, actions: Array) -> Array:
        return astype(actions + like(actions, self._start), self._dtype)

    def from_buffer(self, actions: Array) -> Array:
        return astype(actions, np.int64)


class Gaussian(Family):
    """A diagonal Gaussian that is clipped to the box, or squashed into it by tanh. Actions are (n, d).

    ``log_prob`` and ``kl`` are the Gaussian's, since squashing changes no ratio. ``entropy`` is that of the squashed
    action on [−1, 1]ᵈ when there is one.
    """

    def __init__(self, space: spaces.Box, squashed: bool) -> None:
        self.space, self.box = space, self
        self.squashed = squashed
        self.size = space.low.size
        precision = np.promote_types(space.low.dtype, np.float32)
        self.low, self.high = space.low.astype(precision).ravel(), space.high.astype(precision).ravel()
        self._flat = space.dtype if len(space.shape) == 1 else None
        self._bounds = self.low[None], self.high[None]  # NumPy is quickest where the shapes are equal.
        # Halved first, since bounds near the largest float would overflow.
        self.centre, self.radius = self.high / 2 + self.low / 2, self.high / 2 - self.low / 2
        #: Whether actions are rounded. Each whole number then has an interval of 1, and the bounds do too.
        self.whole = space.dtype.kind != "f"
        self.radius += 0.5 * self.whole

    def split(self, params: Array) -> tuple[Array, Array]:
        """The mean and the log standard deviation."""
        return params[:, : self.size], params[:, self.size :]

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_std = self.split(params)
        return mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)

    def mode(self, params: Array) -> Array:
        return params[:, : self.size]

    def _log_densities(self, params: Array, actions: Array) -> Array:
        mean, log_std = self.split(params)
        return -0.5 * ((actions - mean) / library(params).exp(log_std)) ** 2 - log_std - HALF_LOG_2PI

    def log_prob(self, params: Array, actions: Array) -> Array:
        return self._log_densities(params, actions).sum(axis=1)

    def entropy(self, params: Array) -> Array:
        mean, log_std = self.split(params)
        terms = log_std + (0.5 + HALF_LOG_2PI)
        if self.squashed:
            nodes = mean[..., None] + library(params).exp(log_std)[..., None] * like(params, NODES)
            terms = terms + (log_tanh_slope(nodes) * like(params, WEIGHTS)).sum(axis=2)
        return terms.sum(axis=1)

    def kl(self, old: Array, new: Array) -> Array:
        return gaussian_kl(*self.split(old), *self.split(new))

    def to_env(self, actions: Array) -> Array:
        return self.rescaled(library(actions).tanh(actions)) if self.squashed else self._clipped(actions)

    def rescaled(self, actions: Array) -> Array:
        """Points of [−1, 1]ᵈ as elements of the box."""
        return self._clipped(like(actions, self.centre) + like(actions, self.radius) * actions)

    def unit(self, actions: Array) -> Array:
        """Flat elements of the box as points of [−1, 1]ᵈ."""
        return (actions - like(actions, self.centre)) / like(actions, np.where(self.radius > 0, self.radius, 1))

    def _clipped(self, actions: Array) -> Array:
        actions = actions.round() if self.whole else actions
        if is_numpy(actions):
            inside = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        else:
            inside = astype(actions, self.low.dtype).maximum(like(actions, self.low)).minimum(like(actions, self.high))
        return inside if inside.dtype is self._flat else astype(inside, self.space.dtype).reshape(-1, *self.space.shape)

    def from_buffer(self, actions: Array) -> Array:
        return astype(actions, np.float32)

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """It is diagonal: 1/σ² for the mean and 2 for log σ."""
        log_std = self.split(params)[1]
        diagonal = np.concatenate([np.exp(-2 * log_std), np.full_like(log_std, 2)], axis=1)
        return lambda tangent: diagonal * tangent

    # Actions as the env receives them.

    def played_log_prob(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Of actions in the env's units, (n,). A dimension with equal bounds has no say.

        Clipping puts probability on the bounds themselves, and so does tanh once it is rounded. So a thin edge of the
        box counts as a point with a probability, and only the inside has a density. Ratios of policies are then right.
        """
        if self.whole:
            low, high = self._intervals(params, actions)
            low, high = np.minimum(low, -high), np.minimum(high, -low)  # The lower tail is the precise one.
            upper = scipy.special.log_ndtr(high)
            return (upper + np.log(-np.expm1(scipy.special.log_ndtr(low) - upper))).sum(axis=1)
        draws, side, radius = self._undone(actions)
        terms, edge = self._log_densities(params.astype(np.float64), draws), side != 0
        if self.squashed:
            terms -= log_tanh_slope(draws) + np.log(radius)
        terms[edge] = self._log_tails(params, draws, side)
        return terms[:, self.radius > 0].sum(axis=1)

    def draws_behind(self, params: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What the policy drew, given that the env received these actions. On an edge it is a sample of the tail.

        So the mean gradient of their ``log_prob`` is that of :meth:`played_log_prob`.
        """
        (mean, log_std), (draws, side, _) = self.split(params.astype(np.float64)), self._undone(actions)
        if self.whole:
            noise = scipy.stats.truncnorm.ppf(rng.random(mean.shape), *self._intervals(params, actions))
            return (mean + np.exp(log_std) * noise).astype(np.float32)
        edge, fixed = side != 0, self.radius == 0
        tail = self._log_tails(params, draws, side) - rng.exponential(size=edge.sum())
        draws[edge] = mean[edge] - side[edge] * np.exp(log_std[edge]) * scipy.special.ndtri_exp(tail)
        draws[:, fixed] = (mean + np.exp(log_std) * rng.standard_normal(mean.shape))[:, fixed]
        return draws.astype(np.float32)

    def _intervals(self, params: np.ndarray, actions: np.ndarray) -> list[np.ndarray]:
        """The lowest and the highest standard noise that gives each whole number."""
        (mean, log_std), played = self.split(params.astype(np.float64)), actions.reshape(len(actions), -1)
        ends = []
        for side, bound in ((-1, self.low), (1, self.high)):
            draws = np.where(played == bound, self.centre, played + side / 2)
            draws = np.arctanh(self.unit(draws)) if self.squashed else draws
            ends.append(np.where(played == bound, side * np.inf, (draws - mean) * np.exp(-log_std)))
        return ends

    def _log_tails(self, params: np.ndarray, draws: np.ndarray, side: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(params.astype(np.float64))
        return scipy.special.log_ndtr((side * (mean - draws) * np.exp(-log_std))[side != 0])

    def _undone(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The draws behind actions, or where the edge begins; −1 or 1 on an edge, else 0; and the radii."""
        centre, radius = self.centre.astype(np.float64), np.where(self.radius > 0, self.radius, 1).astype(np.float64)
        inner = 1 - np.maximum(_EDGE, 2.0**-21 * np.abs(centre) / radius).clip(max=0.1)
        scaled = self.unit(actions.reshape(len(actions), -1).astype(np.float64))
        side, scaled = np.sign(scaled) * (np.abs(scaled) >= inner), scaled.clip(-inner, inner)
        return np.arctanh(scaled) if self.squashed else centre + radius * scaled, side, radius


def discrete_family(space: spaces.Space) -> Categorical | Categoricals:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start), space.dtype)
    return Categoricals(space)
