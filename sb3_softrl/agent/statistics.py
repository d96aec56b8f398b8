"""Running statistics of the features and the rewards that a model has seen."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Moments:
    """Of each column of the rows so far, in float64."""

    count: int = 0
    mean: Any = 0.0
    variance: Any = 0.0
    low: Any = np.inf
    high: Any = -np.inf

    def add(self, rows: np.ndarray) -> None:
        columns = np.array(rows.T, np.float64, order="C")
        self.count += len(rows)
        share, gap = len(rows) / self.count, columns.mean(axis=1) - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * columns.var(axis=1)
        self.low, self.high = np.minimum(self.low, columns.min(axis=1)), np.maximum(self.high, columns.max(axis=1))

    @property
    def spreads(self) -> np.ndarray:
        """Each column's deviation, or a tenth of its range if that is more, as for a flag that is seldom set."""
        return np.where(self.high > self.low, np.maximum(np.sqrt(self.variance), (self.high - self.low) / 10), 0.0)


class RewardMoments(Moments):
    """Its columns are the reward, its absolute value, and whether the episode has terminated."""

    def add_steps(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        self.add(np.array([rewards, np.abs(rewards), terminated]).T)

    def is_surprised_by(self, rewards: np.ndarray) -> bool:
        """Whether any of these lies further outside the range so far than that range is wide."""
        low, high = float(self.low[0]), float(self.high[0])
        return bool(np.maximum.reduce(np.abs(rewards - (low + high) / 2), axis=None) > 1.5 * (high - low))

    @property
    def typical(self) -> float:
        """The mean of the absolute rewards."""
        return float(self.mean[1])

    @property
    def largest(self) -> float:
        return float(self.high[1])

    @property
    def ending_share(self) -> float:
        """The share of the steps that terminate an episode."""
        return float(self.mean[2]) if self.count else 0.0

    @property
    def has_signal(self) -> bool:
        """Whether two episodes can have earned differently. A constant reward suffices if episodes terminate."""
        return self.count > 0 and bool(self.high[0] > self.low[0] or (self.high[2] > 0 and self.largest > 0))

    def horizon(self, gamma: float) -> float:
        """How many rewards a return adds up."""
        return 1 / max(1 - gamma * (1 - self.ending_share), 1e-3)

    def returns(self, gamma: float, temperature: float) -> tuple[float, float]:
        """A level at which values can start, and how far from it they are likely to end."""
        horizon, mean, deviation = self.horizon(gamma), float(self.mean[0]), math.sqrt(self.variance[0])
        # Where episodes terminate, values run down to 0. Where none does, a constant in the reward only shifts them.
        # A constant cost must not be shifted away: values that start too high are what sends a policy to new states.
        shifted = self.has_signal and not self.high[2]
        per_step = (min(abs(mean), deviation) if shifted else abs(mean)) + temperature
        single = float(self.high[0] - self.low[0]) if shifted else self.largest
        return mean * horizon * shifted, max(per_step * horizon + deviation * math.sqrt(horizon), single)
