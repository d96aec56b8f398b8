"""Rebuild a saved model together with the environment that it expects."""

import functools
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

import sb3_softrl
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.common.schedules import parse_schedule
from sb3_softrl.common.spaces import same_observations
from sb3_softrl.common.vec_normalize import describe_normalizer, restore_normalizer
from sb3_softrl.data.logged import check_table
from sb3_softrl.experiments.config.environments import (
    SETUP_ERRORS,
    close_env,
    find_env,
    import_packages,
    insists_on_masks,
    make_env,
    warn_of_lost_statistics,
)
from sb3_softrl.experiments.config.expressions import to_plain
from sb3_softrl.experiments.config.hyperparameters import ENV_KEYS, ZOO_SCHEDULE_KEYS, check_zoo_value
from sb3_softrl.experiments.config.sizes import check_sizes, check_untrusted_sizes
from sb3_softrl.experiments.errors import ExperimentError, blame, blame_setting
from sb3_softrl.experiments.runs.checkpoints import NORMALIZER
from sb3_softrl.experiments.runs.episodes import with_time_limit
from sb3_softrl.experiments.runs.folder import Run, settings_dir
from sb3_softrl.experiments.runs.hardware import check_device
from sb3_softrl.experiments.runs.model_files import BEST, CHECKPOINT, has_manifest, read_config, read_state
from sb3_softrl.experiments.runs.trust import check_names, trusted_functions
from sb3_softrl.plugins import get_algorithm
from sb3_softrl.storage.archive import DAMAGE
from sb3_softrl.storage.classes import NeedsCodeError
from sb3_softrl.storage.limits import UnsafeError
from sb3_softrl.storage.pickles import unpickle
from sb3_softrl.storage.stock_file import load_any

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """
    A model file and what is known of its origin, read without importing or unpickling anything that it names.

    :param config: The keys of its config that describe the env.
    :param normalizer: The statistics in the file, or the path of rl_zoo3's pickle.
    :param replacements: Attributes to use in place of the saved ones.
    """

    path: Path
    algo: str | None = None
    env_id: str | None = None
    gym_packages: Sequence[str] = ()
    config: dict[str, Any] = field(default_factory=dict)
    normalizer: dict[str, Any] | Path | None = None
    replacements: dict[str, Any] = field(default_factory=dict)


def find_model(path: str | os.PathLike[str], best: bool = False) -> SavedModel:
    """Describe a zip, or the final or best model of a run folder."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = _choose_file(Run.open(path), best)
    elif best:
        raise ExperimentError(f"--best chooses a model in a run folder, and {path} is not a folder")
    elif not path.exists():
        if not Path(f"{path}.zip").exists():
            raise ExperimentError(f"{path} does not exist")
        path = Path(f"{path}.zip")

    if (state := read_state(path)) is not None:
        config = _env_config(read_config(path), path)
        packages = [str(name) for name in state["gym_packages"]]
        env_id = state["env"] if state.get("has_env", True) else None
        return SavedModel(path, state["algo"], env_id, packages, config, state["normalizer"])
    if not _is_named_by_a_run(path):
        return SavedModel(path)
    run = Run.open(path.parent)
    config = _env_config(run.config, run.path)
    config["env_kwargs"] = {**config.get("env_kwargs", {}), **(run.args.get("env_kwargs") or {})}
    normalizer = settings_dir(run) / NORMALIZER if config.get("normalize") else None
    packages = run.args.get("gym_packages") or []
    return SavedModel(path, run.algo, run.env_id, packages, config, normalizer, _zoo_schedules(run))


def _zoo_schedules(run: Run) -> dict[str, Any]:
    """rl_zoo3 pickles schedules of its own class. Rebuilt from the config, they load without it."""
    with blame(run.path, ValueError):
        schedules = {
            key: parse_schedule("lin_" + value.rpartition("_")[2])  # it takes any name for linear
            for key in ZOO_SCHEDULE_KEYS
            if isinstance(value := run.config.get(key), str)
        }
    return {**schedules, "lr_schedule": None, "delta_std_schedule": None}  # loading derives these two again


def _is_named_by_a_run(path: Path) -> bool:
    """A zip that merely lies in a run folder, or in ``logs/<algo>``, is not that run's model."""
    names = [file.parent.name for file in path.parent.glob("*/args.yml")]
    return len(names) == 1 and (path.name in (f"{names[0]}.zip", BEST) or path.match("rl_model_*_steps.zip"))


