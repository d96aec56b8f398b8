"""Measure a saved model's return."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

from sb3_softrl.experiments.config.environments import close_env, is_evaluated_deterministically
from sb3_softrl.experiments.errors import blame, check_count, printable
from sb3_softrl.experiments.runs.episodes import play, play_at_random
from sb3_softrl.experiments.runs.hardware import limited_threads
from sb3_softrl.experiments.runs.restoring import find_model, restore
from sb3_softrl.experiments.runs.verdict import format_return, is_rising, trend
from sb3_softrl.experiments.runs.video import check_video, filming

_KINDS = {"sum": "summed over an episode", "last": "at its last step"}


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
    :param info: For each number in the env's ``info``, the mean of an episode's ``"sum"`` and of its ``"last"`` value.
    :param random_mean: The mean return of random actions, over as many episodes.
    :param rising: Whether the return in training was still rising when the run ended. None if that is not known.
    :param limits: The model's, for the sums in ``info``.
    """

    model: Path
    env: str
    timesteps: int
    deterministic: bool
    seed: int
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    info: dict[str, dict[str, float]] = field(default_factory=dict)
    random_mean: float | None = None
    rising: bool | None = None
    limits: dict[str, float] = field(default_factory=dict)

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
            "info": self.info,
            "random_mean": self.random_mean,
            "rising": self.rising,
            "limits": self.limits,
        }

    def __str__(self) -> str:
        interval = self.confidence_interval
        spread = "1 episode" if interval is None else "95% CI {} to {}, ".format(*map(format_return, interval))
        count = "" if interval is None else f"{len(self.returns)} episodes"
        actions = "deterministic" if self.deterministic else "sampled"
        lines = [f"{self.env}: mean return {format_return(self.mean)} ({spread}{count}, {actions} actions)"]
        lines += [] if self.random_mean is None else [f"Random actions earn {format_return(self.random_mean)}."]
        lines += [] if self.rising is None else [trend(self.rising)]
        for key, own in self.info.items():
            means = (f"{format_return(mean)} {_KINDS[kind]}" for kind, mean in own.items())
            lines.append(
                f"info[{key!r}]: {', '.join(means)}" + (f"; limit {self.limits[key]:g}" if key in self.limits else "")
            )
        return "\n".join(map(printable, lines))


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
    baseline: bool = True,
) -> Evaluation:
    """
    Play episodes with the model and env that :func:`load_run` gives, and that its arguments describe.

    :param path: A run folder, ours or rl_zoo3's, or a model's zip.
    :param episodes: How many episodes to play.
    :param deterministic: False samples the actions. None does so under limits, and in Atari and MiniGrid.
    :param seed: The seed of the env and of the sampling.
    :param video: A ``.mp4``, ``.webm`` or ``.gif`` file that receives all the episodes.
    :param num_threads: Threads for PyTorch and BLAS; -1 leaves them alone.
    :param baseline: Also play as many episodes with random actions.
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
        limits = getattr(model, "limits", None) or {}
        if deterministic is None:
            deterministic = is_evaluated_deterministically(spec, limits)
        model.set_random_seed(seed)
        if model.use_sde:  # its noise was drawn before the seed was set
            model.policy.reset_noise()  # type: ignore[operator]
        add_frame = resources.enter_context(filming(venv, film)) if film else None
        with blame(spec.id, gym.error.DependencyNotInstalled):
            returns, lengths, info = play(model, venv, episodes, deterministic, add_frame)
        venv.seed(seed)
        at_random = play_at_random(venv, episodes, seed) if baseline else None
    rising = is_rising(saved.path.parent) if baseline and Path(path).expanduser().is_dir() else None
    return Evaluation(
        saved.path,
        spec.id,
        int(model.num_timesteps),
        deterministic,
        seed,
        tuple(returns),
        tuple(lengths),
        info,
        at_random and float(np.mean(at_random.returns)),
        rising,
        limits,
    )
