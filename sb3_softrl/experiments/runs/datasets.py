"""Play a saved model into a dataset, and estimate its return from one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_softrl.algorithms.kl_ppo import imitation_of
from sb3_softrl.common.vec_normalize import detached_normalizer
from sb3_softrl.data import playing
from sb3_softrl.experiments.config.environments import close_env
from sb3_softrl.experiments.errors import ExperimentError, blame, blame_setting, check_count
from sb3_softrl.experiments.runs.hardware import check_device, limited_threads
from sb3_softrl.experiments.runs.logged import read_dataset
from sb3_softrl.experiments.runs.model_files import read_config, read_state
from sb3_softrl.experiments.runs.options import PathLike
from sb3_softrl.experiments.runs.restoring import find_model, load_model, restore, with_algo
from sb3_softrl.offline.evaluation import OfflineEstimate, evaluate_offline

logger = logging.getLogger(__name__)


def collect(
    path: PathLike,
    output: PathLike,
    *,
    episodes: int = 100,
    best: bool = False,
    deterministic: bool = False,
    seed: int = 0,
    algo: str | None = None,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    device: str = "auto",
    progress: bool = False,
    safe: bool = True,
) -> Path:
    """
    Write a ``Dataset`` of episodes, with the model and env that :func:`load_run` gives and that its arguments describe.

    :param path: A run folder, ours or rl_zoo3's, or a model's zip.
    :param output: The file to write. It ends in ``.npz``.
    :param episodes: How many episodes to play.
    :param deterministic: Take the most likely action. Another policy can then hardly be judged from the dataset.
    :param seed: The seed of the env and of the sampling.
    :param progress: Show a progress bar.
    :return: The file that was written.
    """
    check_count("episodes", episodes, most=10**9)
    check_count("seed", seed, least=0, most=2**32 - 1)
    if (target := Path(output).expanduser()).suffix.lower() != ".npz" or target.is_dir():
        raise ExperimentError(f"-o must name a .npz file, got {output}")
    of_env = {"env": env, "env_kwargs": env_kwargs, "gym_packages": gym_packages}
    model, venv, spec = restore(find_model(path, best), algo=algo, seed=seed, device=device, safe=safe, **of_env)  # type: ignore[arg-type]
    try:
        model.set_random_seed(seed)
        with blame_setting(spec.id, ValueError, TypeError):
            data = playing.collect(model, venv, episodes, deterministic, seed, progress)
    finally:
        close_env(venv)
    data.save(target)
    for line in str(data).splitlines():
        logger.info("%s", line)
    return target


def estimate(
    path: PathLike,
    data: PathLike,
    *,
    columns: dict[str, Any] | None = None,
    method: str = "doubly_robust",
    gamma: float | None = None,
    best: bool = False,
    deterministic: bool = False,
    seed: int = 0,
    safe: bool = True,
    algo: str | None = None,
    device: str = "auto",
    num_threads: int = -1,
) -> OfflineEstimate:
    """
    Run ``evaluate_offline`` on a saved model. If the dataset has no probabilities, the logger is imitated to get them.

    :param path: A run folder or a model's zip.
    :param data: A CSV or Parquet file, or a ``.npz`` from ``Dataset.save``.
    :param columns: Arguments of ``Dataset.from_table``, over the ``columns`` of the run's config.
    :param method: One of ``evaluate_offline``'s.
    :param gamma: The discount; by default the model's.
    :param deterministic: Judge the most likely action.
    :param seed: For the imitation.
    """
    check_device(device)
    check_count("seed", seed, least=0, most=2**32 - 1)
    saved = with_algo(find_model(path, best), algo)
    if isinstance(saved.normalizer, Path):
        raise ExperimentError(f"{saved.path} does not hold its normaliser; load both in Python, for evaluate_offline")
    trained_on = read_config(saved.path).get("columns") or {} if read_state(saved.path) else {}
    with limited_threads(num_threads):
        model: Any = load_model(saved, device, safe)
        if saved.normalizer and not getattr(model, "has_normalizer", False):
            model._vec_normalize_env = detached_normalizer(saved.normalizer)
        dataset, behavior = read_dataset(Path(data).expanduser(), trained_on | (columns or {}), model), None
        if dataset.probabilities is None and dataset.rewards is not None and method != "fitted_q":
            logger.warning(
                "The dataset has no probabilities: imitating the logger, whose error the interval leaves out"
            )
            with blame("imitating the logger", ValueError):
                behavior = imitation_of(dataset, model, seed, device)
        with blame(data, ValueError, TypeError):
            discount = model.gamma if gamma is None else gamma
            return evaluate_offline(model, dataset, discount, method, behavior=behavior, deterministic=deterministic)
