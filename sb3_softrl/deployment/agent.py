"""A model's whole way from a raw observation to its deterministic action, as one module."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_softrl.common.observations import arrays_of
from sb3_softrl.deployment.actions import BestChoice, IntoBox
from sb3_softrl.deployment.comparison import Comparison
from sb3_softrl.deployment.observations import as_tensors, normalization
from sb3_softrl.deployment.policies import policy_of
from sb3_softrl.policies.distributions import Gaussian
from sb3_softrl.policies.masks import require_a_choice


class Agent(nn.Module):
    """A frozen copy of a model, on the CPU, that shares nothing with it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.observation_space = copy.deepcopy(model.observation_space)
        self.needs_masks = bool(model._trained_with_masks)
        self.normalize = normalization(model)
        self.policy = policy_of(model)
        family = model._family if hasattr(model, "_family") else model._engine.family
        self.to_env = IntoBox(family) if isinstance(family, Gaussian) else BestChoice(model.action_space)
        self._parts = family.parts
        self._discrete = isinstance(model.action_space, spaces.Discrete)
        self.cpu().requires_grad_(False).eval()

    def forward(self, observation: Any, action_masks: Any = None) -> th.Tensor:
        """The actions that ``predict(deterministic=True)`` takes.

        :param observation: A batch of raw observations: a tensor, or a dict of tensors.
        :param action_masks: True where an action is allowed, (n, n_choices).
        """
        return self.outputs(observation, action_masks)[0]

    def outputs(self, observation: Any, action_masks: Any = None) -> tuple[th.Tensor, ...]:
        """The actions and, if they are Discrete, every action's probability."""
        observations = as_tensors(self.observation_space, observation)
        result = self.policy(self.normalize(observations), self._masks(action_masks, observations))
        return (self.to_env(result), result.softmax(dim=1)) if self._discrete else (self.to_env(result),)

    def train(self, mode: bool = True) -> "Agent":
        """Dropout and batch statistics stay off, even inside a module that is being trained."""
        return super().train(False)

    def _masks(self, action_masks: Any, observations: Any) -> th.Tensor | None:
        if action_masks is None:
            if self.needs_masks:
                raise ValueError("This model was trained with action masks, so its module needs action_masks")
            return None
        if not self._parts:
            raise ValueError("action_masks needs discrete actions, but the action space is a Box")
        masks, shape = th.as_tensor(action_masks), (arrays_of(observations)[0].shape[0], self._parts[-1].stop)
        if masks.shape != shape:
            raise ValueError(f"action_masks must have the shape {shape}, got {tuple(masks.shape)}")
        if not th.compiler.is_compiling():  # A graph cannot branch on values.
            require_a_choice(masks.cpu().numpy(), self._parts, "action_masks allows no action")
        return masks.bool()


def build_agent(model: Any) -> Agent:
    """The model's :class:`Agent`, once it has been seen to act as the model does."""
    agent = Agent(model)
    Comparison(model).check(agent.outputs, "its module")
    return agent
