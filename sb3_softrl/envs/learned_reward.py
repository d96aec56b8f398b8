"""An env that pays a learned reward."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym


class LearnedReward(gym.Wrapper):
    """Pays ``model.reward`` in place of the env's reward, which moves to ``info["env_reward"]``.

    :param env: With the spaces of the model.
    :param model: An ``InverseSoftQ``. It is not copied, so the reward follows further training.
    """

    def __init__(self, env: gym.Env, model: Any) -> None:
        if not callable(getattr(model, "reward", None)):
            raise TypeError(f"model must have a method reward, as InverseSoftQ has, got a {type(model).__name__}")
        super().__init__(env)
        self._model, self._observation = model, None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._observation = copy.deepcopy(observation)  # The env may overwrite its own array.
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, earned, terminated, truncated, info = self.env.step(action)
        masks = (
            self.env.get_wrapper_attr("action_masks")()
            if not terminated and self.env.has_wrapper_attr("action_masks")
            else None
        )
        reward = float(self._model.reward(self._observation, action, observation, terminated, masks))
        self._observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, {**info, "env_reward": earned}
