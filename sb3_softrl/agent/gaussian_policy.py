"""SoftAC's networks and agent: critics, and an actor that gives a tanh-squashed Gaussian."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_softrl.agent.critics import CriticAgent, CriticPolicy
from sb3_softrl.common.arguments import flag, number
from sb3_softrl.common.arrays import Array, library
from sb3_softrl.common.observations import Observations

__all__ = ["GaussianCnnPolicy", "GaussianMultiInputPolicy", "GaussianPolicy"]

#: log σ is ``MIDDLE + REACH·tanh(output/REACH)``. Unlike a clamp, that always leaves a gradient.
MIDDLE, REACH = -3.0, 5.0


def params_from(outputs: Array) -> Array:
    """From the actor's outputs to the mean and log σ."""
    xp, size = library(outputs), outputs.shape[1] // 2
    return xp.concatenate([outputs[:, :size], MIDDLE + REACH * xp.tanh(outputs[:, size:] / REACH)], axis=1)


class GaussianPolicy(CriticPolicy):
    """SoftAC's ``"MlpPolicy"``. The arguments not listed are those of SB3's ``SACPolicy``.

    :param net_arch: Hidden layers, ``[128, 128]`` by default; or ``dict(pi=..., qf=...)`` for the actor and critics.
    :param n_critics: How many estimates of Q to learn. The lowest is used.
    :param share_features_extractor: The actor reads the critics' features, and does not train them.
    :param layer_norm: Put a LayerNorm before each of the critics' activations.
    :param log_std_init: Where log σ starts, before the squashing.
    :param use_expln: It has no effect, since σ is bounded anyway. rl-zoo's configs for SAC pass it.
    """

    _own_arguments = ("layer_norm", "log_std_init")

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
        layer_norm: bool = True,
        log_std_init: float = -0.5,
        use_expln: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            [128, 128] if net_arch is None else net_arch,
            activation_fn,
            features_extractor_class,
            n_critics,
            share_features_extractor,
            features_extractor_kwargs=features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        inside = number(f"between {MIDDLE - REACH:g} and {MIDDLE + REACH:g}", lambda x: abs(x - MIDDLE) < REACH)
        self.layer_norm, self.log_std_init = flag("layer_norm", layer_norm), inside("log_std_init", log_std_init)
        head = self._build("actor", 2 * self.action_dim, lr_schedule, self.layer_norm)
        with th.no_grad():
            head.weight.mul_(0.1)
            head.bias.zero_()[self.action_dim :] = REACH * math.atanh((self.log_std_init - MIDDLE) / REACH)

    def reset_noise(self, batch_size: int = 1) -> None:
        """SB3's tools call this under ``use_sde``. The noise that is held belongs to the model."""

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        agent = GaussianAgent(self, self.observation_space, self.action_space)
        mean, log_std = agent.family.split(agent.params(observation, None))
        return (mean if deterministic else mean + log_std.exp() * th.randn_like(mean)).tanh()


class GaussianCnnPolicy(GaussianPolicy):
    """SoftAC's ``"CnnPolicy"``, for images."""

    _default_extractor = NatureCNN


class GaussianMultiInputPolicy(GaussianPolicy):
    """SoftAC's ``"MultiInputPolicy"``, for Dict observations."""

    _default_extractor = CombinedExtractor


class GaussianAgent(CriticAgent):
    acting = "actor"

    def params(self, observations: Observations, masks: Array | None) -> Array:
        return params_from(self.outputs("actor", observations))

    def any_allowed(self, log_prior: Any, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        """Random actions in [−1, 1]ᵈ."""
        return rng.uniform(-1, 1, (n_rows, self.family.size))
