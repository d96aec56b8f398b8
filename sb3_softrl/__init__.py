"""Policy gradients and soft (maximum-entropy) reinforcement learning for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_softrl.algorithms.inverse_soft_q import InverseSoftQ
    from sb3_softrl.algorithms.kl_ppo import KLPPO
    from sb3_softrl.algorithms.reinforce import REINFORCE
    from sb3_softrl.algorithms.soft_dqn import SoftDQN
    from sb3_softrl.algorithms.soft_pg import SoftPG
    from sb3_softrl.algorithms.soft_ql import SoftQL
    from sb3_softrl.algorithms.trpo import TRPO
    from sb3_softrl.common.errors import LearningWarning
    from sb3_softrl.datasets.dataset import Dataset
    from sb3_softrl.offline.evaluation import OfflineEstimate, evaluate_offline
    from sb3_softrl.plugins.loading import load

__version__ = "0.1.0"
__all__ = [
    "KLPPO",
    "REINFORCE",
    "TRPO",
    "Dataset",
    "InverseSoftQ",
    "LearningWarning",
    "OfflineEstimate",
    "SoftDQN",
    "SoftPG",
    "SoftQL",
    "evaluate_offline",
    "load",
]

# Importing torch takes seconds, so each name is imported when it is first used.
_MODULES = {
    "KLPPO": "algorithms.kl_ppo",
    "REINFORCE": "algorithms.reinforce",
    "TRPO": "algorithms.trpo",
    "SoftDQN": "algorithms.soft_dqn",
    "SoftPG": "algorithms.soft_pg",
    "SoftQL": "algorithms.soft_ql",
    "InverseSoftQ": "algorithms.inverse_soft_q",
    "Dataset": "datasets.dataset",
    "OfflineEstimate": "offline.evaluation",
    "evaluate_offline": "offline.evaluation",
    "LearningWarning": "common.errors",
    "load": "plugins.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
