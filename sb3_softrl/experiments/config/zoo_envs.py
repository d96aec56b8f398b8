"""
The envs that rl_zoo3 knows unasked, so that its configs and folders name no package for them.

rl_zoo3 itself is not imported, because that replaces gymnasium's ``TimeLimit`` for the whole process.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import WrapperSpec

#: The zoo imports those of these that are installed.
PACKAGES = (
    *("ale_py", "minigrid", "highway_env", "panda_gym", "pybullet_envs_gymnasium"),
    *("gym_donkeycar", "rocket_lander_gym", "custom_envs"),
)

_VELOCITIES = {
    "CartPole-v1": [1, 3],
    "MountainCar-v0": [1],
    "MountainCarContinuous-v0": [1],
    "Pendulum-v1": [2],
    "LunarLander-v3": [2, 3, 5],
    "LunarLanderContinuous-v3": [2, 3, 5],
}


class ZeroFeatures(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Sets the features at ``indices`` to 0."""

    def __init__(self, env: gym.Env, indices: list[int]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, indices=indices)
        super().__init__(env)
        self._indices = indices

    def observation(self, observation: Any) -> np.ndarray:
        hidden = np.array(observation)
        hidden[self._indices] = 0
        return hidden


def register_envs_without_velocity() -> None:
    """Register ``CartPoleNoVel-v1`` and its like, where a policy needs memory."""
    for env_id, indices in _VELOCITIES.items():
        if (name := env_id.replace("-v", "NoVel-v")) not in gym.registry and env_id in gym.registry:
            base = gym.registry[env_id]
            wrapper = WrapperSpec("ZeroFeatures", f"{__name__}:ZeroFeatures", {"indices": indices})
            limit = base.max_episode_steps
            gym.register(
                name, base.entry_point, max_episode_steps=limit, additional_wrappers=(wrapper,), kwargs=base.kwargs
            )
