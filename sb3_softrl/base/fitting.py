"""What surrounds a fit to a dataset. Its gradient steps count as timesteps, so schedules and callbacks work."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import DummyVecEnv
from tqdm import tqdm

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.masks import has_mask
from sb3_softrl.common.arguments import integer
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations, select_rows
from sb3_softrl.common.vec_normalize import normalized, observation_moments
from sb3_softrl.data.logged import SpacesOf, check_fit, check_table, in_layout_of, table_of
from sb3_softrl.datasets.dataset import Dataset

# The normaliser measures at most this many steps.
_MEASURED = 10_000
_LOGS = 100


class Fit:
    """Counts the steps, and tells the callback and the progress bar of them."""

    def __init__(self, model: Any, callback: BaseCallback, bar: tqdm) -> None:
        self._model, self._callback, self._bar = model, callback, bar
        self._stopped = False

    def claim(self, n_steps: int) -> int:
        """How many of these gradient steps to take now: fewer at the budget's end, and 0 once a callback says stop."""
        model, callback = self._model, self._callback
        n_steps = min(n_steps, model._total_timesteps - model.num_timesteps)
        if self._stopped or not n_steps:
            return 0
        callback.on_rollout_start()
        for taken in range(n_steps):
            model.num_timesteps += 1
            if not callback.on_step():
                self._stopped, n_steps = True, taken + 1
                break
        callback.on_rollout_end()
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        self._bar.update(n_steps)
        return n_steps

    def log_at_intervals(self, shown: str, n_steps: int) -> None:
        """After ``n_steps`` steps: log if they have passed another hundredth of the budget."""
        done, total = self._model.num_timesteps, self._model._total_timesteps
        if done * _LOGS // total > (done - n_steps) * _LOGS // total:
            self.log(shown)

    def log(self, shown: str, value: float | None = None, n_updates: int = 0) -> None:
        logger, model = self._model.logger, self._model
        model._n_updates += n_updates
        if value is not None:
            logger.record(shown, value)
        self._bar.set_postfix_str(f"{shown.partition('/')[2]} {logger.name_to_value[shown]:.4g}", refresh=False)
        logger.record("time/time_elapsed", (time.time_ns() - model.start_time) // 10**9, exclude="tensorboard")
        logger.record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
        logger.dump(model.num_timesteps)


@contextmanager
def fitting(
    model: Any,
    data: Dataset,
    rewards: np.ndarray | None,
    gradient_steps: int,
    callback: MaybeCallback,
    reset_num_timesteps: bool,
    progress_bar: bool | None,
) -> Iterator[Fit]:
    """``rewards`` are those that the normaliser should prepare for, if any are known."""
    gradient_steps = integer(0)("gradient_steps", gradient_steps)
    model._check_tensorboard()
    check_fit(model, data)
    check_table(model.prior, data, "prior")
    model._table = model._table or table_of(data)
    model.start_time = time.time_ns()
    model.num_timesteps *= not reset_num_timesteps
    model._total_timesteps = model.num_timesteps + gradient_steps
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    if not model._custom_logger:
        name = type(model).__name__
        model._logger = configure_logger(model.verbose, model.tensorboard_log, name, reset_num_timesteps)
    model._trained_with_masks |= data.masks is not None and not has_mask(model.observation_space)
    env = model.env
    shown = sys.stderr.isatty() if progress_bar is None else progress_bar
    try:
        model.env = env or DummyVecEnv([lambda: SpacesOf(model)])  # SB3's callbacks insist on one.
        with model._random.installed(), tqdm(total=gradient_steps, unit="step", disable=not shown) as bar:
            _measure(model, data, rewards)
            callbacks = model._init_callback(callback)
            callbacks.on_training_start({"total_timesteps": model._total_timesteps}, {})
            yield Fit(model, callbacks, bar)
            callbacks.on_training_end()
    except NonFiniteError as error:
        raise NonFiniteError(
            f"{error} at gradient step {model.num_timesteps}. Training stopped before this reached the weights."
        ) from None
    finally:
        model.env = env


def inputs_of(agent: Agent, observations: Observations) -> Observations:
    """A dataset's observations as an agent's networks take them."""
    return normalized(agent.vec_normalizer, in_layout_of(agent.observation_space, observations))


def _measure(model: Any, data: Dataset, rewards: np.ndarray | None) -> None:
    """Show the dataset's units to a new ``VecNormalize``, and to the normaliser."""
    if len(data) > _MEASURED:
        rows = np.random.default_rng(0).integers(len(data), size=_MEASURED)
    else:
        rows = np.arange(len(data))
    observations = in_layout_of(model.observation_space, select_rows(data.observations, rows))
    if (normalizer := model.get_vec_normalize_env()) is not None and normalizer.training:
        for key, moments in observation_moments(normalizer).items():
            if moments.count < 1:
                moments.update(observations[key] if key else observations)
    model._begin_training()
    agent = model.get_agent()
    if model.num_timesteps and not agent.normalizer.new:  # The fit is being resumed.
        return
    model._measure_features(normalized(agent.vec_normalizer, observations))
    if rewards is not None:
        terminated = np.zeros(len(data), bool)
        terminated[np.cumsum(data.episode_lengths) - 1] = data.terminated
        model._measure_rewards(rewards[rows], terminated[rows])
    agent.normalizer.new &= not model.autoscale  # However small the dataset is, it is all that there is.
