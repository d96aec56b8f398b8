"""When the fast engine computes exactly what a policy's modules would, and how to notice that this has changed."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch as th
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
)
from stable_baselines3.dqn.policies import DQNPolicy, MultiInputPolicy, QNetwork
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from sb3_softrl.agent.dueling import Dueling
from sb3_softrl.agent.product_head import ProductDistribution
from sb3_softrl.engines.updates import refuse_bad_step

_POLICIES = (ActorCriticPolicy, MultiInputActorCriticPolicy, DQNPolicy, MultiInputPolicy)
_EXTRACTORS = (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten)
_ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU)
_MODULES = (*_POLICIES, *_EXTRACTORS, *_ACTIVATIONS, QNetwork, Dueling, MlpExtractor, nn.Sequential, nn.Linear)
_DISTRIBUTIONS = (
    distributions.BernoulliDistribution,
    distributions.CategoricalDistribution,
    distributions.DiagGaussianDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.SquashedDiagGaussianDistribution,
    ProductDistribution,
)
_FORWARD_HOOKS, _BACKWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks"), ("_backward_hooks", "_backward_pre_hooks")
_TENSOR_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_VARIANTS = ("amsgrad", "momentum", "centered")


def alpha_of(activation: nn.Module | None) -> float:
    """The one number that shapes an activation's negative half."""
    if isinstance(activation, nn.LeakyReLU):
        return activation.negative_slope
    return activation.alpha if isinstance(activation, nn.ELU) else 0.0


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
    """Why the fast engine cannot run this policy, or ``None`` if it can."""
    if type(policy) not in _POLICIES:
        return f"the policy is a {type(policy).__name__}, not the stock MlpPolicy or MultiInputPolicy"
    if isinstance(policy, ActorCriticPolicy) and type(policy.action_dist) not in _DISTRIBUTIONS:
        return f"the actions come from a {type(policy.action_dist).__name__}, not from choices or a diagonal Gaussian"
    return _network_obstacle(policy) or _optimizer_obstacle(policy)


def _network_obstacle(policy: Any) -> str | None:
    for module in policy.modules():
        if type(module) not in _MODULES:
            return f"the network holds a {type(module).__name__}; Linear, Tanh, ReLU, LeakyReLU and ELU are covered"
        if any(callable(getattr(type(module), name, None)) for name in vars(module)):
            return f"a method of its {type(module).__name__} has been replaced"
        if isinstance(module, BaseFeaturesExtractor) and not _only_flattens(module, policy.observation_space):
            return f"its {type(module).__name__} does more than flatten the observation"
    if not all(map(_is_plain, stacks(policy))):
        return "the network is not a stack of Linear layers with a rising activation between them"
    before_step = set(policy.optimizer._optimizer_step_pre_hooks.values()) - {refuse_bad_step}
    hooks = *_module_hooks(policy, _FORWARD_HOOKS), *_training_hooks(policy), before_step
    if any(hooks) or any(any(_TENSOR_FLAGS(parameter)[1:]) for parameter in policy.parameters()):
        return "the network or its optimizer has a hook"
    for parameter in policy.parameters():
        if parameter.device.type != "cpu" or parameter.dtype != th.float32:
            return f"the weights are {parameter.dtype} on {parameter.device}, not float32 on the CPU"
        if parameter.is_shared():
            return "the weights are in shared memory"
    return None


def _only_flattens(extractor: Any, space: Any) -> bool:
    in_order = not isinstance(extractor, CombinedExtractor) or list(extractor.extractors) == list(space)
    return in_order and all(type(module) in _EXTRACTORS for module in extractor.modules())


def _is_plain(stack: Sequence[Any]) -> bool:
    stack = stack[:-1] if type(stack[-1]) is Dueling else stack
    linear = all(type(one) is nn.Linear and getattr(one.bias, "shape", 0) == one.weight.shape[:1] for one in stack[::2])
    return (
        linear and len(stack) % 2 == 1 and all(type(one) in _ACTIVATIONS and alpha_of(one) >= 0 for one in stack[1::2])
    )


def _optimizer_obstacle(policy: Any) -> str | None:
    optimizer, trained = policy.optimizer, list(chain(*trained_networks(policy)))
    group, *others = optimizer.param_groups
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop) or any(map(group.get, _VARIANTS)):
        return "the optimizer is not plain Adam, AdamW or RMSprop"
    if others or sorted(map(id, group["params"])) != sorted(map(id, trained)) or len(set(trained)) < len(trained):
        return "the optimizer does not hold each weight once, in one parameter group"
    if not all(parameter.requires_grad for parameter in trained):
        return "some weights are frozen"
    return None


def _module_hooks(policy: Any, names: Sequence[str]) -> list[dict]:
    own = (getattr(module, name) for module in policy.modules() for name in names)
    return [*own, *(getattr(torch_module, f"_global{name}") for name in names)]


def _training_hooks(policy: Any) -> list[dict]:
    return [
        *_module_hooks(policy, _BACKWARD_HOOKS),
        policy.optimizer._optimizer_step_post_hooks,
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    ]


class Fingerprint:
    """What :func:`obstacle` looked at, and where the weights lie, in a form that takes microseconds to compare."""

    def __init__(self, policy: Any) -> None:
        optimizer, modules = policy.optimizer, list(policy.modules())
        self._policy, self._parameters = policy, list(policy.parameters())
        self._forward_hooks, self._training_hooks = _module_hooks(policy, _FORWARD_HOOKS), _training_hooks(policy)
        self._attributes = [vars(module) for module in modules]
        # Dicts of modules can be compared with copies. Those of tensors cannot.
        self._tables = [module._modules for module in modules if module._modules]
        self._alphas = [(module, alpha_of(module)) for module in modules if isinstance(module, nn.LeakyReLU | nn.ELU)]
        self._copies = [table.copy() for table in self._tables]
        # Live views: they show later changes to the containers.
        self._held = [module._parameters.values() for module in modules if module._parameters]
        self._members: list[Iterable[Any]] = [
            *(table.values() for table in (optimizer.state, *optimizer.state.values())),
            optimizer._optimizer_step_pre_hooks.values(),
            optimizer.param_groups,
            optimizer.param_groups[0]["params"],
        ]
        self._n_attributes, self._addresses = sum(map(len, self._attributes)), self._read_addresses()
        self._objects, self._facts = self._read_training()

    def _read_addresses(self) -> list[int]:
        try:
            return list(map(th.Tensor.data_ptr, chain.from_iterable(self._held)))
        except TypeError:  # One has been set to None.
            return []

    def _read_training(self) -> tuple[list[Any], tuple[Any, ...]]:
        optimizer = self._policy.optimizer
        objects = [optimizer, optimizer.state, optimizer.param_groups, *chain(*self._members, *self._held)]
        variants = list(map(optimizer.param_groups[0].get, _VARIANTS))
        return objects, (len(objects), list(map(_TENSOR_FLAGS, self._parameters)), variants)

    def matches(self, policy: Any, acting: bool) -> bool:
        """``acting`` leaves out what only a gradient step depends on."""
        if policy is not self._policy or any(self._forward_hooks) or self._tables != self._copies:
            return False
        if sum(map(len, self._attributes)) != self._n_attributes or self._read_addresses() != self._addresses:
            return False
        if self._alphas and any(alpha_of(module) != alpha for module, alpha in self._alphas):
            return False
        if acting:
            return True
        if policy.optimizer is not self._objects[0] or any(self._training_hooks):
            return False
        objects, facts = self._read_training()
        return facts == self._facts and all(map(is_, objects, self._objects))
