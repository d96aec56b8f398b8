"""Conservative Q-learning (Kumar et al. 2020) on the off-policy base. Run it to train on CartPole."""

from typing import Any

import torch as th
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_softrl.base import QOutputs, ReplayBatch, SoftOffPolicyAlgorithm


class ConservativeQ(SoftOffPolicyAlgorithm):
    """Besides fitting the soft targets, it lowers Q for actions that the buffer seldom holds."""

    def __init__(self, policy: Any, env: Any, *, alpha: float = 0.1, **kwargs: Any) -> None:
        self.alpha = alpha
        super().__init__(policy, env, **kwargs)

    def loss(self, now: QOutputs, batch: ReplayBatch) -> th.Tensor:
        return (now.q - batch.targets).square() + self.alpha * (now.values - now.q)


if __name__ == "__main__":
    model = ConservativeQ("MlpPolicy", "CartPole-v1", seed=0).learn()
    print(evaluate_policy(model, model.get_env())[0])
