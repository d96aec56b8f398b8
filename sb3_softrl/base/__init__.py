"""The two bases that every algorithm extends. A subclass writes ``loss``, and keeps its own arguments."""

from sb3_softrl.base.off_policy import SoftOffPolicyAlgorithm
from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm
from sb3_softrl.engines.interface import RolloutBatch
from sb3_softrl.experience.replay import ReplayBatch
from sb3_softrl.experience.rollout import Rollout
from sb3_softrl.policies.outputs import PolicyOutputs, QOutputs

__all__ = [
    "PolicyOutputs",
    "QOutputs",
    "ReplayBatch",
    "Rollout",
    "RolloutBatch",
    "SoftOffPolicyAlgorithm",
    "SoftOnPolicyAlgorithm",
]
