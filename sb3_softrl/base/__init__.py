"""The two bases that every algorithm extends. A subclass writes ``loss``, and keeps its own arguments."""

from sb3_softrl.agent.outputs import PolicyOutputs, QOutputs
from sb3_softrl.base.off_policy import SoftOffPolicyAlgorithm
from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm
from sb3_softrl.data.replay import ReplayBatch
from sb3_softrl.data.rollout import Rollout
from sb3_softrl.engines.interface import RolloutBatch

__all__ = [
    "PolicyOutputs",
    "QOutputs",
    "ReplayBatch",
    "Rollout",
    "RolloutBatch",
    "SoftOffPolicyAlgorithm",
    "SoftOnPolicyAlgorithm",
]
