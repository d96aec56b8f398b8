"""Importance sampling: an expectation under p from samples of q."""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike


class EffectiveSampleSizeWarning(RuntimeWarning):
    """A few samples hold nearly all of the weight, so neither the estimate nor its standard error can be trusted."""


@dataclass(frozen=True)
class ImportanceEstimate:
    """The result of `importance_estimate`."""

    mean: float
    """The estimate of ``E_p[f]``."""
    standard_error: float
    """The standard deviation of ``mean``, estimated from the same samples."""
    effective_sample_size: float
    """``(Σw)²/Σw²``: n if the weights are equal, and 1 if one sample holds them all."""


def importance_estimate(
    values: ArrayLike, log_p: ArrayLike, log_q: ArrayLike, *, self_normalized: bool = False, warn_below: float = 0.05
) -> ImportanceEstimate:
    """Estimate ``E_p[f]`` from n independent samples of q, with weights ``w = p/q``.

    The plain estimate, ``mean(w·f)``, is unbiased if q covers p, and has variance ``(E_p[f²·p/q] − (E_p f)²)/n``.

    :param values: f at each sample, (n,).
    :param log_p: The target's log-density at each sample, (n,). It may be ``-inf``.
    :param log_q: The log-density of the distribution that was sampled, (n,).
    :param self_normalized: Use ``Σw·f/Σw``. It has a bias of order 1/n, stays within the range of ``values``, and
        needs the densities only up to a constant.
    :param warn_below: Issue an `EffectiveSampleSizeWarning` if the effective sample size is less than this fraction of
        the way from 1 to n. 0 never warns.
    """
    values, log_p, log_q = _checked(values, log_p, log_q)
    if not 0 <= warn_below <= 1:
        raise ValueError(f"warn_below must be between 0 and 1, got {warn_below}")
    n = len(values)
    log_weights = log_p - log_q

    if (log_p == -np.inf).all():
        if self_normalized:
            raise ValueError("log_p is -inf at every sample, so there are no weights to normalise")
        estimate = ImportanceEstimate(0.0, 0.0, 0.0)
    else:
        shares = scipy.special.softmax(log_weights)
        mean, error = _self_normalized(values, shares) if self_normalized else _plain(values, log_weights)
        estimate = ImportanceEstimate(mean, error, float(effective_sample_size(shares)))

    if max(estimate.effective_sample_size - 1, 0) < warn_below * (n - 1):
        warnings.warn(
            f"the effective sample size is {estimate.effective_sample_size:.3g} of {n} samples, so the estimate and "
            "its standard error are unreliable: sample from a q that is closer to p",
            EffectiveSampleSizeWarning,
            stacklevel=2,
        )
    return estimate


def effective_sample_size(weights: np.ndarray) -> np.ndarray:
    """Kish's ``(Σw)²/Σw²``, over the last axis."""
    return weights.sum(axis=-1) ** 2 / np.square(weights).sum(axis=-1)


def _plain(values: np.ndarray, log_weights: np.ndarray) -> tuple[float, float]:
    if not values[log_weights > -np.inf].any():
        return 0.0, 0.0
    with np.errstate(divide="ignore"):
        # Scale by Σ|w·f|, not by the weights: for a rare event, the largest weights fall where f is 0.
        log_terms = log_weights + np.log(np.abs(values))
        log_scale = scipy.special.logsumexp(log_terms)
        terms = np.sign(values) * np.exp(log_terms - log_scale)
        scaled = np.array([terms.mean(), terms.std(ddof=1) / np.sqrt(len(terms))])
        mean, error = np.sign(scaled) * np.exp(np.log(np.abs(scaled)) + log_scale)
    return float(mean), float(error)


def _self_normalized(values: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """The error is the delta method's, with the n/(n − 1) that makes it the usual one when p = q."""
    n = len(values)
    mean = shares @ values
    return float(mean), float(np.linalg.norm(shares * (values - mean)) * np.sqrt(n / (n - 1)))


def _checked(values: ArrayLike, log_p: ArrayLike, log_q: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values, log_p, log_q = (np.asarray(array, dtype=np.float64) for array in (values, log_p, log_q))
    if values.ndim != 1 or not values.shape == log_p.shape == log_q.shape:
        raise ValueError(
            f"values, log_p and log_q must all have shape (n,), got {values.shape}, {log_p.shape} and {log_q.shape}"
        )
    if len(values) < 2:
        raise ValueError(f"a standard error needs at least 2 samples, got {len(values)}")
    for rule, array, valid in (
        ("values must be finite", values, np.isfinite(values)),
        ("log_p must be finite or -inf", log_p, log_p < np.inf),
        ("log_q must be finite at samples drawn from q", log_q, np.isfinite(log_q)),
    ):
        if not valid.all():
            raise ValueError(f"{rule}, got {array[valid.argmin()]} at sample {valid.argmin()}")
    return values, log_p, log_q
