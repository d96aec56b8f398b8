"""A frozen copy of an agent, from raw observations to its deterministic actions."""

import copy
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.masks import observed_masks, require_a_choice
from sb3_softrl.agent.priors import FunctionPrior, Prior, TablePrior
from sb3_softrl.agent.product import Product
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.agent.sequences import Sequences, observations_in
from sb3_softrl.common.observations import arrays_of, map_arrays
from sb3_softrl.common.structures import nest, unnested
from sb3_softrl.common.vec_normalize import describe_normalizer, detached_normalizer, fits, normalized
from sb3_softrl.deployment.comparison import Comparison, Predict
from sb3_softrl.deployment.samples import ROWS, sample_observations


class Deployed(nn.Module):
    """It is on the CPU, and shares nothing with the agent that it was made from."""

    def __init__(self, agent: Agent, needs_masks: bool) -> None:
        super().__init__()
        self.agent, self.needs_masks = _frozen(agent), needs_masks
        self.observation_space, self.action_space = self.agent.observation_space, self.agent.action_space
        self.cpu().requires_grad_(False).eval()

    def forward(self, observation: Any, action_masks: Any = None) -> Any:
        """The actions that ``predict(deterministic=True)`` takes: a tensor, or a dict or tuple of tensors.

        :param observation: A batch of raw observations: a tensor, or a dict of tensors.
        :param action_masks: True where an action is allowed, (n, n_choices).
        """
        return nest(self.action_space, iter(self.outputs(observation, action_masks)))

    def outputs(self, observation: Any, action_masks: Any = None) -> tuple[th.Tensor, ...]:
        """Each part of the actions and, if they are Discrete, every action's probability."""
        observations = _as_tensors(self.observation_space, observation)
        return self._act(normalized(self.agent.vec_normalizer, observations), self._masks(action_masks, observations))

    def _act(self, observations: Any, masks: th.Tensor | None) -> tuple[th.Tensor, ...]:
        agent, family = self.agent, self.agent.family
        if (own := observed_masks(observations_in(observations), agent.parts)) is not None:
            masks = own if masks is None else own & masks
        if isinstance(self.action_space, spaces.Discrete):
            params = agent.params(observations, masks)
            return family.to_env(family.mode(params)), params.softmax(dim=1)
        actions = agent.mode(observations, masks)
        return tuple(family.leaves_to_env(actions)) if isinstance(family, Product) else (agent.to_env(actions),)

    def train(self, mode: bool = True) -> "Deployed":
        """Dropout and batch statistics stay off, even inside a module that is being trained."""
        return super().train(False)

    def _masks(self, action_masks: Any, observations: Any) -> th.Tensor | None:
        if action_masks is None:
            if self.needs_masks:
                raise ValueError("This model was trained with action masks, so its module needs action_masks")
            return None
        if not (parts := self.agent.parts):
            raise ValueError("action_masks needs discrete actions, but the action space is a Box")
        masks, shape = th.as_tensor(action_masks), (arrays_of(observations)[0].shape[0], parts[-1].stop)
        if masks.shape != shape:
            raise ValueError(f"action_masks must have the shape {shape}, got {tuple(masks.shape)}")
        if not th.compiler.is_compiling():  # A graph cannot branch on values.
            require_a_choice(masks.cpu().numpy(), parts, "action_masks allows no action")
        return masks.bool()


class RecurrentDeployed(Deployed):
    """Takes and gives the LSTM's state too. Both its halves are (layers, n, size), and zeros at an episode's start."""

    def forward(self, observation: Any, hidden: Any, cell: Any, action_masks: Any = None) -> Any:  # type: ignore[override]
        """The actions, and the next ``hidden`` and ``cell``."""
        *results, hidden, cell = self.outputs(observation, hidden, cell, action_masks)
        return nest(self.action_space, iter(results)), hidden, cell

    def outputs(self, observation: Any, hidden: Any, cell: Any, action_masks: Any = None) -> tuple[th.Tensor, ...]:  # type: ignore[override]
        observations, (_, layers, size) = _as_tensors(self.observation_space, observation), self.agent.memory_shape
        state = th.as_tensor(hidden).float(), th.as_tensor(cell).float()
        if not state[0].shape == state[1].shape == (shape := (layers, arrays_of(observations)[0].shape[0], size)):
            raise ValueError(f"hidden and cell must have the shape {shape}, got {[tuple(one.shape) for one in state]}")
        memory: Any = th.stack(state).permute(2, 0, 1, 3)
        steps = Sequences(normalized(self.agent.vec_normalizer, observations), memory)
        return *self._act(steps, self._masks(action_masks, observations)), *steps.after.permute(1, 2, 0, 3).unbind()


