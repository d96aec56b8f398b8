"""Finding the layers of any policy that meet the env's units: those that read features, and those that give values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_softrl.agent.dueling import Dueling
from sb3_softrl.common.observations import Observations, network_space

# A larger Box is taken to be some kind of picture.
MOST_FEATURES = 10_000


def _parts(space: Any) -> dict[Any, Any]:
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


def _has_units(part: spaces.Space) -> bool:
    return isinstance(part, spaces.Box) and not is_image_space(part) and part.low.size <= MOST_FEATURES


def features_of(space: Any, observations: Observations, n_rows: int) -> np.ndarray:
    """The numbers of a batch that have units, side by side: (n_rows, n_features). Categories and pixels have none."""
    chosen = [
        observations if key is None else observations[key] for key, one in _parts(space).items() if _has_units(one)
    ]
    return np.concatenate([np.empty((n_rows, 0)), *(part.reshape(n_rows, -1) for part in chosen)], axis=1)


def is_trained(layer: nn.Module) -> bool:
    biased = (type(layer) is nn.Linear and layer.bias is not None) or (type(layer) is nn.LSTM and layer.bias)
    return biased and all(p.requires_grad for p in layer.parameters())


@dataclass(frozen=True)
class LstmInput:
    """The linear map through which an LSTM reads its input, with the attributes of a ``Linear``."""

    lstm: Any
    weight = property(lambda self: self.lstm.weight_ih_l0)
    bias = property(lambda self: self.lstm.bias_ih_l0)
    in_features = property(lambda self: self.lstm.input_size)
    out_features = property(lambda self: 4 * self.lstm.hidden_size)


def last_layer(network: nn.Module) -> list[nn.Linear]:
    """The network's output layer, if it ends in a plain and trained one."""
    *_, last = (module for module in network.modules() if type(module) is not Dueling)
    return [last] if type(last) is nn.Linear and is_trained(last) else []


def input_layers(
    policy: nn.Module, space: spaces.Space, features: np.ndarray, forward: Callable[[Any], Any]
) -> dict[nn.Linear, np.ndarray]:
    """The linear layers that receive features unchanged, with the feature at each of their inputs, or −1.

    They are found by watching, so a custom extractor is covered, and left alone where it rescales a feature itself.

    :param features: A few rows like those of :func:`features_of`, in which no two columns are equal.
    :param forward: Runs the trained networks on a batch of tensors.
    """
    rows, start, batch = th.tensor(features, dtype=th.float32), 0, {}
    index = {tuple(column): number for number, column in enumerate(rows.T.tolist())}
    for key, part in _parts(space).items():
        shape = len(rows), *network_space(part).shape  # type: ignore[misc]
        width = part.low.size if _has_units(part) else 0
        values = rows[:, start : (start := start + width)].reshape(shape) if width else th.zeros(shape)
        batch[key] = values.to(next(policy.parameters()).device)
    found = {}

    def watch(layer: Any, inputs: tuple[th.Tensor, ...]) -> None:
        if type(layer) is nn.LSTM:
            layer, inputs = LstmInput(layer), (inputs[0][0],) if isinstance(inputs[0], th.Tensor) else ()
        if inputs and inputs[0].shape == (len(rows), layer.in_features):
            columns = np.array([index.get(tuple(column), -1) for column in inputs[0].T.tolist()])
            if (columns >= 0).any():
                found[layer] = columns

    modes = [(module, module.training) for module in policy.modules()]
    hooks = [layer.register_forward_pre_hook(watch) for layer in policy.modules() if is_trained(layer)]
    try:
        policy.eval()
        with th.no_grad(), suppress(ValueError):  # A distribution refuses spoilt weights; the guards report those.
            forward(batch.get(None, batch))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes:
            module.training = training
    return found
