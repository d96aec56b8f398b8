"""What SB3's Q-networks lack: a dueling head (Wang et al. 2016), and LayerNorm."""

from typing import Any

import torch as th
from torch import nn


class Dueling(nn.Module):
    """From advantages, followed by one value, to ``Q = V + A − mean(A)``."""

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        advantages = outputs[:, :-1]
        return outputs[:, -1:] + advantages - advantages.mean(dim=1, keepdim=True)


def extend(policy: Any, learning_rate: float, dueling: bool = False, layer_norm: bool = False) -> None:
    """Give a new ``DQNPolicy`` a value beside its outputs, or a LayerNorm before each activation."""
    for network in (policy.q_net, policy.q_net_target):
        layers = getattr(network, "q_net", None)
        if not (isinstance(layers, nn.Sequential) and type(layers[-1]) is nn.Linear):
            raise ValueError(f"dueling and layer_norm need a Q-network that ends in a Linear layer, got {network}")
        for index in reversed(range(len(layers) - 1) if layer_norm else ()):
            if type(layer := layers[index]) is nn.Linear:
                layers.insert(index + 1, nn.LayerNorm(layer.out_features))
        if dueling:
            layers[-1] = nn.Linear(layers[-1].in_features, layers[-1].out_features + 1)
            layers.append(Dueling())
    policy.q_net_target.load_state_dict(policy.q_net.state_dict())
    policy.q_net_target.set_training_mode(False)
    policy.optimizer = policy.optimizer_class(policy.q_net.parameters(), lr=learning_rate, **policy.optimizer_kwargs)
