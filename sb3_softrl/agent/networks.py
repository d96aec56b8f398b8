"""How a network is declared, and how an engine sees one."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from torch import nn

from sb3_softrl.common.arguments import flag, integer
from sb3_softrl.common.observations import arrays_of

#: Follows a network's name in that of its target network.
TARGET = "_target"


@dataclass(frozen=True)
class Network:
    """A multilayer perceptron on the flattened, standardised observation, with ReLU between its layers.

    :param outputs: How many numbers it gives for each observation.
    :param hidden: The widths of its hidden layers.
    :param layer_norm: Put a LayerNorm before each activation.
    :param takes_action: It also reads an action: each choice one-hot, and each Box dimension in [−1, 1].
    :param target: Keep a copy that follows it, under its name with ``"_target"`` added.
    """

    outputs: int = 1
    hidden: Sequence[int] | int = (64, 64)
    layer_norm: bool = False
    takes_action: bool = False
    target: bool = False


class Stack(NamedTuple):
    """A network that is nothing but these layers, one after the other, on the flattened observation."""

    layers: Sequence[nn.Module]
    n_actions: int = 0  # the inputs that follow the observation's
    appended: th.Tensor | None = None  # a parameter that follows the last layer's outputs, as log σ does
    binary: bool = False  # a 0 comes before each output, as the logit of the other choice


class Declared(nn.Module):
    def __init__(self, name: str, network: Network, n_features: int, n_actions: int) -> None:
        super().__init__()
        if not isinstance(network, Network):
            raise TypeError(f"networks() must give a Network for each name, got {network!r} for {name!r}")
        self.n_actions = n_actions * flag(f"takes_action of {name!r}", network.takes_action)
        hidden = network.hidden if isinstance(network.hidden, Iterable) else [network.hidden]
        widths = [integer(1)(f"each width of {name!r}", one) for one in (*hidden, network.outputs)]
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise([n_features + self.n_actions, *widths]):
            layers += [*([nn.LayerNorm(n_in)] if network.layer_norm else []), nn.ReLU()] if layers else []
            layers.append(nn.Linear(n_in, n_out))
        self.layers = nn.Sequential(*layers)

    def forward(self, features: th.Tensor, actions: th.Tensor | None) -> th.Tensor:
        return on_actions(self.layers, features, actions if self.n_actions else None)


def on_actions(network: nn.Module, features: th.Tensor, actions: th.Tensor | None) -> th.Tensor:
    """From (n, f) features and any actions, (n, d) or k for each row as (n, k, d), to (n, ...) outputs."""
    if actions is None or actions.ndim == 2:
        return network(features if actions is None else th.cat([features, actions], dim=1))
    inputs = th.cat([features[:, None].expand(-1, actions.shape[1], -1), actions], dim=2)
    return network(inputs.flatten(0, 1)).unflatten(0, actions.shape[:2])


def flattened(inputs: Any, space: Any) -> th.Tensor:
    """A policy's inputs as rows of numbers: choices one-hot, and pixels from 0 to 1."""
    parts = preprocess_obs({key: inputs[key] for key in space} if isinstance(space, spaces.Dict) else inputs, space)
    tensors: list[Any] = arrays_of(parts)
    return th.cat([tensor.flatten(1) for tensor in tensors], dim=1)


def declare(policy: Any, networks: Mapping[str, Network], n_actions: int, taken: Collection[str]) -> None:
    """Give a new policy further networks, as ``policy.networks``, and let its optimizer train them."""
    policy.networks = nn.ModuleDict()
    for name, network in networks.items():
        if (
            not (isinstance(name, str) and name.isidentifier())
            or name in taken
            or name.endswith(TARGET)
            or hasattr(policy.networks, name)
        ):
            raise ValueError(f"{name!r} cannot be the name of a network: it is taken, or is not a Python name")
        policy.networks[name] = own = Declared(
            name, network, int(get_flattened_obs_dim(policy.observation_space)), n_actions
        )
        policy.optimizer.param_groups[0]["params"] += own.parameters()
        if network.target:
            policy.networks[name + TARGET] = copy.deepcopy(own).requires_grad_(False)
