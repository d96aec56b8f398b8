"""Running statistics of the steps that a model has seen."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_softrl.common.observations import Observations


class Steps(NamedTuple):
    """Some steps, one per row."""

    observations: Observations
    rewards: np.ndarray
    terminated: np.ndarray


@dataclass
class Statistics:
    """Of the columns: the features, then the reward, its absolute value, and whether the episode has terminated."""

    count: int = 0
    mean: Any = 0.0
    variance: Any = 0.0
    low: Any = np.inf
    high: Any = -np.inf

    def add(self, features: np.ndarray, steps: Steps) -> None:
        columns = np.vstack([features.T, steps.rewards, np.abs(steps.rewards), steps.terminated], dtype=np.float64)
        self.count += columns.shape[1]
        share, gap = columns.shape[1] / self.count, columns.mean(axis=1) - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * columns.var(axis=1)
        self.low, self.high = np.minimum(self.low, columns.min(axis=1)), np.maximum(self.high, columns.max(axis=1))

    @property
    def centres(self) -> np.ndarray:
        return self.mean[:-3]

    @property
    def spreads(self) -> np.ndarray:
        """Each feature's deviation, or a tenth of its range if that is more. 0 if it only differs by rounding."""
        spreads = np.maximum(np.sqrt(self.variance), (self.high - self.low) / 10)[:-3]
        return np.where(spreads > 1e-9 + 1e-6 * np.abs(self.centres), spreads, 0.0)

    @property
    def reward_mean(self) -> float:
        return float(self.mean[-3])

    @property
    def reward_deviation(self) -> float:
        return float(np.sqrt(self.variance[-3]))

    @property
    def reward_size(self) -> float:
        """The mean of the absolute rewards."""
        return float(self.mean[-2])

    @property
    def largest_reward(self) -> float:
        return float(self.high[-2])

    @property
    def reward_range(self) -> float:
        return float(self.high[-3] - self.low[-3])

    @property
    def has_terminated(self) -> bool:
        return bool(self.high[-1] > 0)

    @property
    def has_signal(self) -> bool:
        """Whether two episodes can have earned differently. A constant reward suffices if episodes terminate."""
        return self.count > 0 and (self.reward_range > 0 or (self.has_terminated and self.largest_reward > 0))

    def horizon(self, gamma: float) -> float:
        """How many rewards a return adds up."""
        return 1 / max(1 - gamma * (1 - float(self.mean[-1])), 1e-3)
