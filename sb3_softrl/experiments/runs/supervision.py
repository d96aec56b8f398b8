"""The callback that watches over a run: progress bar, evaluations, checkpoints and stop signals."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization
from tqdm import tqdm

from sb3_softrl.common.info import excess_over, record_all
from sb3_softrl.experiments.errors import ExperimentError, describe
from sb3_softrl.experiments.runs.checkpoints import save_checkpoint, save_checkpoint_buffer, save_final
from sb3_softrl.experiments.runs.episodes import play, play_at_random
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.logs import append_evaluation
from sb3_softrl.experiments.runs.model_files import BEST, CHECKPOINT, read_state, save_model
from sb3_softrl.experiments.runs.stopping import StopRequest
from sb3_softrl.experiments.runs.trust import resume_command
from sb3_softrl.experiments.runs.verdict import RANDOM

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 600.0
# How long a stop signal waits for the rollout under way, whose steps would otherwise teach nothing, and for an update.
GRACE_SECONDS = 2.0
UPDATE_SECONDS = 20.0


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP stopped training, after a checkpoint was written. ``run`` can be resumed."""

    def __init__(self, run: Run, signal_number: int, timesteps: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name} at step {timesteps:,}")
        self.run = run
        self.signal_number = signal_number


class Dismissed(ExperimentError):
    """A run is not worth finishing, nor a checkpoint."""


@dataclass(frozen=True)
class Referee:
    """
    Has the say in a run's evaluations.

    :param deterministic: Whether they take the most likely action.
    :param judge: Called after each is logged. It may raise :class:`Dismissed`.
    """

    deterministic: bool
    judge: Callable[[], None] = lambda: None


class _EvaluationAbandoned(BaseException):
    """Like an interrupt, it is no error."""


