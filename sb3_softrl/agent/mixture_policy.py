"""SoftQL's networks: critics that define ``π ∝ exp(Q/τ)``, and a mixture that proposes actions to them."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_softrl.agent.critics import CriticPolicy
from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.common.arguments import integer

__all__ = ["MixtureCnnPolicy", "MixtureMultiInputPolicy", "MixturePolicy"]


class MixturePolicy(CriticPolicy):
    """SoftQL's ``"MlpPolicy"``. The arguments not listed are those of SB3's ``SACPolicy``.

    :param net_arch: Hidden layers, ``[64, 64]`` by default; or ``dict(pi=..., qf=...)`` for the proposal and critics.
    :param n_critics: How many estimates of Q to learn. The lowest is used.
    :param share_features_extractor: The proposal reads the critics' features, and does not train them.
    :param n_components: The proposal's components, besides the uniform one.
    :param temperature: τ for a policy that is used on its own. SoftQL keeps it equal to the model's.
    :param n_particles: Likewise.
    """

    _own_arguments = ("n_components", "temperature", "n_particles")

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
            [64, 64] if net_arch is None else net_arch,
            activation_fn,
            features_extractor_class,
            n_critics,
            share_features_extractor,
            features_extractor_kwargs=features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self.n_components = integer(1)("n_components", n_components)
        self.temperature, self.n_particles = temperature, n_particles
        head = self._build("proposal", self.n_components * (1 + 2 * self.action_dim), lr_schedule)
        with th.no_grad():
            # Start wide, and with the components apart: equal ones would get equal gradients and never part.
            head.weight.mul_(0.1)
            rows = head.bias.view(self.n_components, -1)
            logits, locations, log_scales = rows.tensor_split([1, 1 + self.action_dim], dim=1)
            logits.zero_()
            locations.uniform_(-0.7, 0.7)
            log_scales.fill_(-1.0)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        self.set_training_mode(False)
        agent = MixtureAgent(self, self.observation_space, self.action_space)
        rng = np.random.default_rng(int(th.randint(2**62, ())))
        actions = agent.mode(observation, None) if deterministic else agent.sample(observation, None, rng)
        return th.as_tensor(actions, device=self.device)


class MixtureCnnPolicy(MixturePolicy):
    """SoftQL's ``"CnnPolicy"``, for images."""

    _default_extractor = NatureCNN


class MixtureMultiInputPolicy(MixturePolicy):
    """SoftQL's ``"MultiInputPolicy"``, for Dict observations."""

    _default_extractor = CombinedExtractor
