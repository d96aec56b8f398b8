"""An on-policy form of advantage-weighted regression (Peng et al. 2019)."""

from typing import Any

import torch as th

from sb3_softrl.base import PolicyOutputs, RolloutBatch, SoftOnPolicyAlgorithm
from sb3_softrl.objectives import standardized


class AWR(SoftOnPolicyAlgorithm):
    """Imitates its own actions, each weighted by ``exp(advantage / beta)``."""

    def __init__(self, policy: Any, env: Any, *, beta: float = 1.0, vf_coef: float = 0.5, **kwargs: Any) -> None:
        self.beta = beta
        self.vf_coef = vf_coef
        super().__init__(policy, env, **kwargs)

    def loss(self, now: PolicyOutputs, batch: RolloutBatch) -> th.Tensor:
        weights = (standardized(batch.advantages) / self.beta).exp().clamp(max=20)
        return -(weights * now.log_probs).mean() + self.vf_coef * (now.values - batch.returns).square().mean()
