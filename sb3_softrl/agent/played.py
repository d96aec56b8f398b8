"""The distribution of actions as the env receives them. A Box action is clipped or squashed on its way there.

Clipping puts probability on the bounds themselves, and so does tanh once it is rounded. So a thin edge of the box
counts as a point with a probability, and only the inside has a density. Ratios of any two policies are then right.
"""

import numpy as np
import scipy

from sb3_softrl.agent.distributions import HALF_LOG_2PI, Gaussian, log_tanh_slope

# The width of the edge, as a share of the box's radius.
_EDGE = 1e-5


def _undone(family: Gaussian, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The draws behind actions, or where the edge begins; −1 or 1 on an edge, else 0; and each dimension's radius."""
    centre, radius = family.centre.astype(np.float64), family.radius.astype(np.float64)
    radius = np.where(radius > 0, radius, 1.0)
    inner = 1 - np.maximum(_EDGE, 2.0**-21 * np.abs(centre) / radius).clip(max=0.1)
    scaled = (actions.reshape(len(actions), -1) - centre) / radius
    side, scaled = np.sign(scaled) * (np.abs(scaled) >= inner), scaled.clip(-inner, inner)
    return np.arctanh(scaled) if family.squashed else centre + radius * scaled, side, radius


def box_log_likelihood(family: Gaussian, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Of actions in the env's units, (n,). A dimension with equal bounds has no say."""
    mean, log_std = family.split(params.astype(np.float64))
    draws, side, radius = _undone(family, actions)
    z = (draws - mean) * np.exp(-log_std)
    terms = -0.5 * z * z - log_std - HALF_LOG_2PI
    if family.squashed:
        terms -= log_tanh_slope(draws) + np.log(radius)
    edge = side != 0
    terms[edge] = scipy.special.log_ndtr(-side[edge] * z[edge])
    return terms[:, family.radius > 0].sum(axis=1)


def box_draws(family: Gaussian, params: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What the policy drew, given that the env received these actions. On an edge it is a sample of the tail beyond.

    So the mean gradient of their plain log-density is that of :func:`box_log_likelihood`.
    """
    mean, log_std = family.split(params.astype(np.float64))
    draws, side, _ = _undone(family, actions)
    edge = side != 0
    side, centres, std = side[edge], mean[edge], np.exp(log_std[edge])
    tail = scipy.special.log_ndtr(-side * (draws[edge] - centres) / std) - rng.exponential(size=len(side))
    draws[edge] = centres - side * std * scipy.special.ndtri_exp(tail)
    fixed = family.radius == 0
    draws[:, fixed] = (mean + np.exp(log_std) * rng.standard_normal(mean.shape))[:, fixed]
    return draws.astype(np.float32)
