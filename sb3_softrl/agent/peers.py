"""The agents of two of SB3's models that can be priors or loggers, though none of our classes trains their kind."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.distributions import FORBIDDEN, discrete_family
from sb3_softrl.common.arrays import Array, astype, library
from sb3_softrl.common.observations import Observations


class MaskableAgent(Agent):
    """Of a MaskablePPO."""

    acting = "logits"

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(policy, observation_space, action_space, discrete_family(action_space))

    def _modules_by_name(self) -> dict[str, nn.Module]:
        return {self.acting: self.policy}

    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]:
        distribution = self.policy.get_distribution(inputs)
        parts = distribution.distributions if hasattr(distribution, "distributions") else [distribution.distribution]
        return [th.cat([part.logits for part in parts], dim=1)]

    def params(self, observations: Observations, masks: Array | None) -> Array:
        return self.family.masked(self.outputs(self.acting, observations), masks)


class GreedyAgent(MaskableAgent):
    """Of a DQN: ε-greedy among the allowed actions."""

    exploration_rate = 0.0

    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]:
        return [self.policy.q_net(inputs)]

    def params(self, observations: Observations, masks: Array | None) -> Array:
        q, rate = super().params(observations, masks), self.exploration_rate
        xp, allowed = library(q), astype(q > FORBIDDEN / 2, "float32")
        shares = (1 - rate) * self.family.encoded(self.family.mode(q)) + rate * allowed / allowed.sum(axis=1)[:, None]
        return xp.where(shares > 0, xp.log(shares.clip(min=math.exp(-80))), FORBIDDEN)
