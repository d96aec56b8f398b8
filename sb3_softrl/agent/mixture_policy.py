"""SoftQL's networks: critics that define ``π ∝ exp(Q/τ)``, and a mixture that proposes actions to them."""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim, preprocess_obs
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.networks import on_actions
from sb3_softrl.common.arguments import check_net_arch, flag, integer

__all__ = ["MixtureCnnPolicy", "MixtureMultiInputPolicy", "MixturePolicy"]


class _Network(nn.Module):
    """A network that reads observations through a features extractor."""

    def __init__(self, policy: BasePolicy, extractor: BaseFeaturesExtractor | None) -> None:
        super().__init__()
        self.features_extractor = extractor
        self._space, self._normalize_images = policy.observation_space, policy.normalize_images

    def features(self, observations: PyTorchObs) -> th.Tensor:
        return self.features_extractor(preprocess_obs(observations, self._space, self._normalize_images))  # type: ignore[misc]


class _Critic(_Network):
    """Several estimates of Q. Features are passed in, so that a state's are computed once for all its particles."""

    def __init__(self, policy: "MixturePolicy", layers: list[int]) -> None:
        extractor = policy.make_features_extractor()
        super().__init__(policy, extractor)
        self.features_dim = extractor.features_dim
        self.q_networks = nn.ModuleList(
            nn.Sequential(*create_mlp(self.features_dim + policy.action_dim, 1, layers, policy.activation_fn))
            for _ in range(policy.n_critics)
        )

    def lowest(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The lowest estimate for n actions in each state, from (B, f) and (B, n, d) to (B, n)."""
        return th.cat([on_actions(network, features, actions) for network in self.q_networks], dim=2).amin(dim=2)


class _Proposal(_Network):
    """From features to the parameters of a ``LogisticMixture``, before they are held within their bounds."""

    def __init__(self, policy: "MixturePolicy", layers: list[int]) -> None:
        super().__init__(policy, None if policy.share_features_extractor else policy.make_features_extractor())
        n_outputs = policy.n_components * (1 + 2 * policy.action_dim)
        modules = create_mlp(policy.critic.features_dim, n_outputs, layers, policy.activation_fn)
        self.network = nn.Sequential(*modules)
        head: Any = modules[-1]
        with th.no_grad():
            # Start wide, and with the components apart: equal ones would get equal gradients and never part.
            head.weight.mul_(0.1)
            rows = head.bias.view(policy.n_components, -1)
            logits, locations, log_scales = rows.tensor_split([1, 1 + policy.action_dim], dim=1)
            logits.zero_()
            locations.uniform_(-0.7, 0.7)
            log_scales.fill_(-1.0)


class MixturePolicy(BasePolicy):
    """SoftQL's ``"MlpPolicy"``. The arguments not listed are those of SB3's ``SACPolicy``.

    :param net_arch: Hidden layers, ``[64, 64]`` by default; or ``dict(pi=..., qf=...)`` for the proposal and critics.
    :param n_critics: How many estimates of Q to learn. The lowest is used.
    :param share_features_extractor: The proposal reads the critics' features, and does not train them.
    :param n_components: The proposal's components, besides the uniform one.
    :param temperature: τ for a policy that is used on its own. SoftQL keeps it equal to the model's.
    :param n_particles: Likewise.
    """

    _default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        *,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        n_components: int = 4,
        temperature: float = 0.1,
        n_particles: int = 16,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self._default_extractor,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.activation_fn = activation_fn
        self.n_critics = integer(1)("n_critics", n_critics)
        self.share_features_extractor = flag("share_features_extractor", share_features_extractor)
        self.n_components = integer(1)("n_components", n_components)
        self.temperature = temperature
        self.n_particles = n_particles
        self.action_dim = get_action_dim(action_space)

        proposal_layers, critic_layers = _split_layers(self.net_arch)
        self.critic = _Critic(self, critic_layers)
        self.proposal = _Proposal(self, proposal_layers)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False).eval()
        trained = [*self.critic.parameters(), *self.proposal.parameters()]
        self.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """An action in [−1, 1]ᵈ for each observation, drawn with torch's global generator."""
        return self._predict(observation, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        self.set_training_mode(False)
        agent = MixtureAgent(self, self.observation_space, self.action_space)
        rng = np.random.default_rng(int(th.randint(2**62, ())))
        actions = agent.mode(observation, None) if deterministic else agent.sample(observation, None, rng)
        return th.as_tensor(actions, device=self.device)

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch normalisation on or off. In the target critics they are always off."""
        self.critic.train(mode)
        self.proposal.train(mode)
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "net_arch",
            "activation_fn",
            "features_extractor_class",
            "features_extractor_kwargs",
            "optimizer_class",
            "optimizer_kwargs",
            "n_critics",
            "share_features_extractor",
            "n_components",
            "temperature",
            "n_particles",
        )
        own = {name: getattr(self, name) for name in names}
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule, **own}


class MixtureCnnPolicy(MixturePolicy):
    """SoftQL's ``"CnnPolicy"``, for images."""

    _default_extractor = NatureCNN


class MixtureMultiInputPolicy(MixturePolicy):
    """SoftQL's ``"MultiInputPolicy"``, for Dict observations."""

    _default_extractor = CombinedExtractor


def _split_layers(net_arch: Any) -> tuple[list[int], list[int]]:
    """The hidden layers of the proposal and of a critic."""
    parts: list[Any] = [net_arch.get("pi"), net_arch.get("qf")] if isinstance(net_arch, dict) else [net_arch] * 2
    if not all(isinstance(part, list | tuple) for part in parts):
        raise ValueError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), got {net_arch!r}")
    check_net_arch(net_arch)
    proposal, critic = ([int(width) for width in part] for part in parts)
    return proposal, critic
