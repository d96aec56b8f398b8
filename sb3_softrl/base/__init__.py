"""The two bases that every algorithm extends. A subclass writes ``loss``, and keeps its own arguments."""

from sb3_softrl.agent.batches import ReplayBatch, RolloutBatch, Steps
from sb3_softrl.agent.networks import Network
from sb3_softrl.agent.outputs import ActorCriticOutputs, PolicyOutputs, QOutputs
from sb3_softrl.base.off_policy import SoftOffPolicyAlgorithm
from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm
from sb3_softrl.data.rollout import Rollout

__all__ = [
    "ActorCriticOutputs",
    "Network",
    "PolicyOutputs",
    "QOutputs",
    "ReplayBatch",
    "Rollout",
    "RolloutBatch",
    "SoftOffPolicyAlgorithm",
    "SoftOnPolicyAlgorithm",
    "Steps",
]
