"""When the fast engine computes exactly what a policy's modules would, and how to notice that this has changed."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
)
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer
from torch.utils.hooks import RemovableHandle

from sb3_softrl.agent.edges import is_edge_hook
from sb3_softrl.agent.networks import TARGET, Stack
from sb3_softrl.agent.q_networks import Dueling
from sb3_softrl.engines.interface import refuse_bad_step

_EXTRACTORS = (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten)
_ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU)
_LAYERS = (nn.Linear, nn.LayerNorm)
_MODULES = (*_EXTRACTORS, *_ACTIVATIONS, *_LAYERS, QNetwork, MlpExtractor, nn.Sequential, nn.ModuleList)
_FORWARD_HOOKS, _BACKWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks"), ("_backward_hooks", "_backward_pre_hooks")
_TENSOR_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_VARIANTS = ("amsgrad", "momentum", "centered")


def alpha_of(activation: nn.Module | None) -> float:
    """The one number that shapes an activation's negative half."""
    if isinstance(activation, nn.LeakyReLU):
        return activation.negative_slope
    return activation.alpha if isinstance(activation, nn.ELU) else 0.0


def weights_of(stack: Stack) -> list[th.Tensor]:
    appended = [] if stack.appended is None else [stack.appended]
    return [*appended, *(one for layer, _ in paired(stack.layers) for one in (layer.weight, layer.bias))]


def paired(layers: Sequence[nn.Module]) -> list[tuple[Any, Any]]:
    """Each layer that has weights, with the activation that follows it, if one does."""
    return [
        (layer, None if type(after) in _LAYERS else after)
        for layer, after in zip(layers, [*list(layers)[1:], None], strict=True)
        if type(layer) in _LAYERS
    ]


def obstacle(agent: Any) -> str | None:
    """Why the fast engine cannot run this agent, or ``None`` if it can."""
    if isinstance(stacks := agent.stacks(), str):
        return stacks
    trained = [stack for name, stack in stacks.items() if not name.endswith(TARGET)]
    return _network_obstacle(agent.policy, stacks.values()) or _optimizer_obstacle(agent.policy.optimizer, trained)


def _network_obstacle(policy: Any, stacks: Iterable[Stack]) -> str | None:
    for module in policy.modules():
        if not (type(module) in _MODULES or module is policy or type(module).__module__.startswith("sb3_softrl.")):
            covered = ", ".join(kind.__name__ for kind in (*_LAYERS, *_ACTIVATIONS))
            return f"the network holds a {type(module).__name__}, where only {covered} are covered"
        if any(callable(getattr(type(module), name, None)) for name in vars(module)):
            return f"a method of its {type(module).__name__} has been replaced"
        if isinstance(module, BaseFeaturesExtractor) and not _only_flattens(module, policy.observation_space):
            return f"its {type(module).__name__} does more than flatten the observation"
    if not all(_is_plain(list(stack.layers)) for stack in stacks):
        return "the network is not a stack of Linear and LayerNorm layers with a rising activation between them"
    before_step = set(policy.optimizer._optimizer_step_pre_hooks.values()) - {refuse_bad_step}
    forward = [
        hook for table in _module_hooks(policy, _FORWARD_HOOKS) for hook in table.values() if not is_edge_hook(hook)
    ]
    if (
        forward
        or before_step
        or any(_training_hooks(policy))
        or any(any(_TENSOR_FLAGS(one)[1:]) for one in policy.parameters())
    ):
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


def _is_plain(layers: list[Any]) -> bool:
    layers = layers[:-1] if type(layers[-1]) is Dueling else layers
    pairs = paired(layers)
    return (
        type(layers[0]) is type(layers[-1]) is nn.Linear
        and len(layers) == len(pairs) + sum(after is not None for _, after in pairs)
        and all(layer.bias is not None and layer.bias.shape == layer.weight.shape[:1] for layer, _ in pairs)
        and all(after is None or (type(after) in _ACTIVATIONS and alpha_of(after) >= 0) for _, after in pairs)
    )


def _optimizer_obstacle(optimizer: Any, stacks: Iterable[Stack]) -> str | None:
    trained = list(chain(*map(weights_of, stacks)))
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
        self._size, self._addresses = sum(map(len, self._attributes)), self._read_addresses()
        # Torch numbers all the hooks of a process, so the count tells when to look for a new one.
        self._n_hooks, self._n_own_hooks = RemovableHandle.next_id, sum(map(len, self._forward_hooks))
        self._squares = [one for one in self._parameters if one.ndim > 1 and len(set(one.shape)) == 1]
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

    def matches(self, acting: bool) -> bool:
        """``acting`` leaves out what only a gradient step depends on."""
        if self._tables != self._copies or sum(map(len, self._attributes)) != self._size:
            return False
        if self._n_hooks != RemovableHandle.next_id or not acting:
            if sum(map(len, self._forward_hooks)) != self._n_own_hooks:
                return False
            self._n_hooks = RemovableHandle.next_id
        strided = self._squares if acting else self._parameters  # A transpose starts at the same address.
        if self._read_addresses() != self._addresses or not all(map(th.Tensor.is_contiguous, strided)):
            return False
        if self._alphas and any(alpha_of(module) != alpha for module, alpha in self._alphas):
            return False
        if acting:
            return True
        if self._policy.optimizer is not self._objects[0] or any(self._training_hooks):
            return False
        objects, facts = self._read_training()
        return facts == self._facts and all(map(is_, objects, self._objects))
