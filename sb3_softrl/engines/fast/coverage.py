"""When the NumPy engine computes exactly what a policy's modules would, and how to notice that this has changed."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from sb3_softrl.engines.updates import refuse_bad_step

_MODULES = (ActorCriticPolicy, DQNPolicy, QNetwork, MlpExtractor, FlattenExtractor)
_LAYERS = (nn.Sequential, nn.Flatten, nn.Linear, nn.Tanh, nn.ReLU)
_DISTRIBUTIONS = (CategoricalDistribution, DiagGaussianDistribution, SquashedDiagGaussianDistribution)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_ADAM_FLAGS = itemgetter("amsgrad", "decoupled_weight_decay")


def stacks(policy: Any) -> list[list[nn.Module]]:
    """The layers of the policy's two networks: the actor and the critic, or the Q-network and its target."""
    if isinstance(policy, DQNPolicy):
        return [list(policy.q_net.q_net), list(policy.q_net_target.q_net)]
    body = policy.mlp_extractor
    return [[*body.policy_net, policy.action_net], [*body.value_net, policy.value_net]]


def weights_of(stack: Sequence[nn.Module]) -> list[th.Tensor]:
    return [parameter for layer in stack for parameter in layer.parameters()]


def trained_networks(policy: Any) -> list[list[th.Tensor]]:
    """The parameters that the optimizer steps, network by network."""
    first, second = map(weights_of, stacks(policy))
    if isinstance(policy, DQNPolicy):
        return [first]
    return [[*policy.parameters(recurse=False), *first], second]


def obstacle(policy: Any) -> str | None:
    """Why the NumPy engine cannot run this policy, or ``None`` if it can."""
    if type(policy) not in (ActorCriticPolicy, DQNPolicy):
        return f"the policy is a {type(policy).__name__}, not the stock MlpPolicy"
    if not isinstance(policy.observation_space, spaces.Box | spaces.Discrete):
        return f"the observation space is {type(policy.observation_space).__name__}, not Box or Discrete"
    if isinstance(policy, ActorCriticPolicy) and type(policy.action_dist) not in _DISTRIBUTIONS:
        return f"the actions come from a {type(policy.action_dist).__name__}, not a categorical or a diagonal Gaussian"
    return _network_obstacle(policy) or _optimizer_obstacle(policy)


def _network_obstacle(policy: Any) -> str | None:
    for module in policy.modules():
        if type(module) not in _MODULES + _LAYERS:
            return f"the network holds a {type(module).__name__}; only Linear, Tanh and ReLU layers are covered"
        if any(callable(getattr(type(module), name, None)) for name in vars(module)):
            return f"a method of its {type(module).__name__} has been replaced"
    if not all(map(_is_plain, stacks(policy))):
        return "the network is not a stack of Linear layers with one kind of activation between them"
    before_step = set(policy.optimizer._optimizer_step_pre_hooks.values()) - {refuse_bad_step}
    if (
        before_step
        or any(_hooks(policy))
        or any(any(_TENSOR_FLAGS(parameter)[1:]) for parameter in policy.parameters())
    ):
        return "the network or its optimizer has a hook"
    for parameter in policy.parameters():
        if parameter.device.type != "cpu" or parameter.dtype != th.float32:
            return f"the weights are {parameter.dtype} on {parameter.device}, not float32 on the CPU"
        if parameter.is_shared():
            return "the weights are in shared memory"
    return None


def _is_plain(stack: Sequence[nn.Module]) -> bool:
    activations = {type(layer) for layer in stack[1::2]}
    linear = all(type(layer) is nn.Linear and layer.bias is not None for layer in stack[::2])
    return linear and len(stack) % 2 == 1 and (activations <= {nn.Tanh} or activations == {nn.ReLU})


def _optimizer_obstacle(policy: Any) -> str | None:
    optimizer, networks = policy.optimizer, trained_networks(policy)
    trained = list(chain(*networks))
    if type(optimizer) is not th.optim.Adam or any(_ADAM_FLAGS(optimizer.param_groups[0])):
        return "the optimizer is not plain Adam"
    if len(optimizer.param_groups) > 1 or sorted(map(id, optimizer.param_groups[0]["params"])) != sorted(
        map(id, trained)
    ):
        return "the optimizer does not hold each weight once, in one parameter group"
    if not all(parameter.requires_grad for parameter in trained):
        return "some weights are frozen"
    for network in networks:
        if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in network}) > 1:
            return "Adam has stepped the layers of one network unequally often"
    return None


def _hooks(policy: Any) -> list[dict]:
    return [
        *(getattr(module, name) for module in policy.modules() for name in _MODULE_HOOKS),
        *(getattr(torch_module, f"_global{name}") for name in _MODULE_HOOKS),
        policy.optimizer._optimizer_step_post_hooks,
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    ]


class Fingerprint:
    """What :func:`obstacle` looked at, and where the weights lie, in a form that takes microseconds to compare."""

    def __init__(self, policy: Any) -> None:
        optimizer, modules = policy.optimizer, list(policy.modules())
        self._policy = policy
        self._parameters = list(policy.parameters())
        self._hooks = _hooks(policy)
        self._attributes = [vars(module) for module in modules]
        tables = [table for module in modules for table in (module._modules, module._parameters) if table]
        # Live views: they show later changes to the containers.
        self._members: list[Iterable[Any]] = [
            *(table.values() for table in (*tables, optimizer.state, *optimizer.state.values())),
            optimizer._optimizer_step_pre_hooks.values(),
            optimizer.param_groups,
            optimizer.param_groups[0]["params"],
        ]
        self._objects, self._facts = self._read()

    def _read(self) -> tuple[list[Any], tuple[Any, ...]]:
        optimizer = self._policy.optimizer
        objects = [optimizer, optimizer.state, optimizer.param_groups, *chain.from_iterable(self._members)]
        return objects, (
            len(objects),
            sum(map(len, self._attributes)),
            list(map(th.Tensor.data_ptr, self._parameters)),
            list(map(_TENSOR_FLAGS, self._parameters)),
            _ADAM_FLAGS(optimizer.param_groups[0]),
        )

    def matches(self, policy: Any) -> bool:
        if policy is not self._policy or policy.optimizer is not self._objects[0] or any(self._hooks):
            return False
        objects, facts = self._read()
        return facts == self._facts and all(map(is_, objects, self._objects))
