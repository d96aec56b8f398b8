"""A 20-step grid world, and its logs."""

import numpy as np
from gymnasium import spaces

from sb3_softrl import Dataset
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import sample_trajectories, soft_value_iteration

GAMMA, HORIZON = 0.95, 20
METHODS = ["importance", "weighted", "per_decision", "weighted_per_decision", "fitted_q", "doubly_robust"]
GRID = GridWorld(slip=0.1, step_reward=-0.1).mdp
TARGET = soft_value_iteration(GRID, GAMMA, 0.05).policy


def logger_for(randomness):
    return (1 - randomness) * TARGET + randomness / 4


def logs_of(mdp, policy, n, horizon, seed):
    sample = sample_trajectories(mdp, policy, n, horizon, seed=seed)
    taken, last = sample.actions >= 0, sample.states[:, -1]
    states, actions = sample.states[:, :-1][taken], sample.actions[taken]
    return Dataset(
        observation_space=spaces.Discrete(mdp.n_states),
        action_space=spaces.Discrete(mdp.n_actions),
        observations=states,
        actions=actions,
        rewards=sample.rewards[taken],
        probabilities=np.asarray(policy)[states, actions],
        episode_lengths=sample.lengths,
        terminated=mdp.terminal[last],
        final_observations=last,
    )
