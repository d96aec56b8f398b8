"""Logs of a tabular MDP."""

import numpy as np
from gymnasium import spaces

from sb3_softrl import Dataset
from sb3_softrl.tabular import sample_trajectories

METHODS = ["importance", "weighted", "per_decision", "weighted_per_decision", "fitted_q", "doubly_robust"]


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
