"""Small Gymnasium envs whose optimum is known, two-player games, and wrappers."""

from sb3_softrl.envs.four_goals import FourGoals
from sb3_softrl.envs.grid_world import GridWorld
from sb3_softrl.envs.learned_reward import LearnedReward
from sb3_softrl.envs.lottery import Lottery
from sb3_softrl.envs.masks import InfoActionMask
from sb3_softrl.envs.self_play import SelfPlay
from sb3_softrl.envs.tabular_env import TabularEnv
from sb3_softrl.envs.unnest import UnnestObservation

__all__ = [
    "FourGoals",
    "GridWorld",
    "InfoActionMask",
    "LearnedReward",
    "Lottery",
    "SelfPlay",
    "TabularEnv",
    "UnnestObservation",
]
