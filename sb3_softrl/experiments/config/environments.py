"""Build the environment that a config describes, with its wrappers in the zoo's order."""

import contextlib
import functools
import importlib
import inspect
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    is_vecenv_wrapped,
)

from sb3_softrl.agent.masks import RecordFinalMask, mask_source
from sb3_softrl.common.spaces import check_observation_space
from sb3_softrl.common.structures import is_nested
from sb3_softrl.envs import InfoActionMask
from sb3_softrl.envs.unnest import UnnestObservation
from sb3_softrl.experiments.config import zoo_envs
from sb3_softrl.experiments.config.expressions import import_name, to_objects
from sb3_softrl.experiments.config.keywords import Keywords
from sb3_softrl.experiments.config.monitors import RecordCutEpisodes, monitored
from sb3_softrl.experiments.errors import ExperimentError, blame, blame_setting, closest, describe, require
from sb3_softrl.experiments.termination import termination_signals

logger = logging.getLogger(__name__)

#: What an env, a wrapper or an algorithm raises when it is given a bad argument.
SETUP_ERRORS = (
    *(ValueError, TypeError, KeyError, AssertionError, ImportError, NotImplementedError, OverflowError, MemoryError),
    gym.error.Error,
)

_CLOSE_SECONDS = 10.0
_SIMULATORS = {"gymnasium.envs.box2d.": "Box2D", "gymnasium.envs.mujoco.": "mujoco"}


def import_packages(packages: Sequence[str]) -> None:
    for package in packages:
        with blame_setting(f"--gym-packages {package}", ImportError, ValueError, TypeError):
            importlib.import_module(package)


def find_env(env_id: str, gym_packages: Sequence[str] = ()) -> EnvSpec:
    """
    Import the packages that register envs, and look ``env_id`` up. It may be Gymnasium's ``module:Env-v0``.

    For an unknown id, the packages that rl_zoo3 would import are imported too.
    """
    module, _, env_id = env_id.rpartition(":")
    import_packages([*gym_packages, *([module] if module else [])])
    if env_id not in gym.registry:
        zoo_envs.register_envs_without_velocity()
    for package in zoo_envs.PACKAGES:
        if env_id not in gym.registry and find_spec(package):
            try:
                importlib.import_module(package)
            except ImportError as error:
                logger.warning("%s is installed, but can't be imported: %s", package, error)
    if env_id not in gym.registry:
        match = closest(env_id, gym.registry)
        hint = f"did you mean {match!r}? " if match else ""
        raise ExperimentError(f"unknown env {env_id!r}; {hint}If a package registers it, name that in --gym-packages")
    return gym.registry[env_id]


