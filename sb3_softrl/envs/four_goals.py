"""A continuous problem with four equally good solutions."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_softrl.common.rules import integer

_SPEED = 0.25
_WALL = 1.5


class FourGoals(gym.Env[np.ndarray, np.ndarray]):
    """A point starts at the origin of a square, with a goal at distance 1 to the east, north, west and south.

    The observation is the position, within ±1.5. An action in [−1, 1]² moves the point by a quarter of itself, and the
    reward is minus the distance from there to the nearest goal. The episode ends within ``radius`` of a goal, with
    its index in ``info["goal"]``. By symmetry, the soft-optimal policy reaches each goal equally often.

    :param max_steps: Steps after which an episode is truncated.
    """

    goals: ClassVar[tuple[tuple[float, float], ...]] = ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0))
    """The positions of the goals."""
    radius: ClassVar[float] = 0.2
    """How near the point must come to a goal."""

    def __init__(self, max_steps: int = 30) -> None:
        self.observation_space = spaces.Box(-_WALL, _WALL, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self._max_steps = integer(1)("max_steps", max_steps)
        self._position: np.ndarray | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._steps = np.zeros(2), 0
        return self._position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._position is None:
            raise gym.error.ResetNeeded("Call reset() before step()")
        if np.shape(action) != (2,) or not np.isfinite(action).all():
            raise ValueError(f"action must be two finite numbers, got {action!r}")
        self._position = np.clip(self._position + _SPEED * np.clip(action, -1, 1), -_WALL, _WALL)
        self._steps += 1
        distances = np.linalg.norm(self._position - self.goals, axis=1)
        nearest = int(distances.argmin())
        arrived = bool(distances[nearest] <= self.radius)
        truncated = not arrived and self._steps >= self._max_steps
        info = {"goal": nearest} if arrived else {}
        return self._position.astype(np.float32), -float(distances[nearest]), arrived, truncated, info
