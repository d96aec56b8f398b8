"""What happens to a batch of observations before a network sees it."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_softrl.common.structures import unnested
from sb3_softrl.common.vec_normalize import fits, observation_moments


def as_tensors(space: Any, batch: Any) -> Any:
    """What a caller passed, as tensors in the shapes of ``space``. Images may come with their channels last."""
    if isinstance(space, spaces.Dict):
        batch = unnested(batch, space.spaces) if isinstance(batch, dict | tuple) else batch
        if not (isinstance(batch, dict) and space.keys() <= batch.keys()):
            raise ValueError(f"observation must be a dict with the keys {list(space)}")
        return {key: as_tensors(part, batch[key]) for key, part in space.items()}
    tensor = th.as_tensor(batch)
    if tensor.ndim and tensor.shape[1:] == space.shape:
        return tensor
    if is_image_space(space) and tensor.shape[1:] == (*space.shape[1:], space.shape[0]):
        return tensor.permute(0, 3, 1, 2)
    expected = ", ".join(map(str, ["n", *space.shape]))
    raise ValueError(f"observation must be a batch of the shape ({expected}), got {tuple(tensor.shape)}")


class _ByKey(nn.Module):
    """Applies a module to each of some keys. An observation that is no dict has the one key ``""``."""

    def __init__(self, steps: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys, self.steps = list(steps), nn.ModuleList(steps.values())

    def forward(self, observations: PyTorchObs) -> PyTorchObs:
        if isinstance(observations, dict):
            return observations | {
                key: step(observations[key]) for key, step in zip(self.keys, self.steps, strict=True)
            }
        return self.steps[0](observations) if self.keys else observations


class _Normalize(nn.Module):
    """In float64, as ``VecNormalize`` does it, since a mean can be far larger than the deviation."""

    mean: th.Tensor
    std: th.Tensor

    def __init__(self, mean: np.ndarray, std: np.ndarray, clip: float, undo: bool) -> None:
        super().__init__()
        self.register_buffer("mean", th.tensor(mean, dtype=th.float64))
        self.register_buffer("std", th.tensor(std, dtype=th.float64))
        self.clip, self.undo = clip, undo

    def forward(self, batch: th.Tensor) -> th.Tensor:
        if self.undo:
            return batch.double() * self.std + self.mean
        return ((batch.double() - self.mean) / self.std).float().clamp(-self.clip, self.clip)


def normalizer_of(model: Any) -> VecNormalize | None:
    """The statistics that a model, ours or SB3's, acts with."""
    live = model.get_vec_normalize_env()
    return model._normalizer.current(live) if hasattr(model, "_normalizer") else live


def normalization(model: Any, undo: bool = False) -> nn.Module:
    """From raw observations to those that ``model.predict`` takes, or back."""
    normalizer = normalizer_of(model)
    if normalizer is None:
        return nn.Identity()
    if not fits(normalizer, model.observation_space):
        raise ValueError(
            "Cannot export this model: a wrapper outside its VecNormalize, such as VecFrameStack, changes the shape of "
            "the observations, and would have to run in the middle of the graph. Train with VecNormalize outermost."
        )
    return _ByKey(
        {
            key: _Normalize(one.mean, np.sqrt(one.var + normalizer.epsilon), float(normalizer.clip_obs), undo)
            for key, one in observation_moments(normalizer).items()
        }
    )


class _FromZero(nn.Module):
    start: th.Tensor

    def __init__(self, start: Any) -> None:
        super().__init__()
        self.register_buffer("start", th.tensor(np.array(start, np.int64)))

    def forward(self, batch: th.Tensor) -> th.Tensor:
        return batch.long() - self.start


class _AsVector(nn.Module):
    def forward(self, batch: th.Tensor) -> th.Tensor:
        return batch[:, None]


def to_network(space: Any) -> nn.Module:
    """From elements of ``space`` to those of its ``network_space``. The policy does the one-hot encoding itself."""
    steps: dict[str, nn.Module] = {}
    for key, part in space.items() if isinstance(space, spaces.Dict) else [("", space)]:
        if isinstance(part, spaces.Box) and not part.shape:
            steps[key] = _AsVector()
        elif np.any(start := getattr(part, "start", 0)):
            steps[key] = _FromZero(start)
    return _ByKey(steps)