def _choose_file(run: Run, best: bool) -> Path:
    if best:
        if not (run.path / BEST).exists():
            raise ExperimentError(f"{run.path} has no {BEST}: it was not evaluated in training (--eval-freq)")
        return run.path / BEST
    if run.finished:
        return run.model_path
    if not (run.path / CHECKPOINT).exists():
        raise ExperimentError(f"{run.path} has no final model and no checkpoint yet")
    logger.warning("%s is not finished: using its checkpoint", run.path)
    return run.path / CHECKPOINT


def _env_config(config: dict[str, Any], source: Path) -> dict[str, Any]:
    with blame(source):
        checked = {key: check_zoo_value(key, config[key]) for key in ENV_KEYS if key in config}
        check_sizes(checked, replays=False)
    return checked


def names_its_class(saved: SavedModel) -> bool:
    """A run records its algorithm and our classes record themselves. SB3's own ``save`` does neither."""
    return saved.algo is not None or has_manifest(saved.path)


def with_algo(saved: SavedModel, algo: str | None) -> SavedModel:
    if algo is None:
        if not names_its_class(saved):
            raise ExperimentError(f"{saved.path} does not name its algorithm; pass --algo, as in --algo ppo")
        return saved
    if saved.algo not in (None, algo):
        raise ExperimentError(f"{saved.path} was trained with {saved.algo}, not {algo}; leave out --algo")
    return replace(saved, algo=algo)


def load_model(saved: SavedModel, device: str, safe: bool) -> BaseAlgorithm:
    if saved.algo and issubclass(get_algorithm(saved.algo).cls, SoftAlgorithm) and not has_manifest(saved.path):
        raise ExperimentError(f"{saved.path} was not saved by {saved.algo}; give --algo the one that did, such as ppo")
    # SB3's classes don't check whose file they are given, and fail wherever it first differs from their own.
    where = f"{saved.path}, loaded as {saved.algo}" if saved.algo else saved.path
    with blame_setting(where, *SETUP_ERRORS, *DAMAGE, AttributeError, RuntimeError):
        load: Any = (
            sb3_softrl.load if saved.algo is None else functools.partial(load_any, get_algorithm(saved.algo).cls)
        )
        load = functools.partial(load, saved.path, device=device, safe=safe)
        try:
            return load(custom_objects=saved.replacements)
        except (AssertionError, ValueError) as error:
            if "HerReplayBuffer" not in str(error):
                raise
        # That buffer can't be built without an env, and acting needs no buffer.
        return load(custom_objects={**saved.replacements, "replay_buffer_class": None, "replay_buffer_kwargs": {}})


def _zoo_normalizer(path: Path, safe: bool) -> dict[str, Any] | None:
    with path.open("rb") as file, blame(f"{path} is damaged", pickle.UnpicklingError, EOFError, AttributeError):
        try:
            return describe_normalizer(unpickle(file, safe))
        except NeedsCodeError as error:
            refusal = UnsafeError(path, f"it {error}")
    raise ExperimentError(str(refusal))


