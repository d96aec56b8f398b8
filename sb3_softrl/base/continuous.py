"""The base of the off-policy algorithms for Box actions. Their buffers hold actions in [−1, 1]ᵈ, as SB3's do."""

import copy
import math
from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from sb3_softrl.base.replaying import ReplayingAlgorithm
from sb3_softrl.base.symptoms import Exploration
from sb3_softrl.common.arguments import is_auto, or_auto
from sb3_softrl.common.mismatches import check_finite
from sb3_softrl.common.observations import count_rows
from sb3_softrl.common.randomness import preserved_globals

#: With "auto", τ steers KL(π‖prior) to this many nats for each dimension of the action.
KL = 1.5
#: The change in log τ per gradient step, when each dimension is off its target by a nat or more.
GAIN = 3e-3
# As shares of a large return: where τ starts in an env and on a dataset, and the least and the most that it can be.
_FIRST_SHARE, _FIRST_OFFLINE_SHARE, _LEAST_SHARE, _MOST_SHARE = 1e-3, 1e-2, 1e-6, 1.0


class ContinuousAlgorithm(ReplayingAlgorithm):
    _action_spaces = (spaces.Box,)
    _rules = ReplayingAlgorithm._rules | {"temperature": or_auto(ReplayingAlgorithm._rules["temperature"])}

    policy: Any
    action_space: spaces.Box
    # The mean of −log(π/prior) in the last update.
    _last_entropy: float | None = None

    def __init__(self, *, action_noise: ActionNoise | None, **arguments: Any) -> None:
        # Noise can have a state, which two models must not share.
        super().__init__(action_noise=copy.deepcopy(action_noise), **arguments)

    def _check_combinations(self) -> None:
        super()._check_combinations()
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise):
            if noise.n_envs != self.n_envs:  # `learn` will make a copy for each env.
                self.action_noise = noise.base_noise
            noise = noise.base_noise
        if noise is None:
            return
        if not isinstance(noise, ActionNoise):
            raise TypeError(f"action_noise must be one of SB3's ActionNoise objects or None, got {noise!r}")
        with preserved_globals(self.device):
            shape = np.shape(copy.deepcopy(noise)())
        if np.prod(shape) not in (1, np.prod(self.action_space.shape)):
            raise ValueError(f"action_noise must have the actions' shape {self.action_space.shape}, got {shape}")

    @property
    def _step_bonus(self) -> float:
        """A τ that follows the scale of the values must not set it."""
        return 0.0 if is_auto(self.temperature) else self.current_temperature

    def _large_return(self) -> float:
        return self._agent.normalizer.rewards.returns(self.gamma, 0.0)[1]

    def _start_temperature(self) -> None:
        if is_auto(self.temperature) and not self._adapted_temperature:
            self._adapted_temperature = self._large_return() * (_FIRST_OFFLINE_SHARE if self._offline else _FIRST_SHARE)

    def _steer_to_kl(self, kl: float, target: float) -> None:
        """``target`` is for each dimension of the action."""
        error, scale = kl / self._agent.family.size - target, self._large_return()
        steered = self.current_temperature * math.exp(GAIN * min(max(error, -1), 1))
        self._adapted_temperature = min(max(steered, _LEAST_SHARE * scale), _MOST_SHARE * scale)

    def _exploration(self) -> Exploration | None:
        return None if self._last_entropy is None else Exploration(self.current_temperature * self._last_entropy, None)

    def _on_step(self) -> None:
        """As in SAC, the target critics follow the gradient steps, not the env's."""
        self._inform_agent()

    @abstractmethod
    def _choose(self, n_envs: int, warming_up: bool) -> np.ndarray:
        """The next actions, in [−1, 1]ᵈ."""

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions = self._choose(n_envs, self.num_timesteps < learning_starts)
        if action_noise is not None:
            noise = np.reshape(action_noise(), (n_envs, -1))
            check_finite("action noise", noise)
            actions = np.clip(actions + noise, -1, 1)
        return self._as_played(actions), actions

    def _as_played(self, actions: np.ndarray) -> np.ndarray:
        return self._agent.family.rescaled(actions.astype(np.float64))

    def q_values(self, observation: Any, actions: ArrayLike) -> np.ndarray:
        """Q(observation, action), the lowest of the critics.

        :param observation: One, or a batch of n.
        :param actions: In the env's units. For one observation: an action, or any array of actions. For a batch: the
            same for each observation, along a first axis of n.
        :return: A value for each action, in the shape of ``actions`` less the shape of one.
        """
        agent, observations, _, batched = self._read_query(observation)
        space, size = self.action_space, count_rows(observations)
        asked = np.asarray(actions, dtype=np.float64)
        leading = asked.shape[: max(asked.ndim - len(space.shape), 0)]
        if asked.shape != leading + space.shape or asked.size == 0 or (batched and leading[:1] != (size,)):
            expected = ", ".join(map(str, [*([size] if batched else []), "...", *space.shape]))
            raise ValueError(f"actions must have the shape ({expected}), got {asked.shape}")
        scaled = agent.family.unit(asked.reshape(-1, agent.family.size)).reshape(asked.shape)
        outside = ~(np.abs(scaled) <= 1 + 1e-4)
        if outside.any():
            raise ValueError(f"actions must lie in {space}, got {asked[outside][0]}")
        flat = scaled.reshape(size, -1, self.policy.action_dim).astype(np.float32)
        return agent.q_values(observations, flat).reshape(leading)[()]
