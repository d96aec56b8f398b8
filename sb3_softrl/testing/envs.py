"""The envs on which an algorithm is checked."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.distributions import discrete_family
from sb3_softrl.tabular import TabularMDP

VECTOR = spaces.Box(-1, 1, (3,))


class Probe(gym.Env):
    """Random observations, and rewards that depend on the action. It fails at an action that it should not get.

    :param masked: Forbid a random half of the choices in each state.
    :param nan_at: The step whose reward is NaN.
    """

    def __init__(
        self, action_space: Any, observation_space: Any = VECTOR, masked: bool = False, nan_at: int | None = None
    ) -> None:
        self.action_space, self.observation_space = action_space, observation_space
        self.actions: list[Any] = []
        self._parts = discrete_family(action_space).parts if masked else ()
        self._nan_at = nan_at
        if masked:
            self.action_masks = lambda: self._mask

    def observe(self) -> Any:
        draws = [self.np_random.random(part.stop - part.start) for part in self._parts]
        self._mask = np.concatenate([(one > 0.5) | (one == one.max()) for one in draws]) if draws else None
        return self._draw(self.observation_space)

    def _draw(self, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Box):
            return np.asarray(self.np_random.uniform(space.low, space.high), space.dtype)
        sizes = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        choices = self.np_random.integers(space.n if sizes is None else sizes, size=space.shape)
        return (choices + getattr(space, "start", 0)).astype(space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space, action = self.action_space, np.asarray(action)
        if action.dtype != space.dtype or not space.contains(action if isinstance(space, spaces.Box) else action[()]):
            raise AssertionError(f"the action {action!r} is not in {space}")
        choices = action.ravel().astype(np.float64) - getattr(space, "start", 0)
        if self._mask is not None and not self._mask[[p.start for p in self._parts] + choices.astype(int)].all():
            raise AssertionError(f"the action {action} was taken under the mask {self._mask}")
        self.actions.append(action)
        self._steps += 1
        reward = np.nan if len(self.actions) == self._nan_at else np.tanh(choices.sum()) + self.np_random.normal()
        # Episodes end in both ways, and never together with a rollout.
        return self.observe(), float(reward), self._steps == 5 and reward > 0.5, self._steps == 7, {}


class Signals(gym.Env):
    """One step. Each of four signals has its own best action, which earns 1."""

    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, action_space: Any) -> None:
        self.action_space = action_space

    def reward(self, signal: int, action: Any) -> float:
        """A choice is right or wrong. A Box action earns more the nearer it is to one of the bounds."""
        space: Any = self.action_space
        if not isinstance(space, spaces.Box):
            return float(np.ravel(action - getattr(space, "start", 0))[0] == signal % 2)
        share = float(np.mean((action - space.low) / (space.high - space.low)))
        return share if signal % 2 else 1 - share

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._signal = int(self.np_random.integers(4))
        return np.eye(4, dtype=np.float32)[self._signal], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return np.zeros(4, np.float32), self.reward(self._signal, action), True, False, {}


class WithInfo(gym.Wrapper):
    """Gives 0 under each of these keys of its info."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self._info = dict.fromkeys(keys, 0.0)

    def step(self, action: Any) -> tuple[Any, ...]:
        *results, info = self.env.step(action)
        return *results, info | self._info


def small_mdp() -> TabularMDP:
    """Four states and three actions, with random outcomes and rewards. Each step ends an episode one time in four."""
    rng = np.random.default_rng(1)
    transitions = np.zeros((5, 3, 5))
    transitions[:4, :, :4] = 0.75 * rng.dirichlet(np.ones(4), (4, 3))
    transitions[:, :, 4] = 1 - transitions.sum(axis=2)
    # Every action is as good as another in state 0, and only one is any good in state 1. So future entropy matters.
    rewards = np.vstack([np.zeros(3), [0, -3, -3], rng.uniform(-1, 1, (2, 3)), np.zeros(3)])
    transitions[3, :2, :4] = 0.75 * np.eye(2, 4)
    terminal = np.arange(5) == 4
    return TabularMDP(transitions, rewards, ~terminal / 4, terminal)