def normalizer_of(saved: SavedModel, model: Any, training: bool, safe: bool) -> Callable[[VecEnv], VecEnv] | None:
    """Return what wraps a VecEnv in the normaliser that ``model`` had when it was saved, if it had one."""
    if getattr(model, "has_normalizer", False):
        return functools.partial(model.restore_normalizer, training=training)
    statistics = saved.normalizer
    if isinstance(statistics, Path):
        if saved.path.stem != statistics.parent.name:
            logger.warning("rl_zoo3 keeps one normaliser per run, which may be newer than %s", saved.path.name)
        statistics = _zoo_normalizer(statistics, safe)
    if statistics is None:
        # SB3's on-policy classes set this attribute under VecNormalize only. Its off-policy ones always do.
        if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
            raise ExperimentError(
                f"{saved.path} was trained under VecNormalize, whose statistics are not in the zip. Pass its run "
                "folder, or use it from Python with its VecNormalize"
            )
        return None
    return functools.partial(restore_normalizer, saved=statistics, training=training)


def check_same_spaces(env: Any, model: BaseAlgorithm) -> None:
    alike = same_observations(env.observation_space, model.observation_space)
    check_for_correct_spaces(env, env.observation_space if alike else model.observation_space, model.action_space)


def restore(
    saved: SavedModel,
    *,
    env: str | None,
    env_kwargs: dict[str, Any] | None,
    gym_packages: Sequence[str],
    seed: int,
    device: str,
    safe: bool,
    algo: str | None = None,
) -> tuple[BaseAlgorithm, VecEnv, EnvSpec]:
    check_device(device)
    env_id = env or saved.env_id
    if env_id is None and saved.algo:
        raise ExperimentError(f"{saved.path} was trained on a dataset alone; pass --env, or evaluate it with --data")
    if env_id is None:
        raise ExperimentError(f"{saved.path} was not saved by a run, so it does not name its env; pass --env")
    saved = with_algo(saved, algo)
    if safe:
        import_packages(trusted := [*gym_packages, *(env or "").split(":")[:-1]])
        with blame(saved.path):
            check_names(saved.config, [*saved.gym_packages, *env_id.split(":")[:-1]], trusted)
            unvouched = {k: v for k, v in saved.config.get("env_kwargs", {}).items() if k not in (env_kwargs or {})}
            with blame("without --no-safe"):
                check_untrusted_sizes({**saved.config, "env_kwargs": unvouched})
            if trusted and read_state(saved.path):
                saved = replace(saved, replacements=trusted_functions(read_config(saved.path), trusted))
    spec = find_env(env_id, [*saved.gym_packages, *gym_packages])
    model = load_model(saved, device, safe)
    config = {**saved.config, "env_kwargs": {**saved.config.get("env_kwargs", {}), **to_plain(env_kwargs or {})}}
    with blame_setting(f"{saved.path} on {env_id}", *SETUP_ERRORS, AttributeError):
        warn_of_lost_statistics(config)
        normalize = normalizer_of(saved, model, training=False, safe=safe)
        masked = getattr(model, "_trained_with_masks", insists_on_masks(type(model)))
        venv = make_env(spec, with_time_limit(spec, config), seed=seed, normalize=normalize, needs_masks=masked)
        try:
            check_same_spaces(venv, model)
            check_table(model, venv, "it")
        except ValueError:
            close_env(venv)
            raise
    return model, venv, spec


def load_run(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    algo: str | None = None,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
    safe: bool = True,
) -> tuple[BaseAlgorithm, VecEnv]:
    """
    Load a model, and one env with the wrappers, ``env_kwargs`` and frozen normaliser that belong to it.

    :param path: A run folder, ours or rl_zoo3's, or a model's zip.
    :param best: Take the folder's best model, not its final one.
    :param algo: The algorithm's registered name. A zip that SB3's own ``save`` wrote needs it.
    :param env: An env id, in place of the run's. A zip that no run wrote needs it.
    :param env_kwargs: Arguments for the env, over the run's.
    :param gym_packages: Modules to import first, because they register envs. The files may name what is in them.
    :param seed: The env's seed.
    :param device: The PyTorch device.
    :param safe: Run no code from the files, and import nothing on their word. ``False`` is for files that you trust.
    :return: The model and the VecEnv, which the caller closes.
    """
    saved = find_model(path, best)
    return restore(
        saved, algo=algo, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages, seed=seed, device=device, safe=safe
    )[:2]
