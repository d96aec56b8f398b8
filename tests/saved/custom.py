"""What a user's own module holds. The frozen files name these classes, so they stay here, under these names."""

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_softrl.agent.mixture_policy import MixturePolicy
from tests.support import Noise


class TwoComponents(MixturePolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{**kwargs, "n_components": 2})


class _SharedBody(nn.Module):
    latent_dim_pi = latent_dim_vf = 6

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 6), nn.LayerNorm(6), nn.ELU())

    def forward(self, features):
        return (self.layers(features),) * 2

    def forward_actor(self, features):
        return self.layers(features)

    forward_critic = forward_actor


class SharedBodyPolicy(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = _SharedBody(self.features_dim)


class Rotating(Noise):
    """Step t of an episode forbids action t mod 3. A time limit ends each episode after 8 steps."""

    def __init__(self):
        super().__init__(truncates=True)

    def action_masks(self):
        return np.arange(3) != self.t % 3
