"""An importance sample of ``π ∝ exp(Q/τ)`` over flat actions in [−1, 1]ᵈ."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
import torch as th

from sb3_softrl.common.errors import require_finite
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy


class Particles(NamedTuple):
    """n actions from the proposal q in each of B states: an importance sample of ``π ∝ exp(Q/τ)``."""

    actions: np.ndarray  # (B, n, d)
    q_values: np.ndarray  # (B, n)
    log_volumes: np.ndarray  # (B, n): −log(n·q(a)), how much of the box each particle stands for

    def value(self, temperature: float) -> np.ndarray:
        """``V = τ·log ∫ exp(Q/τ) da``, (B,). At τ = 0, the best particle's Q."""
        return soft_maximum(self.q_values, temperature, self.log_volumes)

    def weights(self, temperature: float) -> np.ndarray:
        """``exp(Q/τ)/q``, normalised in each state, (B, n)."""
        return soft_policy(self.q_values, temperature, self.log_volumes)

    def entropy(self, weights: np.ndarray) -> np.ndarray:
        """``−∫ π·log π da``, (B,). At a particle, π is its weight over its volume."""
        return (weights * self.log_volumes - scipy.special.xlogy(weights, weights)).sum(axis=1)

    def check(self) -> None:
        """Raise if a network gave a NaN or an infinity. Picking a particle would hide it."""
        require_finite("proposal's density", float(self.log_volumes.sum()))
        require_finite("Q-value", float(self.q_values.sum()))

    def resample(self, temperature: float, rng: np.random.Generator) -> np.ndarray:
        """One particle per state, drawn by weight, (B, d)."""
        self.check()
        cumulative = self.weights(temperature).cumsum(axis=1)
        picks = (cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:]).argmax(axis=1)
        return self.actions[np.arange(len(picks)), picks]


@lru_cache(maxsize=16)
def spread_points(count: int, dimensions: int) -> np.ndarray:
    """Sobol points in the unit cube, each moved from the corner of its cell to the centre, (count, dimensions)."""
    corners = th.quasirandom.SobolEngine(dimensions).draw(count, dtype=th.float64).numpy()
    return corners + 0.5 / 2 ** math.ceil(math.log2(count))
