"""Families of action distributions in NumPy: sampling, exact entropy and KL, and the Fisher matrix.

A member of a family is one row of ``params``: logits for discrete actions, or the mean followed by the log standard
deviation for Box actions. Actions count from 0 and are neither clipped nor squashed until :meth:`Family.to_env`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

# The logit of a forbidden action. Its probability is exactly 0, and unlike -inf it keeps 0·log 0 from being NaN.
FORBIDDEN = -1e30
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# Gauss-Hermite quadrature against the standard normal, for the entropy of a squashed Gaussian.
NODES, WEIGHTS = (array.astype(np.float32) for array in np.polynomial.hermite_e.hermegauss(32))
WEIGHTS /= WEIGHTS.sum()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    if logits.shape[1] < 8:  # NumPy reduces many short rows far sooner if they are stored by column.
        logits = np.asfortranarray(logits)
    shifted = logits - np.maximum.reduce(logits, axis=1, keepdims=True)
    shifted -= np.log(np.add.reduce(np.exp(shifted), axis=1, keepdims=True))
    return shifted


def log_tanh_slope(u: np.ndarray) -> np.ndarray:
    """``log(1 − tanh² u)``, without cancellation at large ``|u|``."""
    magnitude = np.abs(u)
    return 2 * (math.log(2) - magnitude - np.log1p(np.exp(-2 * magnitude)))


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

    def columns(self, codes: np.ndarray) -> np.ndarray:
        """Where discrete actions, as a buffer holds them, stand in the params: (n, parts)."""
        return self.from_buffer(codes).reshape(len(codes), len(self.parts)) + [part.start for part in self.parts]

    def covering(self, masks: np.ndarray) -> np.ndarray:
        """Masks with a flag for each param."""
        return masks

    @abstractmethod
    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def mode(self, params: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def log_prob(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def entropy(self, params: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """``KL(old‖new)``, summed over the dimensions of an action."""

    @abstractmethod
    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """The same actions as elements of the env's action space."""

    @abstractmethod
    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        """A buffer's (n, action_dim) array in the shape and type that the other methods take."""

    @abstractmethod
    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Multiplication by each row's Fisher matrix."""


class Categorical(Family):
    """A Discrete action. Actions are (n,)."""

    def __init__(self, size: int, start: int = 0, dtype: Any = np.int64) -> None:
        self.parts = [slice(0, size)]
        self._start, self._dtype, self._as_drawn = start, dtype, start == 0 and dtype == np.int64

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (params + rng.gumbel(size=params.shape)).argmax(axis=1)

    def mode(self, params: np.ndarray) -> np.ndarray:
        return params.argmax(axis=1)

    def log_prob(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return log_softmax(params)[np.arange(len(params)), actions]

    def entropy(self, params: np.ndarray) -> np.ndarray:
        log_p = log_softmax(params)
        return -(np.exp(log_p) * log_p).sum(axis=1)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        log_p = log_softmax(old)
        return (np.exp(log_p) * (log_p - log_softmax(new))).sum(axis=1)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._as_drawn else (actions + self._start).astype(self._dtype)

    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(-1).astype(np.int64, copy=False)

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """``diag(p) − p·pᵀ``."""
        p = np.exp(log_softmax(params))
        return lambda tangent: p * (tangent - np.einsum("ij,ij->i", p, tangent)[:, None])


class Categoricals(Family):
    """Independent choices whose logits stand side by side: MultiDiscrete, or MultiBinary with two logits a bit."""

    def __init__(self, space: spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        binary = isinstance(space, spaces.MultiBinary)
        sizes = [2] * space.shape[0] if binary else space.nvec.tolist()  # type: ignore[union-attr]
        self.parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self._choices = [(Categorical(part.stop - part.start), part) for part in self.parts]
        self._start = getattr(space, "start", 0)
        self._dtype = space.dtype

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.mode(params + rng.gumbel(size=params.shape))

    def mode(self, params: np.ndarray) -> np.ndarray:
        return np.stack([params[:, part].argmax(axis=1) for part in self.parts], axis=1)

    def log_prob(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        terms = [one.log_prob(params[:, part], actions[:, i]) for i, (one, part) in enumerate(self._choices)]
        return np.sum(terms, axis=0)

    def entropy(self, params: np.ndarray) -> np.ndarray:
        return np.sum([one.entropy(params[:, part]) for one, part in self._choices], axis=0)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.sum([one.kl(old[:, part], new[:, part]) for one, part in self._choices], axis=0)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return (actions + self._start).astype(self._dtype)

    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.int64, copy=False)

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        blocks = [(one.fisher(params[:, part]), part) for one, part in self._choices]
        return lambda tangent: np.concatenate([block(tangent[:, part]) for block, part in blocks], axis=1)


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

    def split(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the log standard deviation."""
        return params[:, : self.size], params[:, self.size :]

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_std = self.split(params)
        return mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)

    def mode(self, params: np.ndarray) -> np.ndarray:
        return self.split(params)[0]

    def log_prob(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(params)
        z = (actions - mean) / np.exp(log_std)
        return -self.size * HALF_LOG_2PI - np.add.reduce(0.5 * z * z + log_std, axis=1)

    def entropy(self, params: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(params)
        terms = log_std + (0.5 + HALF_LOG_2PI)
        if self.squashed:
            terms += log_tanh_slope(mean[..., None] + np.exp(log_std)[..., None] * NODES) @ WEIGHTS
        return terms.sum(axis=1)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        (old_mean, old_log_std), (mean, log_std) = self.split(old), self.split(new)
        log_ratio = 2 * (old_log_std - log_std)
        return 0.5 * (np.expm1(log_ratio) - log_ratio + ((mean - old_mean) * np.exp(-log_std)) ** 2).sum(axis=1)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.rescaled(np.tanh(actions)) if self.squashed else self._clipped(actions)

    def rescaled(self, actions: np.ndarray) -> np.ndarray:
        """Points of [−1, 1]ᵈ as elements of the box."""
        return self._clipped(self.centre + self.radius * actions)

    def _clipped(self, actions: np.ndarray) -> np.ndarray:
        inside = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        return inside if inside.dtype is self._flat else inside.astype(self.space.dtype).reshape(-1, *self.space.shape)

    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.float32, copy=False)

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """It is diagonal: 1/σ² for the mean and 2 for log σ."""
        log_std = self.split(params)[1]
        diagonal = np.concatenate([np.exp(-2 * log_std), np.full_like(log_std, 2)], axis=1)
        return lambda tangent: diagonal * tangent


def discrete_family(space: spaces.Space) -> Categorical | Categoricals:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start), space.dtype)
    return Categoricals(space)  # type: ignore[arg-type]
