"""Exact inference, planning and inverse RL on finite MDPs, with NumPy and SciPy."""

from sb3_softrl.tabular._chains import ConvergenceError
from sb3_softrl.tabular.evaluation import occupancy, soft_policy_evaluation
from sb3_softrl.tabular.inference import Posterior, infer
from sb3_softrl.tabular.inverse import fit_reward
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Plan, soft_value_iteration
from sb3_softrl.tabular.plotting import plot_messages, plot_values
from sb3_softrl.tabular.reward_fit import RewardFit
from sb3_softrl.tabular.sampling import Trajectories, sample_trajectories
from sb3_softrl.tabular.scenarios import Scenario
from sb3_softrl.tabular.scoring import Score, score_model

__all__ = [
    "ConvergenceError",
    "Plan",
    "Posterior",
    "RewardFit",
    "Scenario",
    "Score",
    "TabularMDP",
    "Trajectories",
    "fit_reward",
    "infer",
    "occupancy",
    "plot_messages",
    "plot_values",
    "sample_trajectories",
    "score_model",
    "soft_policy_evaluation",
    "soft_value_iteration",
]