def _next_multiple(step: int, interval: int) -> float:
    return (step // interval + 1) * interval if interval > 0 else math.inf


class Supervisor(BaseCallback):
    """
    One callback does all four jobs, so that a step on which none is due costs three comparisons.

    :param wall_time: Seconds of training in the earlier parts of a resumed run.
    """

    softrl_passive = True

    def __init__(self, run: Run, eval_env: VecEnv | None, referee: Referee, bar: tqdm, wall_time: float) -> None:
        super().__init__()
        self._run, self._eval_env, self._referee, self._bar = run, eval_env, referee, bar
        #: Whether the env was reset and training has begun.
        self.started = False
        self.stop = StopRequest(self.interruption, self._is_busy, self._save_hung_run)
        self._updating = self._saving = False
        self._clock_origin = time.monotonic() - wall_time
        best = read_state(run.path / BEST) if (run.path / BEST).exists() else None
        self._best = (-best.get("excess", 0.0), best.get("mean_return", -math.inf)) if best else (-math.inf, -math.inf)

    @property
    def wall_time(self) -> float:
        """Seconds spent training, without the evaluations."""
        return time.monotonic() - self._clock_origin

    def finish(self) -> None:
        with self._uninterrupted():
            save_final(self.model, self._run, self.wall_time)

    def rescue(self) -> str:
        """Whatever has stopped training, save what is new since the last checkpoint. Return where the model is."""
        if self._run.finished:
            return f"The final model is in {self._run.model_path}."
        if self.started and self._has_news():
            try:
                self._checkpoint()
            except Exception as error:
                logger.warning("No new checkpoint was written: %s", describe(error))
        if not (path := self._run.path / CHECKPOINT).exists():
            return ""
        return f"The model of step {self._checkpoint_step:,} is in {path}." if self.started else f"{path} is unchanged."

    def _has_news(self) -> bool:
        """A run that fails before it has learned anything saves nothing, so a sweep may still correct its config."""
        step = self.model.num_timesteps if self.stop.number else self._rollout_start
        return step > self._checkpoint_step or self.model._n_updates != self._updates_saved

    def interruption(self) -> TrainingInterrupted:
        step = self.model.num_timesteps if hasattr(self, "model") else 0
        return TrainingInterrupted(self._run, self.stop.number, step)

    def _is_busy(self) -> bool:
        return self._saving or (self._updating and self.stop.age < UPDATE_SECONDS)

    def _save_hung_run(self) -> None:
        command = resume_command(self._run)
        logger.warning("The env does not respond. %s To go on: %s", self.rescue(), command)

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        self._saving, self.stop.shielded, self._updating = True, True, False
        try:
            yield
        finally:
            self._saving = self.stop.shielded = False

    def _on_training_start(self) -> None:
        step, options = self.model.num_timesteps, self._run.options
        self._next_evaluation = _next_multiple(step, options.eval_freq)
        self._next_copy = _next_multiple(step, options.save_freq)
        self._rollout_start = self._checkpoint_step = step
        self._updates_saved, self._evaluated_at = self.model._n_updates, -1
        self._checkpoint_time = self._next_redraw = time.monotonic()
        self.started = True

    def _on_rollout_start(self) -> None:
        """Checkpoints are taken here, where the model has learned from every step that it has counted."""
        step = self.model.num_timesteps
        # Save now if one more rollout like the last would put more than an interval at risk.
        at_risk = (step - self._checkpoint_step) + (step - self._rollout_start)
        self._rollout_start, self._updating = step, False
        if self.stop.number:
            raise self.interruption()
        if 0 < self._run.options.save_freq < at_risk or time.monotonic() - self._checkpoint_time > CHECKPOINT_SECONDS:
            self._checkpoint()

    def _on_rollout_end(self) -> None:
        self._updating = True

    def _on_step(self) -> bool:
        step = self.num_timesteps
        if step >= self._next_copy:
            self._next_copy = _next_multiple(step, self._run.options.save_freq)
            save_model(self.model, self._run, self._run.path / f"rl_model_{step}_steps.zip")
        if step >= self._next_evaluation:
            self._next_evaluation = _next_multiple(step, self._run.options.eval_freq)
            # The last one waits for the last update.
            if self._eval_env is not None and step < self._run.config["n_timesteps"]:
                self._evaluate(self._eval_env)
        if (now := time.monotonic()) >= self._next_redraw:
            self._next_redraw = now + 0.1
            self._redraw()
            if self.stop.age >= GRACE_SECONDS:
                raise self.interruption()
        return True

    def _on_training_end(self) -> None:
        self._rollout_start, self._updating = self.model.num_timesteps, False
        self._redraw()
        if self._eval_env is not None and self._evaluated_at != self.model.num_timesteps:
            self._evaluate(self._eval_env)
        if self._eval_env is not None:
            self._play_at_random(self._eval_env)
        if (mean_return := self._recent_return()) is not None:
            self.logger.record("rollout/ep_rew_mean", mean_return)
        self.logger.dump(self.model.num_timesteps)

    @property
    def _limits(self) -> dict[str, float]:
        return getattr(self.model, "limits", None) or {}

    def _recent_return(self) -> float | None:
        episodes = self.model.ep_info_buffer
        return float(np.mean([episode["r"] for episode in episodes])) if episodes else None

    def _redraw(self) -> None:
        if not self._bar.disable:
            if (mean_return := self._recent_return()) is not None:
                self._bar.set_postfix_str(f"return {mean_return:,.1f}", refresh=False)
            self._bar.update(min(self.model.num_timesteps, self._bar.total) - self._bar.n)

    def _checkpoint(self) -> None:
        with self._uninterrupted():
            save_checkpoint(self.model, self._run, self.wall_time)
            self._checkpoint_step, self._updates_saved = self.model.num_timesteps, self.model._n_updates
            self.stop.shielded = False
            save_checkpoint_buffer(self.model, self._run)
        self._checkpoint_time = time.monotonic()

    def _play_at_random(self, env: VecEnv) -> None:
        started, episodes = time.monotonic(), self._run.options.eval_episodes
        with suppress(_EvaluationAbandoned):
            if played := play_at_random(env, episodes, self._run.seed, self._abandon_if_overdue):
                self.logger.record(RANDOM, float(np.mean(played.returns)))
                costs = {key: played.info[key]["sum"] for key in self._limits if key in played.info}
                record_all(self.logger, {f"eval/random_{key}": cost for key, cost in costs.items()})
        self._clock_origin += time.monotonic() - started

    def _abandon_if_overdue(self) -> None:
        if self.stop.age >= GRACE_SECONDS:
            raise _EvaluationAbandoned

    def _evaluate(self, env: VecEnv) -> None:
        started, step = time.monotonic(), self.model.num_timesteps
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, env)
        with suppress(_EvaluationAbandoned):
            episodes = self._run.options.eval_episodes
            returns, lengths, info = play(
                self.model, env, episodes, self._referee.deterministic, self._abandon_if_overdue
            )
            self._evaluated_at = step
            append_evaluation(self._run.path, step, returns, lengths)
            mean_return = float(np.mean(returns))
            self.logger.record("eval/mean_reward", mean_return)
            self.logger.record("eval/mean_ep_length", float(np.mean(lengths)))
            figures = {f"eval/{key}_{kind}": mean for key, own in info.items() for kind, mean in own.items()}
            record_all(self.logger, figures)
            excess = excess_over(self._limits, info)
            if (-excess, mean_return) > self._best:
                self._best = -excess, mean_return
                save_model(self.model, self._run, self._run.path / BEST, mean_return=mean_return, excess=excess)
            self._referee.judge()
        self._clock_origin += time.monotonic() - started
