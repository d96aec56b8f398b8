"""Tuple and nested Dict observations for SB3, which takes neither."""

from typing import Any

import gymnasium as gym

from sb3_softrl.common.structures import unnested, unnested_space

__all__ = ["UnnestObservation"]


class UnnestObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Gives a Tuple or a nested Dict observation as one Dict, with keys like ``"arm/0"``.

    A model does this by itself. Use it where you build a VecEnv, which refuses nested spaces.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = space = unnested_space(env.observation_space)
        self._keys = set(space)

    def observation(self, observation: Any) -> dict[str, Any]:
        return unnested(observation, self._keys)
