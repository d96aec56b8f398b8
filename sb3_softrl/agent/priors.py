"""The action prior that the temperature pulls a policy towards, and its interplay with masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.agent.distributions import FORBIDDEN, Family, Gaussian, log_softmax, log_tanh_slope
from sb3_softrl.agent.masks import require_a_choice
from sb3_softrl.common.observations import Observations, arrays_of
from sb3_softrl.common.structures import has_box, leaves_of

PriorArgument = str | Sequence[Any] | np.ndarray | Callable[[Any], Any] | BaseAlgorithm | None


class Prior:
    """The counting measure, or Lebesgue measure on [−1, 1]ᵈ. With it the regulariser is plain entropy."""

    reads_observations = False
    # A model as the prior forbids the actions whose probability is less than this share of the largest.
    cutoff = 0.0
    # Whether it has to see each step once, and in order.
    remembers = False
    # A prior of probabilities is uniform in each Box dimension, whose length is 2.
    _log_length = 0.0

    def __init__(self, parts: Sequence[slice]) -> None:
        self.parts = parts

    def allowed(self, observations: Observations, masks: np.ndarray | None, n_rows: int) -> np.ndarray | None:
        """The actions that both the masks and the prior permit; ``None`` if that is all of them."""
        return masks

    def log_probs(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray | None:
        """log prior of each discrete choice, ``-inf`` where it is forbidden; ``None`` if it is 0 throughout."""
        return None if masks is None else np.where(masks, np.float32(0), np.float32(-np.inf))

    def log_density(
        self, family: Family, observations: Observations, masks: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray | float:
        """log prior of the actions taken. For Box dimensions it is a density over the values before squashing."""
        terms = self._of_choices(self.log_probs(observations, masks), actions) if self.parts else 0.0
        if not family.box:
            return terms
        return terms + (log_tanh_slope(actions[:, len(self.parts) :]) - self._log_length).sum(axis=1)

    def _of_choices(self, log_probs: np.ndarray | None, actions: np.ndarray) -> np.ndarray | float:
        if log_probs is None:
            return 0.0
        choices = actions.reshape(len(actions), -1)[:, : len(self.parts)].astype(np.int64, copy=False)
        return np.take_along_axis(log_probs, choices + [part.start for part in self.parts], axis=1).sum(axis=1)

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

    def _renormalized(self, logits: np.ndarray) -> np.ndarray:
        require_a_choice(logits > -np.inf, self.parts, "The prior gives no probability to any action the mask allows")
        return np.concatenate([log_softmax(logits[:, part]) for part in self.parts], axis=1)


class UniformBoxPrior(Prior):
    _log_length = np.log(2)


class VectorPrior(Prior):
    """The same probabilities in every state."""

    _log_length = np.log(2)

    def __init__(self, parts: Sequence[slice], probabilities: np.ndarray) -> None:
        super().__init__(parts)
        self._support = None if probabilities.all() else probabilities[None] > 0
        with np.errstate(divide="ignore"):
            self._log_probs = self._renormalized(np.log(probabilities[None])).astype(np.float32)

    def allowed(self, observations: Observations, masks: np.ndarray | None, n_rows: int) -> np.ndarray | None:
        if self._support is None:
            return masks
        return self._support.repeat(n_rows, axis=0) if masks is None else self.log_probs(None, masks) > -np.inf

    def log_probs(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return self._log_probs if masks is None else self._renormalized(np.where(masks, self._log_probs, -np.inf))

    def _choice_entropy(self) -> float:
        log_probs = self._log_probs[self._log_probs > -np.inf]
        return -float(np.exp(log_probs) @ log_probs)


class _StatePrior(Prior):
    """Probabilities that depend on the state."""

    reads_observations, _log_length = True, np.log(2)

    def allowed(self, observations: Observations, masks: np.ndarray | None, n_rows: int) -> np.ndarray | None:
        return self.log_probs(observations, masks) > -np.inf if self.parts else None  # type: ignore[operator, return-value]

    def _from_probabilities(self, probabilities: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self._renormalized(np.log(probabilities if masks is None else probabilities * masks)).astype(
                np.float32
            )


class TablePrior(_StatePrior):
    """A row of probabilities for each Discrete observation."""

    def __init__(self, parts: Sequence[slice], table: np.ndarray, start: int) -> None:
        super().__init__(parts)
        self.table, self._start = table, start

    def log_probs(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return self._from_probabilities(self.table[observations.ravel().astype(np.int64) - self._start], masks)


class FunctionPrior(_StatePrior):
    """A function from a batch of observations to probabilities."""

    def __init__(self, parts: Sequence[slice], function: Callable[[Observations], Any]) -> None:
        if not parts:
            raise ValueError("With Box actions, prior must be None, 'uniform' or a trained model, got a function")
        super().__init__(parts)
        self._function = function

    def log_probs(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        shape, result = (len(arrays_of(observations)[0]), self.parts[-1].stop), self._function(observations)
        probabilities = np.asarray(result.detach().cpu() if isinstance(result, th.Tensor) else result, np.float64)
        if probabilities.shape != shape:
            raise ValueError(
                f"The function in prior was given a batch of {shape[0]} observations, and must return probabilities "
                f"of the shape {shape}, got {probabilities.shape}"
            )
        _require_distributions(probabilities, self.parts)
        return self._from_probabilities(probabilities, masks)


class ModelPrior(_StatePrior):
    """The policy of a trained model. ``reference`` gives its family and params for observations and their masks."""

    def __init__(self, parts: Sequence[slice], reference: Any) -> None:
        super().__init__(parts)
        self._reference, self.remembers = reference, reference.remembers

    def gaps(self, logits: np.ndarray) -> np.ndarray:
        """Each logit less the largest of its part."""
        return np.concatenate(
            [logits[:, one] - logits[:, one].max(axis=1, keepdims=True) for one in self.parts], axis=1
        )

    def log_probs(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return self._from_params(self._reference(observations, masks)[1])

    def _from_params(self, params: np.ndarray) -> np.ndarray:
        logits = params[:, : self.parts[-1].stop]
        if self.cutoff:
            logits = np.where(self.gaps(logits) >= np.log(self.cutoff), logits, -np.inf)
        return self._renormalized(np.where(logits > FORBIDDEN / 2, logits, -np.inf))

    def log_density(
        self, family: Family, observations: Observations, masks: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray | float:
        theirs, params = self._reference(observations, masks, advance=self.remembers)
        terms = self._of_choices(self._from_params(params), actions) if self.parts else 0.0
        if not family.box:
            return terms
        return terms + self._of_box(family.box, theirs.box, params[:, family.n_logits :], actions[:, len(self.parts) :])

    @staticmethod
    def _of_box(family: Gaussian, theirs: Gaussian, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if theirs.squashed:
            return theirs.log_prob(params, actions)
        # A clipped Gaussian has atoms at the bounds, and so no density. Its stand-in is the truncated Gaussian.
        mean, log_std = theirs.split(params.astype(np.float64))
        radius = np.maximum(family.radius, 1e-6)  # A dimension with equal bounds then counts as uniform.
        distance, width = np.abs(mean - family.centre) / np.exp(log_std), radius / np.exp(log_std)
        near, far = scipy.special.log_ndtr(width - distance), scipy.special.log_ndtr(-width - distance)
        log_mass = near + np.log(-np.expm1(far - near))
        log_slope = np.log(radius) + log_tanh_slope(actions)
        inside = family.centre + family.radius * np.tanh(actions)
        return theirs.log_prob(params, inside) + (log_slope - log_mass).sum(axis=1)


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
        return TablePrior(parts, probabilities, int(states.start))
    if probabilities.shape != (width,):
        raise ValueError(f"prior must hold {width} probabilities, one per action, got {prior!r}")
    _require_distributions(probabilities[None], parts)
    return VectorPrior(parts, probabilities)
