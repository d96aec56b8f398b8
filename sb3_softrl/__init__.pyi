"""Policy gradients and soft (maximum-entropy) reinforcement learning for Stable-Baselines3."""

from .algorithms.inverse_soft_q import InverseSoftQ as InverseSoftQ
from .algorithms.kl_ppo import KLPPO as KLPPO
from .algorithms.reinforce import REINFORCE as REINFORCE
from .algorithms.soft_ac import SoftAC as SoftAC
from .algorithms.soft_dqn import SoftDQN as SoftDQN
from .algorithms.soft_pg import SoftPG as SoftPG
from .algorithms.soft_ql import SoftQL as SoftQL
from .algorithms.trpo import TRPO as TRPO
from .common.errors import LearningWarning as LearningWarning
from .datasets.dataset import Dataset as Dataset
from .offline.evaluation import OfflineEstimate as OfflineEstimate
from .offline.evaluation import evaluate_offline as evaluate_offline
from .plugins.loading import load as load

__all__: list[str]
__version__: str
