"""A model's whole way from a raw observation to its deterministic action, as one module."""

import copy
from typing import Any, cast

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_softrl.agent.masks import require_a_choice
from sb3_softrl.common.observations import arrays_of
from sb3_softrl.common.structures import nest
from sb3_softrl.deployment.actions import IntoEnv
from sb3_softrl.deployment.comparison import Comparison
from sb3_softrl.deployment.observations import as_tensors, normalization
from sb3_softrl.deployment.policies import policy_of


class Agent(nn.Module):
    """A frozen copy of a model, on the CPU, that shares nothing with it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.observation_space = copy.deepcopy(model.observation_space)
        self.action_space = copy.deepcopy(model.action_space)
        self.needs_masks = bool(model._trained_with_masks)
        self.normalize = normalization(model)
        self.policy = policy_of(model)
        family = model._family if hasattr(model, "_family") else model._engine.family
        self.to_env = IntoEnv(family, model.action_space)
        self._parts = model._mask_parts
        self._discrete = isinstance(model.action_space, spaces.Discrete)
        self.cpu().requires_grad_(False).eval()

    def forward(self, observation: Any, action_masks: Any = None) -> Any:
        """The actions that ``predict(deterministic=True)`` takes: a tensor, or a dict or tuple of tensors.

        :param observation: A batch of raw observations: a tensor, or a dict of tensors.
        :param action_masks: True where an action is allowed, (n, n_choices).
        """
        return nest(self.action_space, iter(self.outputs(observation, action_masks)))

    def outputs(self, observation: Any, action_masks: Any = None) -> tuple[th.Tensor, ...]:
        """Each part of the actions and, if they are Discrete, every action's probability."""
        observations = as_tensors(self.observation_space, observation)
        return self._results(self.policy(self.normalize(observations), self._masks(action_masks, observations)))

    def _results(self, result: th.Tensor) -> tuple[th.Tensor, ...]:
        return *self.to_env(result), *([result.softmax(dim=1)] if self._discrete else [])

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


class RecurrentAgent(Agent):
    """Takes and gives the LSTM's state too. Both its halves are (layers, n, size), and zeros at an episode's start."""

    def forward(self, observation: Any, hidden: Any, cell: Any, action_masks: Any = None) -> Any:  # type: ignore[override]
        """The actions, and the next ``hidden`` and ``cell``."""
        *results, hidden, cell = self.outputs(observation, hidden, cell, action_masks)
        return nest(self.action_space, iter(results)), hidden, cell

    def outputs(self, observation: Any, hidden: Any, cell: Any, action_masks: Any = None) -> tuple[th.Tensor, ...]:  # type: ignore[override]
        observations, policy = as_tensors(self.observation_space, observation), cast(Any, self.policy)
        state, (layers, _, size) = (
            (th.as_tensor(hidden).float(), th.as_tensor(cell).float()),
            policy.policy.lstm_hidden_state_shape,
        )
        if not state[0].shape == state[1].shape == (shape := (layers, arrays_of(observations)[0].shape[0], size)):
            raise ValueError(f"hidden and cell must have the shape {shape}, got {[tuple(one.shape) for one in state]}")
        result, *state = policy.step(self.normalize(observations), self._masks(action_masks, observations), *state)
        return *self._results(result), *state


def agent_for(model: Any) -> Agent:
    return RecurrentAgent(model) if model._remembers else Agent(model)


def build_agent(model: Any) -> Agent:
    """The model's :class:`Agent`, once it has been seen to act as the model does."""
    agent = agent_for(model)
    Comparison(model).check(agent.outputs, "its module")
    return agent
