"""Measure a saved model's return."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

from sb3_softrl.experiments.config.environments import close_env, is_evaluated_deterministically
from sb3_softrl.experiments.errors import blame, check_count
from sb3_softrl.experiments.runs.episodes import play
from sb3_softrl.experiments.runs.hardware import limited_threads
from sb3_softrl.experiments.runs.restoring import find_model, restore
from sb3_softrl.experiments.runs.video import check_video, filming


def format_return(value: float) -> str:
    """With two decimals, or more where the env's units are small."""
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"


@dataclass(frozen=True)
class Evaluation:
    """
    The episodes that one model played.

    :param model: The model's file.
    :param env: The env's id.
    :param timesteps: How many steps the model was trained for.
    :param deterministic: Whether it took the most likely action, and did not sample.
    :param seed: The seed of the env and of the sampling.
    :param returns: Each episode's undiscounted return, in the env's own units.
    :param lengths: Each episode's length.
    """

    model: Path
    env: str
    timesteps: int
    deterministic: bool
    seed: int
    returns: tuple[float, ...]
    lengths: tuple[int, ...]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return of this one model. None after a single episode."""
        if len(self.returns) < 2:
            return None
        margin = float(stats.t.ppf(0.975, len(self.returns) - 1) * stats.sem(self.returns))
        return self.mean - margin, self.mean + margin

    def to_dict(self) -> dict[str, Any]:
        """Return what ``softrl evaluate --json`` prints."""
        return {
            "model": str(self.model),
            "env": self.env,
            "timesteps": self.timesteps,
            "deterministic": self.deterministic,
            "seed": self.seed,
            "episodes": len(self.returns),
            "mean": self.mean,
            "confidence_interval": None if self.confidence_interval is None else list(self.confidence_interval),
            "returns": list(self.returns),
            "lengths": list(self.lengths),
        }

    def __str__(self) -> str:
        interval = self.confidence_interval
        spread = "1 episode" if interval is None else "95% CI {} to {}, ".format(*map(format_return, interval))
        count = "" if interval is None else f"{len(self.returns)} episodes"
        actions = "deterministic" if self.deterministic else "sampled"
        return f"{self.env}: mean return {format_return(self.mean)} ({spread}{count}, {actions} actions)"


def evaluate(
    path: str | os.PathLike[str],
    *,
    episodes: int = 10,
    best: bool = False,
    deterministic: bool | None = None,
    seed: int = 0,
    safe: bool = True,
    video: str | os.PathLike[str] | None = None,
    algo: str | None = None,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    device: str = "auto",
    num_threads: int = -1,
) -> Evaluation:
    """
    Play episodes with the model and env that :func:`load_run` gives, and that its arguments describe.

    :param path: A run folder, ours or rl_zoo3's, or a model's zip.
    :param episodes: How many episodes to play.
    :param deterministic: False samples the actions. None does so for Atari and MiniGrid only, as the zoo does.
    :param seed: The seed of the env and of the sampling.
    :param video: A ``.mp4``, ``.webm`` or ``.gif`` file that receives all the episodes.
    :param num_threads: Threads for PyTorch and BLAS; -1 leaves them alone.
    :raises FloatingPointError: If an episode's return is NaN or infinite.
    """
    check_count("episodes", episodes, most=10**9)
    check_count("seed", seed, least=0, most=2**32 - 1)
    film = None if video is None else Path(video).expanduser()
    if film:
        check_video(film)
        env_kwargs = {**(env_kwargs or {}), "render_mode": "rgb_array"}
    saved = find_model(path, best)
    with limited_threads(num_threads), ExitStack() as resources:
        model, venv, spec = restore(
            saved,
            algo=algo,
            env=env,
            env_kwargs=env_kwargs,
            gym_packages=gym_packages,
            seed=seed,
            device=device,
            safe=safe,
        )
        resources.callback(close_env, venv)
        if deterministic is None:
            deterministic = is_evaluated_deterministically(spec)
        model.set_random_seed(seed)
        if model.use_sde:  # its noise was drawn before the seed was set
            model.policy.reset_noise()  # type: ignore[operator]
        add_frame = resources.enter_context(filming(venv, film)) if film else None
        with blame(spec.id, gym.error.DependencyNotInstalled):
            returns, lengths = play(model, venv, episodes, deterministic, add_frame)
    return Evaluation(
        saved.path, spec.id, int(model.num_timesteps), deterministic, seed, tuple(returns), tuple(lengths)
    )
