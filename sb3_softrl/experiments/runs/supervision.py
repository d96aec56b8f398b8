"""The callback that watches over a run: progress bar, evaluations, checkpoints and stop signals."""

import errno
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization
from tqdm import tqdm

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.experiments.runs.checkpoints import save_checkpoint
from sb3_softrl.experiments.runs.episodes import play
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.logs import append_evaluation
from sb3_softrl.experiments.runs.model_files import BEST, CHECKPOINT, read_state, save_model
from sb3_softrl.experiments.termination import handling, termination_signals

CHECKPOINT_SECONDS = 600.0
# How long a stop signal waits for the rollout under way, whose steps would otherwise teach nothing.
GRACE_SECONDS = 2.0


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP stopped training, after a checkpoint was written. ``run`` can be resumed."""

    def __init__(self, run: Run, signal_number: int, timesteps: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name} at step {timesteps:,}")
        self.run = run
        self.signal_number = signal_number


class _EvaluationAbandoned(Exception):
    pass


def _next_multiple(step: int, interval: int) -> float:
    return (step // interval + 1) * interval if interval > 0 else math.inf


class Supervisor(BaseCallback):
    """
    One callback does all four jobs, so that a step on which none is due costs three comparisons.

    :param wall_time: Seconds of training in the earlier parts of a resumed run.
    """

    softrl_passive = True

    def __init__(self, run: Run, eval_env: VecEnv | None, deterministic: bool, bar: tqdm, wall_time: float) -> None:
        super().__init__()
        self._run, self._eval_env, self._deterministic, self._bar = run, eval_env, deterministic, bar
        #: Whether the env was reset and training has begun.
        self.started = False
        self._signal: int | None = None
        self._stop_deadline = math.inf
        self._clock_origin = time.monotonic() - wall_time
        best = read_state(run.path / BEST) if (run.path / BEST).exists() else None
        self._best = best["mean_return"] if best else -math.inf

    @property
    def wall_time(self) -> float:
        """Seconds spent training, without the evaluations."""
        return time.monotonic() - self._clock_origin

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn SIGINT, SIGTERM and SIGHUP into a request to stop. A second Ctrl-C stops at once."""

        def request_stop(number: int, frame: Any) -> None:
            if self._signal is None:
                self._signal, self._stop_deadline = number, time.monotonic() + GRACE_SECONDS
            elif number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt

        with handling([signal.SIGINT, *termination_signals()], request_stop):
            try:
                yield
            except OSError as error:
                if error.errno != errno.EIO or self._signal is None or not self.started:
                    raise
                self._stop(self._signal)  # something printed to the terminal that has just hung up

    def rescue(self) -> str:
        """After an error, save what was learned since the last checkpoint. Return a sentence on what is kept."""
        if self._rollout_start > self._checkpoint_step:
            with suppress(NonFiniteError):  # the weights are spoilt, and the last checkpoint stays
                self._checkpoint()
        path = self._run.path / CHECKPOINT
        return f" The model of step {self._checkpoint_step:,} is in {path}." if path.exists() else ""

    def _on_training_start(self) -> None:
        self.started = True
        step = self.model.num_timesteps
        self._next_evaluation = _next_multiple(step, self._run.args["eval_freq"])
        self._next_copy = _next_multiple(step, self._run.args["save_freq"])
        self._rollout_start = self._checkpoint_step = step
        self._evaluated_at = -1
        self._checkpoint_time = self._next_redraw = time.monotonic()

    def _on_rollout_start(self) -> None:
        """Checkpoints are taken here, where the model has learned from every step that it has counted."""
        step = self.model.num_timesteps
        # Save now if one more rollout like the last would put more than an interval at risk.
        at_risk = (step - self._checkpoint_step) + (step - self._rollout_start)
        self._rollout_start = step
        if self._signal is not None:
            self._stop(self._signal)
        if 0 < self._run.args["save_freq"] < at_risk or time.monotonic() - self._checkpoint_time > CHECKPOINT_SECONDS:
            self._checkpoint()

    def _on_step(self) -> bool:
        step = self.num_timesteps
        if step >= self._next_copy:
            self._next_copy = _next_multiple(step, self._run.args["save_freq"])
            save_model(self.model, self._run, self._run.path / f"rl_model_{step}_steps.zip")
        if step >= self._next_evaluation:
            self._next_evaluation = _next_multiple(step, self._run.args["eval_freq"])
            # The last one waits for the last update.
            if self._eval_env is not None and step < self._run.config["n_timesteps"]:
                self._evaluate(self._eval_env)
        if (now := time.monotonic()) >= self._next_redraw:
            self._next_redraw = now + 0.1
            self._redraw()
            if self._signal is not None and now >= self._stop_deadline:
                self._stop(self._signal)
        return True

    def _on_training_end(self) -> None:
        self._redraw()
        if self._eval_env is not None and self._evaluated_at != self.model.num_timesteps:
            self._evaluate(self._eval_env)
        if (mean_return := self._recent_return()) is not None:
            self.logger.record("rollout/ep_rew_mean", mean_return)
        self.logger.dump(self.model.num_timesteps)

    def _recent_return(self) -> float | None:
        episodes = self.model.ep_info_buffer
        return float(np.mean([episode["r"] for episode in episodes])) if episodes else None

    def _redraw(self) -> None:
        if not self._bar.disable:
            if (mean_return := self._recent_return()) is not None:
                self._bar.set_postfix_str(f"return {mean_return:,.1f}", refresh=False)
            self._bar.update(min(self.model.num_timesteps, self._bar.total) - self._bar.n)

    def _checkpoint(self) -> None:
        save_checkpoint(self.model, self._run, self.wall_time)
        self._checkpoint_step, self._checkpoint_time = self.model.num_timesteps, time.monotonic()

    def _stop(self, number: int) -> None:
        self._checkpoint()
        raise TrainingInterrupted(self._run, number, self.model.num_timesteps)

    def _abandon_if_overdue(self) -> None:
        if time.monotonic() >= self._stop_deadline:
            raise _EvaluationAbandoned

    def _evaluate(self, env: VecEnv) -> None:
        started, step = time.monotonic(), self.model.num_timesteps
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, env)
        with suppress(_EvaluationAbandoned):
            episodes = self._run.args["eval_episodes"]
            returns, lengths = play(self.model, env, episodes, self._deterministic, self._abandon_if_overdue)
            self._evaluated_at = step
            append_evaluation(self._run.path, step, returns, lengths)
            mean_return = float(np.mean(returns))
            self.logger.record("eval/mean_reward", mean_return)
            self.logger.record("eval/mean_ep_length", float(np.mean(lengths)))
            if mean_return > self._best:
                self._best = mean_return
                save_model(self.model, self._run, self._run.path / BEST, mean_return=mean_return)
        self._clock_origin += time.monotonic() - started
