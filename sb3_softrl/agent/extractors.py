"""Features of the images that SB3's ``NatureCNN`` does not take: small ones, and those that are not bytes."""

import inspect
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

# NatureCNN needs this many pixels each way. Here a picture is halved until it has at most the second number.
_NATURE_SIDE, _LAST_SIDE = 36, 12


class AnyImageCNN(BaseFeaturesExtractor):
    """3×3 convolutions. The channels are the first axis or the last, whichever is shorter; a matrix has one."""

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape
        self._channels_last = len(shape) == 3 and shape[2] < shape[0]
        self._shape = shape if len(shape) == 3 else (1, *shape)
        channels, *sides = (shape[2], *shape[:2]) if self._channels_last else self._shape
        # SB3 has divided bytes by 255 already.
        largest = (
            1 if is_image_space(observation_space) else np.abs([observation_space.low, observation_space.high]).max()
        )
        self._gain = 1 / float(largest) if 0 < float(largest) < 1e18 else 1.0
        layers: list[nn.Module] = []
        while len(layers) < 4 or max(sides) > _LAST_SIDE:
            stride = 1 + (max(sides) > _LAST_SIDE)
            layers += [nn.Conv2d(channels, 32 if layers else 16, 3, stride, padding=1), nn.ReLU()]
            channels, sides = 32 if len(layers) > 2 else 16, [-(-side // stride) for side in sides]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * sides[0] * sides[1], features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        images = self._gain * observations.reshape(-1, *self._shape)
        return self.layers(images.permute(0, 3, 1, 2) if self._channels_last else images)


class AnyImageCombinedExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor``, with :class:`AnyImageCNN` for the images that are too small for it."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256) -> None:
        images: dict[str, Any] = {key: part for key, part in observation_space.items() if is_image_space(part)}
        others = {key: part for key, part in observation_space.items() if key not in images}
        super().__init__(
            observation_space, len(images) * cnn_output_dim + sum(map(get_flattened_obs_dim, others.values()))
        )
        cnns = {
            key: (AnyImageCNN if _is_small(part) else NatureCNN)(part, cnn_output_dim) for key, part in images.items()
        }
        self.extractors = nn.ModuleDict(cnns | {key: nn.Flatten() for key in others})

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat([extractor(observations[key]) for key, extractor in self.extractors.items()], dim=1)


def _is_small(space: Any) -> bool:
    return is_image_space(space) and sorted(space.shape)[1] < _NATURE_SIDE


def with_fitting_extractor(policy_class: Any, space: spaces.Space, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """``policy_kwargs``, with another extractor if the policy's own cannot read the images."""
    if "features_extractor_class" in policy_kwargs:
        return policy_kwargs
    parameter = inspect.signature(policy_class).parameters.get("features_extractor_class")
    stock = getattr(policy_class, "_default_extractor", parameter and parameter.default)
    if stock is CombinedExtractor and isinstance(space, spaces.Dict) and any(map(_is_small, space.values())):
        return {**policy_kwargs, "features_extractor_class": AnyImageCombinedExtractor}
    if stock is NatureCNN and isinstance(space, spaces.Box) and len(space.shape) in (2, 3):
        vouched = not policy_kwargs.get("normalize_images", True) and len(space.shape) == 3
        if not (is_image_space(space) or vouched) or min(space.shape[1:]) < _NATURE_SIDE:
            return {**policy_kwargs, "features_extractor_class": AnyImageCNN}
    return policy_kwargs