def is_atari(spec: EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


def is_evaluated_deterministically(spec: EnvSpec, limits: Any) -> bool:
    """As in the zoo, not in Atari and MiniGrid, where the mode gets stuck. And it is the samples that keep limits."""
    return not (limits or is_atari(spec) or "minigrid" in str(spec.entry_point))


def insists_on_masks(cls: Any) -> bool:
    """Whether an algorithm can't learn without action masks, like sb3-contrib's MaskablePPO."""
    return "use_masking" in inspect.signature(cls.learn).parameters


def factories(config: dict[str, Any], key: str) -> list[functools.partial[Any]]:
    """Import the classes that ``config[key]`` lists, each with its arguments bound."""
    result = []
    for entry in config.get(key, []):
        name, arguments = (entry, {}) if isinstance(entry, str) else next(iter(entry.items()))
        with blame(key):
            target = import_name(name)
            with blame(name):
                result.append(functools.partial(target, **Keywords.of(target).fit(to_objects(arguments))))
    return result


def _listed(config: dict[str, Any], key: str, *bases: type) -> list[str]:
    """The names of the classes in ``config[key]`` that derive from one of ``bases``."""
    targets = [factory.func for factory in factories(config, key)]
    return [target.__name__ for target in targets if isinstance(target, type) and issubclass(target, bases)]


def warn_of_lost_statistics(config: dict[str, Any]) -> None:
    for name in _listed(config, "env_wrapper", gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward):
        logger.warning(
            "env_wrapper: the statistics of %s are not saved, so evaluating and resuming start them afresh; "
            "use the key 'normalize' in its place",
            name,
        )


def _env_keywords(spec: EnvSpec) -> Keywords:
    own = Keywords.of(load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point)
    of_make: dict[str, set[Any]] = {"max_episode_steps": {int, type(None)}, "disable_env_checker": {bool}}
    return Keywords({**own.kinds, **of_make}, own.is_open)


def _env_arguments(spec: EnvSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    with blame("env_kwargs"):
        return _env_keywords(spec).fit(to_objects(arguments))


def check_env_arguments(spec: EnvSpec, arguments: dict[str, Any]) -> None:
    """Refuse a misspelt argument ahead of a run. An env that fails in any other way is left for the run to report."""
    try:
        if arguments:
            fitted = _env_arguments(spec, arguments)
            if _env_keywords(spec).is_open:  # only the env can tell
                gym.make(spec, **fitted).close()
    except ExperimentError:
        raise
    except Exception as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
            raise ExperimentError(f"env_kwargs: {error}") from error


def make_env(
    spec: EnvSpec,
    config: dict[str, Any],
    *,
    seed: int,
    n_envs: int = 1,
    vec_env: str = "dummy",
    monitor_dir: Path | None = None,
    normalize: Callable[[VecEnv], VecEnv] | None = None,
    needs_masks: bool = False,
) -> VecEnv:
    """
    Build env → Monitor → ``env_wrapper`` → VecEnv → ``vec_env_wrapper`` → ``normalize`` → ``frame_stack``.

    :param normalize: Wraps the VecEnv in the right normaliser, if there is one.
    :param needs_masks: The model is trained with masks. If the wrappers give none, they are taken from ``info``.
    """
    if names := _listed(config, "vec_env_wrapper", VecNormalize):
        raise ExperimentError(
            f"vec_env_wrapper: {names[0]} can't be restored from there; use the key 'normalize', "
            "which takes VecNormalize's arguments"
        )
    for family, simulator in _SIMULATORS.items():
        if str(spec.entry_point).startswith(family):
            require(simulator, "envs")
    env_arguments = _env_arguments(spec, config.get("env_kwargs", {}))
    with blame("monitor_kwargs"):
        monitor_options = Keywords.of(Monitor).fit(config.get("monitor_kwargs", {}))
    wrappers = factories(config, "env_wrapper")
    vec_wrappers: Sequence[Callable[..., VecEnv]] = factories(config, "vec_env_wrapper")

    def build(rank: int | None, on_failure: contextlib.ExitStack) -> gym.Env:
        env = gym.make(spec, **env_arguments)
        path = None if monitor_dir is None or rank is None else monitor_dir / f"{rank}.monitor.csv"
        env = monitor = monitored(env, path, monitor_options)
        on_failure.callback(_close, monitor)  # Windows can't remove the run's folder while the file is open
        for wrapper in wrappers:
            env = wrapper(env)
        if not (vec_wrappers and isinstance(env.observation_space, gym.spaces.Tuple)):  # one of them may convert it
            env = UnnestObservation(env) if is_nested(env.observation_space) else env
            check_observation_space(env.observation_space)
        if wrappers and not is_wrapped(env, EpisodicLifeEnv):  # in Atari a lost life is not the end of the game
            env = RecordCutEpisodes(env, monitor)
        if needs_masks and not env.has_wrapper_attr("action_masks") and "action_mask" in env.reset(seed=seed)[1]:
            env = InfoActionMask(env)
        if env.has_wrapper_attr("action_masks"):
            env = RecordFinalMask(env)
        env.action_space.seed(seed + (rank or 0))
        return env

    def build_in_worker(rank: int) -> gym.Env:
        # A terminal or a scheduler signals the whole group. The workers must outlive the parent's checkpoint.
        for number in (signal.SIGINT, *termination_signals()):
            signal.signal(number, signal.SIG_IGN)
        return build(rank, contextlib.ExitStack())

    venv: VecEnv
    with contextlib.ExitStack() as on_failure:
        if vec_env == "subproc":
            # A bad argument is reported here. From a worker it would be a broken pipe.
            build(None, contextlib.ExitStack()).close()
            venv = SubprocVecEnv([functools.partial(build_in_worker, rank) for rank in range(n_envs)])
            on_failure.callback(close_env, venv)
        else:
            venv = DummyVecEnv([functools.partial(build, rank, on_failure) for rank in range(n_envs)])
        venv.seed(seed)
        for wrapper in [*vec_wrappers, *([normalize] if normalize else [])]:
            venv = wrapper(venv)
        if config.get("frame_stack"):
            venv = VecFrameStack(venv, config["frame_stack"])
        if _has_channels_last(venv.observation_space) and not is_vecenv_wrapped(venv, VecTransposeImage):
            venv = VecTransposeImage(venv)
        if needs_masks and mask_source(venv) is None:
            raise ExperimentError(
                "the model is trained with action masks, and this env gives none: it has no action_masks() and no "
                "info['action_mask']"
            )
        on_failure.pop_all()
    return venv


def _has_channels_last(space: Any) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return any(map(_has_channels_last, space.spaces.values()))
    return is_image_space(space) and not is_image_space_channels_first(space)


def _close(env: gym.Env | VecEnv) -> None:
    """A failure here must not hide the error that ended the run, nor fail a run that is saved."""
    try:
        env.close()
    except (EOFError, ConnectionError):  # a worker process has died
        pass
    except Exception as error:
        logger.warning("Closing the env failed: %s", describe(error))


def close_env(venv: VecEnv) -> None:
    """Close ``venv``, even if one of its worker processes has died or hangs."""
    base = venv.unwrapped

    def kill_workers() -> None:
        for process in getattr(base, "processes", []):
            process.kill()

    timer = threading.Timer(_CLOSE_SECONDS, kill_workers)
    timer.start()
    try:
        # Half-way through a step, close() would wait for answers that were already read.
        if not getattr(base, "waiting", False):
            _close(venv)
    finally:
        timer.cancel()
        kill_workers()
