"""What SoftQL and SoftAC share: critics of a state and a Box action, beside one network that acts."""

import copy
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.distributions import Gaussian
from sb3_softrl.agent.edges import last_layer
from sb3_softrl.agent.networks import TARGET, Stack, on_actions
from sb3_softrl.common.arguments import check_net_arch, flag, integer
from sb3_softrl.common.arrays import as_numpy, like
from sb3_softrl.common.observations import Observations, arrays_of, select_rows

# A long batch is evaluated in pieces of about this many actions, to bound the memory that activations take.
_PIECE = 2**15


class _Network(nn.Module):
    """A network that reads observations through a features extractor."""

    def __init__(self, policy: BasePolicy, extractor: BaseFeaturesExtractor | None) -> None:
        super().__init__()
        self.features_extractor = extractor
        self._space, self._normalize_images = policy.observation_space, policy.normalize_images

    def features(self, observations: PyTorchObs) -> th.Tensor:
        return self.features_extractor(preprocess_obs(observations, self._space, self._normalize_images))  # type: ignore[misc]


class _Critic(_Network):
    """Several estimates of Q. Features are passed in, so that a state's are computed once for all its actions."""

    def __init__(self, policy: "CriticPolicy", layers: list[int], layer_norm: bool) -> None:
        extractor = policy.make_features_extractor()
        super().__init__(policy, extractor)
        self.features_dim = extractor.features_dim
        shape = self.features_dim + policy.action_dim, 1, layers, policy.activation_fn
        self.q_networks = nn.ModuleList(
            nn.Sequential(*create_mlp(*shape, post_linear_modules=[nn.LayerNorm] * layer_norm))
            for _ in range(policy.n_critics)
        )

    def lowest(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The lowest estimate for n actions in each state, from (B, f) and (B, n, d) to (B, n)."""
        return th.cat([on_actions(network, features, actions) for network in self.q_networks], dim=2).amin(dim=2)


class _Acting(_Network):
    """From features to the parameters of a distribution, before they are held within their bounds."""

    def __init__(self, policy: "CriticPolicy", layers: list[int], n_outputs: int) -> None:
        super().__init__(policy, None if policy.share_features_extractor else policy.make_features_extractor())
        self.network = nn.Sequential(*create_mlp(policy.critic.features_dim, n_outputs, layers, policy.activation_fn))


class CriticPolicy(BasePolicy):
    """Its arguments are those of SB3's ``SACPolicy``. A subclass's constructor ends by calling ``_build``."""

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    # The constructor's arguments that a subclass adds.
    _own_arguments: ClassVar[tuple[str, ...]]

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int] | dict[str, list[int]],
        activation_fn: type[nn.Module],
        features_extractor_class: type[BaseFeaturesExtractor] | None,
        n_critics: int,
        share_features_extractor: bool,
        **arguments: Any,
    ) -> None:
        extractor = features_extractor_class or self._default_extractor
        super().__init__(observation_space, action_space, extractor, **arguments, squash_output=True)
        self.net_arch, self.activation_fn = net_arch, activation_fn
        self.n_critics = integer(1)("n_critics", n_critics)
        self.share_features_extractor = flag("share_features_extractor", share_features_extractor)
        self.action_dim = get_action_dim(action_space)

    def _build(self, name: str, n_outputs: int, lr_schedule: Schedule, layer_norm: bool = False) -> Any:
        """Make the critics, and the network that acts, under ``name``. Returns that one's last layer."""
        acting_layers, critic_layers = _split_layers(self.net_arch)
        self.critic = _Critic(self, critic_layers, layer_norm)
        self.add_module(name, acting := _Acting(self, acting_layers, n_outputs))
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False).eval()
        trained = [*self.critic.parameters(), *acting.parameters()]
        self.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        return acting.network[-1]

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """An action in [−1, 1]ᵈ for each observation, drawn with torch's global generator."""
        return self._predict(observation, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch normalisation on or off. In the target critics they are always off."""
        self.train(mode).critic_target.eval()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ["net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs", "n_critics"]
        names += ["optimizer_class", "optimizer_kwargs", "share_features_extractor", *self._own_arguments]
        own = {name: getattr(self, name) for name in names}
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule, **own}


def _split_layers(net_arch: Any) -> tuple[list[int], list[int]]:
    """The hidden layers of the network that acts, and of a critic."""
    parts: list[Any] = [net_arch.get("pi"), net_arch.get("qf")] if isinstance(net_arch, dict) else [net_arch] * 2
    if not all(isinstance(part, list | tuple) for part in parts):
        raise ValueError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), got {net_arch!r}")
    check_net_arch(net_arch)
    acting, critic = ([int(width) for width in part] for part in parts)
    return acting, critic


class CriticAgent(Agent):
    """Its networks are ``acting``, the ``critics`` and their targets. These take flat actions in [−1, 1]ᵈ."""

    family: Gaussian

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(policy, observation_space, action_space, Gaussian(action_space, squashed=True))
        self.critics = [f"q{index}" for index in range(len(policy.critic.q_networks))]

    def _modules_by_name(self) -> dict[str, nn.Module]:
        policy, targets = self.policy, [name + TARGET for name in self.critics]
        return {
            self.acting: getattr(policy, self.acting).network,
            **dict(zip(self.critics, policy.critic.q_networks, strict=True)),
            **dict(zip(targets, policy.critic_target.q_networks, strict=False)),
        }

    def followed(self) -> list[tuple[nn.Module, nn.Module]]:
        """A critic's target includes the extractor."""
        declared = [pair for pair in super().followed() if pair[0] in self.declared.values()]
        return [(self.policy.critic, self.policy.critic_target), *declared]

    def takes_action(self, name: str) -> bool:
        return super().takes_action(name) if name in self.declared else name != self.acting

    def _givers(self) -> dict[nn.Module, str]:
        critics = [network for name, network in self._modules_by_name().items() if name != self.acting]
        return {layer: "value" for network in critics for layer in last_layer(network)}

    def _stacks(self) -> dict[str, Stack] | str:
        if not type(self.policy).__module__.startswith("sb3_softrl."):
            return super()._stacks()
        networks: dict[str, Any] = self._modules_by_name()
        return {name: Stack(one, self.family.size * self.takes_action(name)) for name, one in networks.items()}

    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]:
        policy, networks, known, results = self.policy, self._modules_by_name(), {}, []
        for name in names:
            shared = (acts := name == self.acting) and policy.share_features_extractor
            owner = policy.critic_target if name.endswith(TARGET) else policy.critic
            owner = getattr(policy, name) if acts and not shared else owner
            if owner not in known:
                known[owner] = owner.features(inputs)
            features = known[owner].detach() if shared else known[owner]
            results.append(on_actions(networks[name], features, None if acts else actions))
        return results

    def q_values(self, observations: Observations, actions: np.ndarray, target: bool = False) -> np.ndarray:
        """The lowest Q for n actions in each state, (B, n, d) to (B, n)."""
        names, pieces = [name + TARGET * target for name in self.critics], []
        for start in range(0, len(actions), size := max(1, _PIECE // actions.shape[1])):
            some = select_rows(observations, slice(start, start + size)), actions[start : start + size]
            if self.engine is None:  # The policy is being used on its own.
                estimates = self.run(names, self.inputs(some[0]), like(arrays_of(observations)[0], some[1]))
            else:
                estimates = self.engine.evaluate(names, *some)
            pieces.append(reduce(np.minimum, map(as_numpy, estimates))[..., 0])
        return np.concatenate(pieces)
