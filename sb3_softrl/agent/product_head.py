"""An SB3 policy for Dict and Tuple actions. To SB3 they are one flat Box."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_softrl.agent.product import Product


class ProductDistribution(DiagGaussianDistribution):
    """Reads the network's outputs as logits followed by means. ``distribution`` holds the params."""

    distribution: Any

    def __init__(self, family: Product) -> None:
        super().__init__(family.n_logits + family.n_normals)
        self._family = family

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "ProductDistribution":
        self.distribution = th.cat([mean_actions, log_std.expand(mean_actions.shape[0], -1)], dim=1)
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return self._family.log_prob(self.distribution, actions)

    def entropy(self) -> th.Tensor:
        return self._family.entropy(self.distribution)

    def mode(self) -> th.Tensor:
        return self._family.mode(self.distribution)

    def sample(self) -> th.Tensor:
        logits, means, log_std = self.distribution.tensor_split([self._family.n_logits, self.action_dim], dim=1)
        noisy = logits - th.empty_like(logits).exponential_().log(), means + log_std.exp() * th.randn_like(means)
        return self._family.mode(th.cat(noisy, dim=1))


def output_space(family: Product) -> spaces.Box:
    """The action space for which SB3 builds the right last layer."""
    return spaces.Box(-np.inf, np.inf, (family.n_logits + family.n_normals,))


def give_product_head(policy: Any, family: Product) -> None:
    """Finish a policy that was built for :func:`output_space`."""
    if type(getattr(policy, "action_dist", None)) is not DiagGaussianDistribution:
        raise ValueError(f"For Dict and Tuple actions, {type(policy).__name__} must keep SB3's own action_dist")
    policy.action_dist, policy.action_space = ProductDistribution(family), family.flat_space
    policy.log_std.data = policy.log_std.data[: family.n_normals].clone()
