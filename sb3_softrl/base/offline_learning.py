"""What holds Q-learning to a dataset, and what says that it has not held."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.priors import ModelPrior, Prior
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.base.fitting import inputs_of
from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.common.observations import select_rows
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of, columns_of

# The share of logged actions that the prior may come to forbid, and the most that its cutoff can be.
_RARE, _HIGHEST_CUTOFF = 0.02, 0.3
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


def check_result(agent: QAgent, data: Dataset, gamma: float) -> None:
    """Warn of the two signs that Q has been trusted where no step speaks for it."""
    observations, masks = _states(agent, data, np.random.default_rng(0).integers(len(data), size=_CHECKED_STEPS))
    layout, log_prior = agent.layout, agent.log_prior(observations, masks)
    q, temperature = agent.outputs("q", observations).astype(np.float64), agent.temperature
    advice = (
        "Raise the temperature" if isinstance(agent.prior, ModelPrior) else "Pass as prior a model that has imitated it"
    )
    unlogged = (
        np.bincount(layout.columns(codes_of(agent.action_space, data.actions)).ravel(), minlength=q.shape[1]) == 0
    )
    if (share := layout.policy(q, temperature, log_prior)[:, unlogged].sum(axis=1).clip(max=1).mean()) > 0.01:
        message = f"{share:.0%} of the policy's actions are ones that the dataset never has. {advice}."
        warnings.warn(message, LearningWarning, stacklevel=3)
    rewards: Any = data.rewards
    horizon = 1 / (1 - gamma) if gamma < 1 else data.episode_lengths.max()
    most = (
        max(rewards.max(), 0) + temperature * Prior(layout.parts).max_entropy(agent.action_space)
    ) * horizon + 0.1 * np.abs(rewards).mean() * horizon
    if (value := layout.values(q, temperature, log_prior).mean()) > most > 0:
        message = f"The values have grown to {value:.3g}, more than any rewards of the dataset add up to: the fit has "
        message += "diverged. Pass policy_kwargs=dict(activation_fn=nn.Tanh), whose values level off where the dataset "
        message += f"has few steps. {advice}, or lower gamma, if that is not enough."
        warnings.warn(message, LearningWarning, stacklevel=3)
