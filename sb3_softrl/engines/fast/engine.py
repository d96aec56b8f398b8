"""What the NumPy engine does for either kind of policy."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.coverage import Fingerprint, trained_networks
from sb3_softrl.engines.fast.flat import FlatAdam, FlatWeights
from sb3_softrl.engines.fast.mlp import Layers, Mlp
from sb3_softrl.engines.interface import Engine

# A network's number, its outputs as a leaf of autograd's graph, and what writes the weights' gradient from theirs.
Cut = tuple[int, th.Tensor, Callable[[np.ndarray], None]]

# A long batch is evaluated in pieces of this many rows, whose activations stay in the cache.
_PIECE = 512


def layers(views: Sequence[np.ndarray]) -> Layers:
    return list(zip(views[::2], views[1::2], strict=True))


def mlp_of(stack: Sequence[nn.Module], weights: Sequence[np.ndarray], gradients: Sequence[np.ndarray]) -> Mlp:
    return Mlp(layers(weights), layers(gradients), relu=any(type(layer) is nn.ReLU for layer in stack))


class NumpyEngine(Engine):
    name = "numpy"
    _fingerprint: Fingerprint

    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        networks = trained_networks(policy)
        self._weights = FlatWeights(list(chain(*networks)))
        self._adam = FlatAdam(self._weights, policy.optimizer, list(accumulate(map(len, networks), initial=0)))
        self._discrete = observation_space if isinstance(observation_space, spaces.Discrete) else None
        self._image = policy.normalize_images and is_image_space(observation_space)

    def serves(self, policy: object) -> bool:
        return self._fingerprint.matches(policy)

    def tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array.copy())

    def _step_through(self, loss: th.Tensor, cuts: Sequence[Cut], max_grad_norm: float) -> None:
        """Step on a loss that autograd differentiates as far as the networks' outputs, and the engine from there."""
        require_finite("loss", loss.item())
        with self._adam.taking_gradients() as (total, reached):
            loss.backward()
            for network, outputs, pull_back in cuts:
                if outputs.grad is not None:
                    pull_back(outputs.grad.numpy())
                    span = self._adam.span(network)
                    total[span] += self._adam.gradient[span]
                    reached.add(network)
        if reached:
            self._adam.step(min(reached), max(reached), max_grad_norm, self.coordinates)

    def _features(self, observations: np.ndarray) -> np.ndarray:
        """What SB3's preprocessing and ``FlattenExtractor`` give."""
        if self._discrete is not None:
            states = observations.reshape(-1).astype(np.int64) - int(self._discrete.start)
            if states.min() < 0 or states.max() >= self._discrete.n:
                raise ValueError(f"An observation lies outside {self._discrete}: {np.unique(observations)}")
            one_hot = np.zeros((len(states), self._discrete.n), np.float32)
            one_hot[np.arange(len(states)), states] = 1
            return one_hot
        if observations.ndim != 2:
            observations = observations.reshape(len(observations), -1)
        features = observations.astype(np.float32, copy=False)
        return features / 255 if self._image else features

    def _outputs(self, network: Mlp, observations: np.ndarray) -> np.ndarray:
        if len(observations) <= _PIECE:
            return network.forward(self._features(observations))
        starts = range(0, len(observations), _PIECE)
        return np.concatenate([self._outputs(network, observations[start : start + _PIECE]) for start in starts])
