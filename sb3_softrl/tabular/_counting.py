"""The dynamics that a dataset's counts suggest."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_softrl.estimators.endings import usable_endings


def is_dataset(data: Any) -> bool:
    """That class can play a model, and so stands above this package."""
    return hasattr(data, "episode_lengths")


def pairs_of(data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state and action, counted from 0."""
    if not is_dataset(data):
        raise TypeError(f"dataset must be a Dataset, got a {type(data).__name__}")
    if not all(isinstance(space, spaces.Discrete) for space in (data.observation_space, data.action_space)):
        raise ValueError(
            f"the exact solvers need Discrete observations and actions, got {data.observation_space} and "
            f"{data.action_space}: give observation= one column of integers or labels, or use InverseSoftQ"
        )
    return data.observations - data.observation_space.start, data.actions - data.action_space.start


def count_dynamics(data: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of `TabularMDP`."""
    (states, actions), last = pairs_of(data), np.cumsum(data.episode_lengths) - 1
    n_states, n_actions = int(data.observation_space.n), int(data.action_space.n)
    next_states, known = data.next_observations - data.observation_space.start, np.ones(len(data), bool)
    known[last] = usable_endings(data, np.full(data.n_episodes, data.final_observations is not None))
    if data.n_episodes == len(data) and data.final_observations is None:
        message = "Each episode has one step, so the dataset shows no dynamics. If that is a slip, pass episode=."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    visited, endings = np.bincount(states, minlength=n_states) > 0, last[data.terminated]
    # An ending has a state of its own only if that is known, and no episode goes on from there.
    nowhere = endings[visited[next_states[endings]]]
    next_states[nowhere] = n_states
    n_states += bool(len(nowhere))
    terminal = np.bincount(next_states[endings], minlength=n_states) > 0

    pairs, n_pairs = states * n_actions + actions, n_states * n_actions
    moves = np.bincount(pairs[known], minlength=n_pairs)
    unseen = np.flatnonzero(moves == 0)
    entries = np.append(1 / moves[pairs[known]], np.ones(len(unseen)))
    where = np.append(pairs[known], unseen), np.append(next_states[known], unseen // n_actions)
    possible = np.zeros((n_states, n_actions), bool)
    np.logical_or.at(possible, states, True if data.masks is None else data.masks)
    if len(doubtful := unseen[possible.ravel()[unseen]]):
        warnings.warn(
            f"{len(doubtful):,} of the {possible.sum():,} actions in visited states were never seen to lead anywhere, "
            f"such as action {doubtful[0] % n_actions} in state {doubtful[0] // n_actions}. They are taken to stay in "
            "their state. If you know where they lead, build the TabularMDP yourself.",
            RuntimeWarning,
            stacklevel=3,
        )
    earned, counts = (
        np.zeros(len(data)) if data.rewards is None else data.rewards,
        np.bincount(pairs, minlength=n_pairs),
    )
    rewards = np.where(counts > 0, np.bincount(pairs, earned, n_pairs) / np.maximum(counts, 1), earned.min())
    initial = np.bincount(states[last + 1 - data.episode_lengths], minlength=n_states) / data.n_episodes
    return sparse.csr_array((entries, where), (n_pairs, n_states)), rewards.reshape(-1, n_actions), initial, terminal
