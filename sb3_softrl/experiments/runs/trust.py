"""What a run's files may make a command import: nothing but what the user has named, and the stock classes.

The user names modules with ``--gym-packages``. A sweep also names those in the config that it was given.
"""

import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecVideoRecorder

from sb3_softrl.experiments.config.expressions import import_name, names_in
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.storage.classes import BASES

_BASES = {"env_wrapper": (gym.Wrapper,), "vec_env_wrapper": (VecEnvWrapper,), "callback": (BaseCallback,)}
# The modules of the stock classes, as configs spell them.
_STOCK = (
    *("stable_baselines3", "sb3_contrib", "gymnasium.wrappers", "rl_zoo3.wrappers", "HerReplayBuffer", "RMSpropTFLike"),
    *("sb3_softrl.envs", "sb3_softrl.agent", "sb3_softrl.core", "nn", "th.nn", "torch.nn", "th.optim", "torch.optim"),
)
# These would write where the config says.
_WRITERS = (Monitor, VecMonitor, VecVideoRecorder, gym.wrappers.RecordVideo)


def _named_in(config: dict[str, Any]) -> Iterator[tuple[str, tuple[type, ...]]]:
    """Each name that a checked config would have imported, with the bases that its class must extend."""
    for key, bases in _BASES.items():
        yield from ((entry if isinstance(entry, str) else next(iter(entry)), bases) for entry in config.get(key, []))
    policy = [config["policy"]] if "." in config.get("policy", "") else []
    yield from ((name, BASES) for name in (*policy, *names_in(config)))


def _is_within(name: str, modules: Sequence[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _module_to_trust(name: str, bases: tuple[type, ...], trusted: Sequence[str]) -> str | None:
    """The module that would have to be trusted for a name to be accepted. None if it is accepted."""
    module, _, last = name.rpartition(".")
    if _is_within(name, (*_STOCK, *trusted)):
        found = import_name(name)
    elif (found := getattr(sys.modules.get(module), "__dict__", {}).get(last)) is None:
        return module
    if isinstance(found, type) and issubclass(found, bases) and not issubclass(found, _WRITERS):
        return None
    # A trusted module holds all that it has imported, such as `os`. Only what it defines is trusted.
    home = getattr(found, "__module__", None) or module
    return None if _is_within(home, trusted) else home


def _refuse(name: str, module: str | None) -> None:
    if module is not None:
        raise ExperimentError(
            f"the run names {name!r}, and its files may not run code. If you trust it, pass --gym-packages {module} "
            "where the command has that option, or --no-safe to trust all that is in them"
        )


def check_names(config: dict[str, Any], packages: Sequence[str], trusted: Sequence[str]) -> None:
    """Refuse a run whose files name code that is not trusted.

    :param packages: The modules that they name for the env.
    :param trusted: The modules that the user has named.
    """
    for package in packages:
        _refuse(package, None if package in sys.modules or _is_within(package, trusted) else package)
    for name, bases in _named_in(config):
        _refuse(name, _module_to_trust(name, bases, trusted))


def trusted_functions(config: dict[str, Any], trusted: Sequence[str]) -> dict[str, Any]:
    """The model's arguments that its config gives as trusted names. Its own file can hold a function only as code."""
    functions = {}
    for key, name in config.items():
        if isinstance(name, str) and "." in name and key not in ("policy", *_BASES) and _is_within(name, trusted):
            with blame(key):
                _refuse(name, _module_to_trust(name, BASES, trusted))
                functions[key] = import_name(name)
    return functions


def trusted_by(run: Run) -> list[str]:
    """The modules that a new process must trust, for a run that the user has set up or has let start."""
    modules: list[str | None] = [*run.options.gym_packages]
    for name, bases in _named_in(run.config):
        modules.append(_module_to_trust(name, bases, ()) if _is_within(name, _STOCK) else name.rpartition(".")[0])
    return list(dict.fromkeys(filter(None, modules)))


def resume_command(run: Run) -> str:
    modules = trusted_by(run)
    return shlex.join(
        ["softrl", "train", "--resume", str(run.path), *(["--gym-packages", *modules] if modules else [])]
    )