def deployed(agent: Agent, needs_masks: bool) -> Deployed:
    return (RecurrentDeployed if agent.memory_shape else Deployed)(agent, needs_masks)


def checked_module(agent: Agent, needs_masks: bool, predict: Predict) -> Deployed:
    """Once it has been seen to act as ``predict`` does."""
    module = deployed(agent, needs_masks)
    Comparison(agent, needs_masks, predict).check(module.outputs, "its module")
    return module


def _frozen(agent: Agent) -> Any:
    """A deep copy, less what only training needs."""
    memo: dict[int, Any] = {}
    for one in (module for module in agent.modules() if isinstance(module, Agent)):
        if not fits(one.vec_normalizer, one.observation_space):
            raise ValueError(
                "Cannot export this model: a wrapper outside its VecNormalize, such as VecFrameStack, changes the "
                "shape of the observations, and would have to run in the middle of the graph. Train with VecNormalize "
                "outermost."
            )
        if (statistics := describe_normalizer(one.vec_normalizer)) is not None:
            memo[id(one.vec_normalizer)] = detached_normalizer(statistics)
        if isinstance(one.prior, FunctionPrior):
            memo[id(one.prior)] = _on_tensors(one)
    holders = [*agent.modules(), *(one.action_dist for one in agent.modules() if hasattr(one, "action_dist"))]
    for name, value in (item for holder in holders for item in vars(holder).items()):
        if isinstance(value, th.Tensor):  # What a forward pass left behind may be part of autograd's graph.
            memo[id(value)] = value.detach().to("cpu", copy=True)
        elif name in ("distribution", "distributions", "weights_dist") or isinstance(value, th.optim.Optimizer):
            memo[id(value)] = None
    try:
        return copy.deepcopy(agent, memo)
    except Exception as error:
        raise ValueError(
            f"Cannot export this model: its {type(agent.policy).__name__} cannot be copied: {error}"
        ) from error


def _on_tensors(agent: Agent) -> Prior:
    """A stand-in for the user's function in the agent's prior, which may run only on arrays."""
    prior, space = agent.prior, agent.observation_space
    if isinstance(space, spaces.Discrete):
        return TablePrior(prior.parts, prior.log_probs(np.arange(space.n) + space.start, None), int(space.start))  # type: ignore[arg-type]
    observations, only_zeros = sample_observations(agent), not isinstance(agent, QAgent)
    try:
        (own := copy.deepcopy(prior)).log_probs(map_arrays(th.tensor, observations), None)
        return own
    except Exception as error:
        if not only_zeros or np.isinf(prior.log_probs(observations, None)).any():  # type: ignore[arg-type]
            role = "forbids some actions" if only_zeros else "takes part in choosing each action"
            raise ValueError(
                f"Cannot export this model: the function in prior {role}, and does not run on tensors ({error}). "
                "Write it in PyTorch, starting from torch.as_tensor(observations), and assign it to model.prior."
            ) from error
    warnings.warn(
        f"The function in prior does not run on tensors, and is left out. Only its zeros change this model's actions, "
        f"and it gave none for {ROWS} sampled observations. If it has any, write it in PyTorch.",
        stacklevel=2,
    )
    return Prior(prior.parts)


def _as_tensors(space: Any, batch: Any) -> Any:
    """What a caller passed, as tensors in the shapes of ``space``. Images may come with their channels last."""
    if isinstance(space, spaces.Dict):
        batch = unnested(batch, space.spaces) if isinstance(batch, dict | tuple) else batch
        if not (isinstance(batch, dict) and space.keys() <= batch.keys()):
            raise ValueError(f"observation must be a dict with the keys {list(space)}")
        return {key: _as_tensors(part, batch[key]) for key, part in space.items()}
    tensor = th.as_tensor(batch)
    if tensor.ndim and tensor.shape[1:] == space.shape:
        return tensor
    if is_image_space(space) and tensor.shape[1:] == (*space.shape[1:], space.shape[0]):
        return tensor.permute(0, 3, 1, 2)
    expected = ", ".join(map(str, ["n", *space.shape]))
    raise ValueError(f"observation must be a batch of the shape ({expected}), got {tuple(tensor.shape)}")
