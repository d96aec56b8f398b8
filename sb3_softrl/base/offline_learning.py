"""What holds Q-learning to a dataset."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.priors import ModelPrior
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.base.fitting import inputs_of
from sb3_softrl.common.observations import arrays_of, select_rows
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of, columns_of

# The share of logged actions that the prior may come to forbid, and the most that its cutoff can be.
_RARE, _HIGHEST_CUTOFF = 0.02, 0.05
# τ is this many times the error of a linear fit to the rewards, which counts at most this many features. Beyond this
# many steps, a network's own error is the larger one.
_ERRORS, _MOST_FEATURES, _MOST_STEPS = 7.0, 64, 20_000
# Last rows stand out if their rewards' squared deviations sum to this many times those of any other place.
_STANDING_OUT = 3.0
_CHECKED_STEPS = 4096


def hold_to_logs(agent: QAgent, data: Dataset) -> float:
    """A network never gives an action exactly no probability, and a Q-value that no step corrects can be anything.

    So a model as the prior forbids what it finds less likely, beside its likeliest action, than nearly all the logged
    actions. In Discrete states, whose actions can be told apart exactly, it is half as likely as any.
    Returns that cutoff.
    """
    if not isinstance(prior := agent.prior, ModelPrior):
        return 0.0
    prior.cutoff, exact = 0.0, isinstance(data.observation_space, spaces.Discrete)
    rows = np.arange(0, len(data), 1 if exact else max(len(data) // _CHECKED_STEPS // 4, 1))
    gaps = []
    for piece in np.array_split(rows, -(-len(rows) // _CHECKED_STEPS)):
        observations, masks = _states(agent, data, piece)
        log_prior = prior.log_probs(agent.for_prior(observations), masks)
        if len(prior.parts) == 1:
            columns = agent.layout.columns(codes_of(agent.action_space, data.actions[piece]))[:, None]
        else:
            columns = columns_of(agent.action_space, data.actions[piece])
        gaps.append(np.exp(np.take_along_axis(prior.gaps(log_prior), columns, axis=1).min(axis=1)))
    lowest = np.concatenate(gaps).min() / 2 if exact else np.quantile(np.concatenate(gaps), _RARE)
    prior.cutoff = min(float(lowest), _HIGHEST_CUTOFF)
    return prior.cutoff


def _states(agent: QAgent, data: Dataset, rows: np.ndarray) -> tuple[Any, Any]:
    return inputs_of(agent, select_rows(data.observations, rows)), None if data.masks is None else data.masks[rows]


def scarcity(data: Dataset) -> float:
    """Features per step. A linear fit's squared error is this share of the noise's variance."""
    return min(sum(part[0].size for part in arrays_of(data.observations)), _MOST_FEATURES) / min(len(data), _MOST_STEPS)


def temperature_for(data: Dataset, gamma: float) -> float:
    """About the error that so few steps leave in an advantage. A smaller gain is no reason to leave the logger."""
    rewards: Any = data.rewards
    ending = data.terminated.sum() / len(data)
    # An ending that may or may not come is noise too: it takes the rest of the return. One at a fixed time is not.
    rest = rewards.mean(dtype=np.float64) * gamma * (1 - ending) / max(1 - gamma * (1 - ending), 1e-3)
    chance = ending * (1 - ending) * min(data.episode_lengths.std() / data.episode_lengths.mean(), 1)
    return _ERRORS * math.sqrt((rewards.var(dtype=np.float64) + chance * rest**2) * scarcity(data))


def value_bounds(data: Dataset, gamma: float) -> tuple[float, float]:
    """The least and the most that the dataset's rewards can add up to."""
    rewards: Any = data.rewards
    if gamma == 1:
        return -math.inf, math.inf
    return min(float(rewards.min()), 0) / (1 - gamma), max(float(rewards.max()), 0) / (1 - gamma)


def require_known_endings(data: Dataset) -> None:
    """A last row is not learned from if nothing says what followed it. That is harmless only if it is like the rest."""
    if data.terminated.any() or data.final_observations is not None:
        return
    rewards: Any = data.rewards
    steps_left = np.repeat(np.cumsum(data.episode_lengths), data.episode_lengths) - np.arange(1, len(data) + 1)
    spreads = np.bincount(steps_left, np.square(rewards - np.median(rewards), dtype=np.float64))
    if len(spreads) > 1 and spreads[0] > _STANDING_OUT * spreads[1:].max():
        raise ValueError(
            "The rewards of the episodes' last rows stand out from all others, but nothing says whether an episode "
            "ends there or was cut off, so they cannot be learned from. Name a column that is true where an episode "
            "has ended with terminated=, or the columns of what followed with next_observation=."
        )
