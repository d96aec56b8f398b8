"""Q-learning from a dataset alone."""

import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.agent.layers import last_layer
from sb3_softrl.agent.priors import ModelPrior, Prior
from sb3_softrl.base.fitting import Fit, inputs_of
from sb3_softrl.common.errors import LearningWarning, require_finite
from sb3_softrl.common.observations import select_rows
from sb3_softrl.data.logged import as_buffer
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of, columns_of

# Each update of the target network carries the rewards one step further, so a fit has at least this many.
_FEWEST_BACKUPS = 200
# The share of logged actions that the prior may come to forbid, and the most that its cutoff can be.
_RARE, _HIGHEST_CUTOFF = 0.02, 0.3
# The level is fitted on this many steps, except in this last share of a fit, where their noise would stay in it.
_LEVEL_STEPS, _SETTLING = 1024, 0.2
_LOGS, _LONGEST_CALL, _CHECKED_STEPS = 100, 50, 4096


def hold_to_logs(model: Any, data: Dataset) -> None:
    """A network never gives an action exactly no probability, and a Q-value that no step corrects can be anything.

    So a model as the prior forbids what it finds less likely, beside its likeliest action, than nearly all the logged
    actions. In Discrete states, whose actions can be told apart exactly, it is half as likely as any.
    """
    if not isinstance(model._prior, ModelPrior):
        return
    model._prior.cutoff, exact = 0.0, isinstance(data.observation_space, spaces.Discrete)
    rows = np.arange(0, len(data), 1 if exact else max(len(data) // _CHECKED_STEPS // 4, 1))
    gaps = []
    for piece in np.array_split(rows, -(-len(rows) // _CHECKED_STEPS)):
        log_prior = model._prior.log_probs(*_states(model, data, piece))
        if len(model._prior.parts) == 1:
            columns = model._layout.columns(codes_of(model.action_space, data.actions[piece]))[:, None]
        else:
            columns = columns_of(model.action_space, data.actions[piece])
        gaps.append(np.exp(np.take_along_axis(model._prior.gaps(log_prior), columns, axis=1).min(axis=1)))
    lowest = np.concatenate(gaps).min() / 2 if exact else np.quantile(np.concatenate(gaps), _RARE)
    model._prior_cutoff = model._prior.cutoff = min(float(lowest), _HIGHEST_CUTOFF)


def _states(model: Any, data: Dataset, rows: np.ndarray) -> tuple[Any, Any]:
    return inputs_of(model, select_rows(data.observations, rows)), None if data.masks is None else data.masks[rows]


def learn_offline(model: Any, data: Dataset, fit: Fit, regresses: bool) -> None:
    """Call ``train`` while the dataset stands in for the replay buffer. ``regresses`` is for the squared error."""
    own, model.replay_buffer = model.replay_buffer, as_buffer(model, data)
    try:
        total = model._total_timesteps
        model._offline_interval = interval = min(model.target_update_interval, max(total // _FEWEST_BACKUPS, 1))
        while n_steps := fit.claim(min(_LONGEST_CALL, interval - model._n_calls % interval)):
            model.train(gradient_steps=n_steps, batch_size=model.batch_size)
            if regresses and model._n_calls % interval == 0 and model._current_progress_remaining > _SETTLING:
                _fit_level(model)
            if model.num_timesteps * _LOGS // total > (model.num_timesteps - n_steps) * _LOGS // total:
                fit.log("train/loss")
    finally:
        model.replay_buffer, model._offline_interval = own, None


@th.no_grad()
def _fit_level(model: Any) -> None:
    """Move the last layer's bias by the mean error against the new targets, which is its least-squares step.

    Gradient steps would build the values' common level in the hidden layers. Their noise then grows with it, the soft
    maximum turns noise into a higher level, and with no new steps to correct it that can go on without bound.
    """
    steps = model._sample(_LEVEL_STEPS)
    q = model._layout.taken(model._engine.q_values(steps.observations), steps.actions[:_LEVEL_STEPS])
    require_finite("mean error", error := float((model._targets(steps, _LEVEL_STEPS) - q).mean()))
    for layer in last_layer(model.q_net):
        layer.bias.add_(error / model._value_terms)


def check_result(model: Any, data: Dataset) -> None:
    """Warn of the two signs that Q has been trusted where no step speaks for it."""
    observations, masks = _states(model, data, np.random.default_rng(0).integers(len(data), size=_CHECKED_STEPS))
    layout, log_prior = model._layout, model._log_prior(observations, masks)
    q, temperature = model._refresh().q_values(observations).astype(np.float64), model._network_temperature
    advice = (
        "Raise the temperature"
        if isinstance(model._prior, ModelPrior)
        else "Pass as prior a model that has imitated it"
    )
    unlogged = (
        np.bincount(layout.columns(codes_of(model.action_space, data.actions)).ravel(), minlength=q.shape[1]) == 0
    )
    if (share := layout.policy(q, temperature, log_prior)[:, unlogged].sum(axis=1).clip(max=1).mean()) > 0.01:
        message = f"{share:.0%} of the policy's actions are ones that the dataset never has. {advice}."
        warnings.warn(message, LearningWarning, stacklevel=3)
    rewards: Any = data.rewards
    horizon = 1 / (1 - model.gamma) if model.gamma < 1 else data.episode_lengths.max()
    most = (
        max(rewards.max(), 0) + temperature * Prior(layout.parts).max_entropy(model.action_space)
    ) * horizon + 0.1 * np.abs(rewards).mean() * horizon
    if (value := layout.values(q, temperature, log_prior).mean()) > most > 0:
        message = f"The values have grown to {value:.3g}, more than any rewards of the dataset add up to: the fit has "
        message += "diverged. Pass policy_kwargs=dict(activation_fn=nn.Tanh), whose values level off where the dataset "
        message += f"has few steps. {advice}, or lower gamma, if that is not enough."
        warnings.warn(message, LearningWarning, stacklevel=3)
