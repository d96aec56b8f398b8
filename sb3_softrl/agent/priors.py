"""The action prior that the temperature pulls a policy towards, and its interplay with masks.

A prior reads observations as the env gave them, as arrays or, in an exported agent, as tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from sb3_softrl.agent.distributions import FORBIDDEN, HALF_LOG_2PI, Family, by_part, log_tanh_slope
from sb3_softrl.agent.masks import require_a_choice
from sb3_softrl.common.arrays import Array, as_numpy, astype, is_numpy, largest, library, like, log_softmax, pick
from sb3_softrl.common.observations import Observations, arrays_of, count_rows, map_arrays
from sb3_softrl.common.structures import has_box, leaves_of

PriorArgument = str | Sequence[Any] | np.ndarray | Callable[[Any], Any] | BaseAlgorithm | None


class BoxDensity(NamedTuple):
    """A prior over Box actions in some states, as a density over the values u that tanh squashes into [−1, 1]ᵈ.

    Its log is ``offset − Σ (x·gain − shift)²/2``. Either x is u, or it is tanh u and tanh's log-slope is added.
    """

    offset: Any  # (n,), or one number for all
    gain: Any = None  # (n, d); None if it is 0
    shift: Any = None
    squashed: bool = False  # whether x is u

    def at(self, u: Array) -> Array:
        terms = 0 if self.squashed else log_tanh_slope(u)
        if self.gain is not None:
            x = u if self.squashed else library(u).tanh(u)
            terms = terms - 0.5 * (x * self.gain - self.shift) ** 2
        return self.offset + terms.sum(axis=1)  # type: ignore[union-attr]


class Prior(nn.Module):
    """The counting measure, or Lebesgue measure on [−1, 1]ᵈ. With it the regulariser is plain entropy."""

    reads_observations = False
    # For a prior that has to see each step once, and in order: that of its memory.
    memory_shape: Any = None
    # A prior of probabilities is uniform in each Box dimension, whose length is 2.
    _log_length = 0.0

    def __init__(self, parts: Sequence[slice]) -> None:
        super().__init__()
        self.parts = parts

    def allowed(self, observations: Observations, masks: Array | None) -> Array | None:
        """The choices that both the masks and the prior permit; ``None`` if that is all of them."""
        return masks

    def log_probs(self, observations: Observations, masks: Array | None) -> Array | None:
        """log prior of each discrete choice, ``-inf`` where it is forbidden; ``None`` if it is 0 throughout."""
        return None if masks is None else _masked(like(masks, np.zeros(1, np.float32)), masks)

    def log_density(
        self, family: Family, observations: Observations, masks: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray | float:
        """log prior of the actions taken. For Box dimensions it is a density over the values before squashing."""
        terms = _of_choices(family, self.log_probs(observations, masks), actions) if self.parts else 0.0
        if not family.box:
            return terms
        return terms + self.box_density(family, observations).at(actions[:, len(self.parts) :])

    def box_density(self, family: Family, observations: Observations) -> BoxDensity:
        return BoxDensity(np.array([-self._log_length * family.n_normals], np.float32))

    def logged_density(self, family: Family, observations: Observations) -> BoxDensity:
        """For a fit to logs. Truncating a clipped logger would pull the policy away from the bounds that it used."""
        return self.box_density(family, observations)

    def max_entropy(self, space: spaces.Space) -> float:
        """The entropy that a policy tends to as τ grows."""
        n_normals = sum(leaf.low.size for _, leaf in leaves_of(space) if isinstance(leaf, spaces.Box))
        return n_normals * float(np.log(2)) + self._choice_entropy()

    def _choice_entropy(self) -> float:
        return float(sum(np.log(part.stop - part.start) for part in self.parts))

    def check_target_entropy(self, target: float, space: spaces.Space) -> None:
        highest, discrete = self.max_entropy(space), not has_box(space)
        if target > highest + 1e-6 or (discrete and target <= 0):
            raise ValueError(
                f"target_entropy must be {'above 0 and ' if discrete else ''}at most {highest:.4f} nats, "
                f"the largest possible entropy, got {target}"
            )

    def _renormalized(self, logits: Array, masks: Array | None = None) -> Array:
        logits = _masked(logits, masks)
        if is_numpy(logits):  # A graph cannot branch on values.
            complaint = "The prior gives no probability to any action the mask allows"
            require_a_choice(logits > -np.inf, self.parts, complaint)
        return astype(by_part(log_softmax, self.parts, logits), np.float32)


def _masked(logits: Array, masks: Array | None) -> Array:
    return logits if masks is None else library(logits).where(masks, logits, -math.inf)


def _of_choices(family: Family, log_probs: np.ndarray | None, actions: np.ndarray) -> np.ndarray | float:
    if log_probs is None:
        return 0.0
    return pick(np.broadcast_to(log_probs, (len(actions), family.n_logits)), family.columns(actions)).sum(axis=1)


def _log(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        return library(probabilities).log(probabilities)


class UniformBoxPrior(Prior):
    _log_length = np.log(2)


class VectorPrior(Prior):
    """The same probabilities in every state."""

    _log_length = np.log(2)

    def __init__(self, parts: Sequence[slice], probabilities: np.ndarray) -> None:
        super().__init__(parts)
        self._log_probs, self._forbids = self._renormalized(_log(probabilities[None])), not probabilities.all()

    def allowed(self, observations: Observations, masks: Array | None) -> Array | None:
        return self.log_probs(observations, masks) > -math.inf if self._forbids else masks

    def log_probs(self, observations: Observations, masks: Array | None) -> Array:
        return self._log_probs if masks is None else self._renormalized(like(masks, self._log_probs), masks)

    def _choice_entropy(self) -> float:
        log_probs = self._log_probs[self._log_probs > -np.inf]
        return -float(np.exp(log_probs) @ log_probs)


class _StatePrior(Prior):
    """Probabilities that depend on the state."""

    reads_observations, _log_length = True, np.log(2)

    def allowed(self, observations: Observations, masks: Array | None) -> Array | None:
        return self.log_probs(observations, masks) > -math.inf if self.parts else None  # type: ignore[operator]


class TablePrior(_StatePrior):
    """A row of log-probabilities for each Discrete observation."""

    def __init__(self, parts: Sequence[slice], log_table: np.ndarray, start: int) -> None:
        super().__init__(parts)
        self._table, self._start = log_table, start

    def log_probs(self, observations: Observations, masks: Array | None) -> Array:
        states = astype(observations.reshape(-1), np.int64) - self._start
        return self._renormalized(like(states, self._table)[states], masks)


class FunctionPrior(_StatePrior):
    """A function from a batch of observations to probabilities."""

    def __init__(self, parts: Sequence[slice], function: Callable[[Observations], Any]) -> None:
        if not parts:
            raise ValueError("With Box actions, prior must be None, 'uniform' or a trained model, got a function")
        super().__init__(parts)
        self.function = function

    def log_probs(self, observations: Observations, masks: Array | None) -> Array:
        if not is_numpy(arrays_of(observations)[0]):
            if not isinstance(result := self.function(map_arrays(th.clone, observations)), th.Tensor):
                raise TypeError(f"it returns a {type(result).__name__}, not a tensor")
            return self._renormalized(_log(result.double()).float(), masks)
        result = self.function(map_arrays(np.array, observations))  # a copy, which it may write to
        probabilities = np.asarray(as_numpy(result) if isinstance(result, th.Tensor) else result, np.float64)
        if probabilities.shape != (shape := (count_rows(observations), self.parts[-1].stop)):
            raise ValueError(
                f"The function in prior was given a batch of {shape[0]} observations, and must return probabilities "
                f"of the shape {shape}, got {probabilities.shape}"
            )
        _require_distributions(probabilities, self.parts)
        return self._renormalized(_log(probabilities), masks)


class ModelPrior(_StatePrior):
    """The policy of another agent.

    :param cutoff: It forbids the choices whose probability is less than this share of the largest.
    """

    def __init__(self, parts: Sequence[slice], agent: Any, cutoff: float = 0.0) -> None:
        super().__init__(parts)
        self.agent, self.cutoff, self.memory_shape = agent, cutoff, agent.memory_shape

    def gaps(self, logits: Array) -> Array:
        """Each logit less the largest of its part."""
        return by_part(lambda own: own - largest(own), self.parts, logits)

    def log_probs(self, observations: Observations, masks: Array | None) -> Array:
        return self._from_params(self.agent(observations, masks))

    def _from_params(self, params: Array) -> Array:
        logits = params[:, : self.parts[-1].stop]
        least = math.log(self.cutoff) if self.cutoff else FORBIDDEN / 2
        return self._renormalized(logits, self.gaps(logits) >= least)

    def log_density(
        self, family: Family, observations: Observations, masks: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray | float:
        params = self.agent(observations, masks)
        terms = _of_choices(family, self._from_params(params), actions) if self.parts else 0.0
        if not family.box:
            return terms
        return terms + self._of_box(family, params).at(actions[:, len(self.parts) :])

    def box_density(self, family: Family, observations: Observations) -> BoxDensity:
        return self._of_box(family, self.agent(observations, None))

    def logged_density(self, family: Family, observations: Observations) -> BoxDensity:
        return self._of_box(family, self.agent(observations, None), keeps_mean=True)

    def _of_box(self, family: Any, params: np.ndarray, keeps_mean: bool = False) -> BoxDensity:
        box, theirs = family.box, self.agent.family.box
        mean, log_std = theirs.split(params[:, family.n_logits :].astype(np.float64))
        gain = np.exp(-log_std)
        if theirs.squashed:
            return BoxDensity(-(log_std + HALF_LOG_2PI).sum(axis=1), gain, mean * gain, True)
        # A clipped Gaussian has atoms at the bounds, and so no density. Its stand-in is the truncated Gaussian.
        radius = np.maximum(box.radius, 1e-6)  # A dimension with equal bounds then counts as uniform.
        shift, gain = (mean - box.centre) * gain, radius * gain
        if keeps_mean:
            shift = shift + _outward(shift - gain) - _outward(-shift - gain)
        near, far = scipy.special.log_ndtr(gain - np.abs(shift)), scipy.special.log_ndtr(-gain - np.abs(shift))
        log_mass = near + np.log(-np.expm1(far - near))
        return BoxDensity((np.log(gain) - HALF_LOG_2PI - log_mass).sum(axis=1), gain, shift)


def _outward(excess: np.ndarray) -> np.ndarray:
    """How far to move a Gaussian, so that truncating it gives about the mean that clipping gave. It is a fitted curve.

    :param excess: How far its mean is beyond the bound. Both are in standard deviations.
    """
    return 1.85 * np.exp(np.minimum(1.6 * excess, 0.5))


def _require_distributions(rows: np.ndarray, parts: Sequence[slice]) -> None:
    sums = np.stack([rows[:, part].sum(axis=1) for part in parts], axis=1)
    valid = (rows >= 0).all(axis=1) & (np.abs(sums - 1) <= 1e-4).all(axis=1)
    if not valid.all():
        raise ValueError(
            f"prior must be non-negative and sum to 1 in each dimension of the action, got "
            f"{rows[valid.argmin()].tolist()}{f' in row {valid.argmin()}' if len(rows) > 1 else ''}"
        )


def fixed_prior(prior: Any, parts: Sequence[slice], states: spaces.Space) -> Prior:
    """The prior for an argument that is neither a model nor a function."""
    if prior is None:
        return Prior(parts)
    if isinstance(prior, str) and prior == "uniform":
        return VectorPrior(parts, np.ones(parts[-1].stop)) if parts else UniformBoxPrior(parts)
    try:
        probabilities = np.array(prior, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"prior must be None, 'uniform', a vector or a table of probabilities, a function or a trained model, "
            f"got {prior!r}"
        ) from None
    if not parts:
        raise ValueError(f"With Box actions, prior must be None, 'uniform' or a trained model, got {prior!r}")
    width = parts[-1].stop
    if probabilities.ndim == 2:
        if not isinstance(states, spaces.Discrete):
            raise ValueError(f"A table as the prior needs Discrete observations, got {states}; pass a function")
        if probabilities.shape != (states.n, width):
            raise ValueError(
                f"A table as the prior must have the shape ({states.n}, {width}), got {probabilities.shape}"
            )
        _require_distributions(probabilities, parts)
        return TablePrior(parts, _log(probabilities), int(states.start))
    if probabilities.shape != (width,):
        raise ValueError(f"prior must hold {width} probabilities, one per action, got {prior!r}")
    _require_distributions(probabilities[None], parts)
    return VectorPrior(parts, probabilities)
