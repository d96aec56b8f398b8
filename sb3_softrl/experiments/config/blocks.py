"""Choose a block of a zoo config, check it, and turn it into constructor arguments."""

import inspect
import logging
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.experiments.config.environments import is_atari
from sb3_softrl.experiments.config.expressions import Name, import_name, parse_expression, to_objects, to_plain
from sb3_softrl.experiments.config.keywords import CALLABLE, Keywords, check_scalar, convert, to_number
from sb3_softrl.experiments.config.yaml_files import read_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame, closest, suggestion
from sb3_softrl.plugins import AlgorithmSpec

logger = logging.getLogger(__name__)

DEFAULT_TIMESTEPS = 100_000

_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_CLASS_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")
#: The keys that describe the environment, which is all that evaluation needs.
ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "normalize", "frame_stack")
#: The keys in which rl_zoo3 reads ``lin_``.
ZOO_SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_ZOO_KEYS = {*_COUNTS, *_CLASS_LISTS, *ENV_KEYS, "monitor_kwargs"}
_NOISE_KEYS: dict[str, set[Any]] = {"noise_type": {str, type(None)}, "noise_std": {float}}
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
_SCHEDULE = re.compile(r"([A-Za-z]+)_([-+.\d].*)")


def resolve_config(
    spec: AlgorithmSpec,
    env: gym.envs.registration.EnvSpec,
    conf_file: Path | None = None,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    n_timesteps: int | None = None,
) -> tuple[dict[str, Any], str]:
    """
    Merge the class's defaults, the env's block and the overrides, in that order.

    :return: Plain data in the zoo's format, and where its block came from.
    """
    if conf_file is not None and conf_file.is_dir():
        conf_file = conf_file / f"{spec.name}.yml"
    path = conf_file or spec.config
    name, block = _choose_block(path, env, spec.cls) if path else (None, None)
    if block is None:
        if conf_file:
            raise ExperimentError(f"{path} has no block for {env.id} and no 'default' block; add one")
        logger.warning("%s has no config for %s: using the defaults of its class", spec.name, env.id)
        source, block = f"the defaults of {spec.name}", {}
    else:
        source = f"{path}, block {name}" if name else str(path)

    with blame(source):
        config = {**_defaults(spec.cls), **check_block(block, spec.cls)}
    with blame("-params"):
        config.update(check_block(hyperparams or {}, spec.cls))
    if env_kwargs:
        config["env_kwargs"] = {**config.get("env_kwargs", {}), **to_plain(env_kwargs)}
    if n_timesteps is not None:
        config["n_timesteps"] = _count("n_timesteps", n_timesteps)
    if hyperparams or env_kwargs:
        source += ", with overrides"
    return config, source


def _choose_block(
    path: Path, env: gym.envs.registration.EnvSpec, cls: type
) -> tuple[str | None, dict[str, Any] | None]:
    if path.suffix == ".py":
        raise ExperimentError(f"{path}: a config must be YAML; `softrl zoo train` runs Python configs")
    blocks = read_mapping(path)
    if keys := [key for key in _keys_of(cls).kinds if key in blocks]:  # one bare block, such as a run's config.yml
        if nested := [key for key in blocks if key in (env.id, "default")]:
            raise ExperimentError(f"{path}: the key {keys[0]!r} stands beside the block {nested[0]!r}; indent it")
        return None, blocks
    names = [str(key) for key in blocks]
    for wanted in [env.id, *(["atari"] if is_atari(env) else []), "default"]:
        if wanted in blocks:
            block = {} if blocks[wanted] is None else blocks[wanted]
            if not isinstance(block, dict):
                raise ExperimentError(f"{path}: the block {wanted} must hold 'key: value' lines, got {block!r}")
            if wanted == "default":
                versions = [name for name in names if _unversioned(name) == _unversioned(env.id)]
                note = f" (it has {', '.join(versions)})" if versions else ""
                logger.warning("%s has no block for %s%s: using 'default'", path, env.id, note)
            return wanted, block
        if slip := _misspelling_of(wanted, names):
            raise ExperimentError(f"{path}: the block {slip!r} is never used; did you mean {wanted!r}?")
    return None, None


def _unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _misspelling_of(wanted: str, names: list[str]) -> str | None:
    """Find a block that resembles ``wanted`` and is neither another env nor another version of this one."""
    candidates = [
        name
        for name in names
        if name not in gym.registry
        and abs(len(name) - len(wanted)) <= 3
        and (_unversioned(name) != _unversioned(wanted) or name == _unversioned(name))
    ]
    return closest(wanted, candidates, cutoff=0.82)


def _defaults(cls: Any) -> dict[str, Any]:
    """Record the class's defaults too, so that a run's config does not depend on the installed version."""
    config = {"policy": next(iter(cls.policy_aliases), "MlpPolicy"), "n_timesteps": DEFAULT_TIMESTEPS, "n_envs": 1}
    for name, parameter in inspect.signature(cls).parameters.items():
        if type(parameter.default) in (bool, int, float, str) and name not in _FLAGS and name[0] != "_":
            config[name] = parameter.default
    return config


def _keys_of(cls: type) -> Keywords:
    own = Keywords.of(cls)
    kinds = {name: kind for name, kind in own.kinds.items() if name not in _FLAGS}
    noise = _NOISE_KEYS if "action_noise" in kinds else {}
    return Keywords({"policy": set(), **kinds, **noise, **{key: set() for key in _ZOO_KEYS}}, own.is_open)


def check_block(block: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Check one block against ``cls`` and give each value its one spelling. Wrappers are not imported yet."""
    accepted = _keys_of(cls)
    checked = {}
    for key, value in to_plain(block).items():
        if key in _FLAGS:
            raise ExperimentError(f"{key} does not belong in a config; pass {_FLAGS[key]}")
        accepted.check_name(key)
        if key in _ZOO_KEYS:
            checked[key] = check_zoo_value(key, value)
        elif key == "policy":
            checked[key] = _policy(value, cls)
        elif key.endswith("_kwargs"):
            checked[key] = to_number(_keywords(key, value)) or None
            if key == "policy_kwargs" and checked[key]:
                _check_widths(checked[key].get("net_arch"))
        else:
            checked[key] = _argument(key, value, accepted.kinds.get(key, set()))
    return checked


def _check_widths(net_arch: Any) -> None:
    if isinstance(net_arch, dict | list | tuple):
        for part in net_arch.values() if isinstance(net_arch, dict) else net_arch:
            _check_widths(part)
    elif isinstance(net_arch, int | float) and net_arch < 1:
        raise ExperimentError(f"policy_kwargs: each width in net_arch must be at least 1, got {net_arch}")


def check_zoo_value(key: str, value: Any) -> Any:
    """Check one of the keys that the zoo reads itself."""
    if key in _COUNTS:
        return 0 if key == "frame_stack" and value in (None, 0) else _count(key, value)
    if key in _CLASS_LISTS:
        entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [_class_entry(key, entry) for entry in entries]
    if key == "normalize":
        value = convert(value, {bool, type(None)})
        if value is None or isinstance(value, bool):
            return bool(value)
        options = _keywords(key, value)
        accepted = Keywords.of(VecNormalize)
        with blame(key):
            options = accepted.fit(options)
            for name, option in options.items():
                check_scalar(name, option, accepted.kinds[name])
        return options or True
    return _keywords(key, value)


def _count(key: str, value: Any) -> int:
    count = convert(value, {int})
    if type(count) is not int or count < 1:
        raise ExperimentError(f"{key} must be a whole number of at least 1, got {value!r}")
    return count


def _keywords(key: str, value: Any) -> dict[str, Any]:
    with blame(key):
        parsed = parse_expression(value) if isinstance(value, str) else value
    if parsed is not None and not isinstance(parsed, dict):
        raise ExperimentError(f"{key} must be a mapping or 'dict(...)', got {value!r}")
    return to_plain(parsed or {})


def _class_entry(key: str, entry: Any) -> str | dict[str, Any]:
    if isinstance(entry, str):
        return str(entry)
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ExperimentError(
            f"{key}: expected a class, or one class with its arguments indented under it, got {entry!r}"
        )
    ((name, arguments),) = entry.items()
    return {str(name): _keywords(f"{key}: {name}", arguments)}


def _policy(value: Any, cls: Any) -> str:
    if not isinstance(value, str) or ("." not in value and value not in cls.policy_aliases):
        raise ExperimentError(f"unknown policy {value!r}; {suggestion(value, cls.policy_aliases)}")
    return str(value)


def _argument(key: str, value: Any, kinds: set[Any]) -> Any:
    if key == "prior" and isinstance(value, str) and value not in ("uniform", "None", "null"):
        return _absolute_prior(value)
    value = convert(to_number(value) if isinstance(value, list) or not kinds else value, kinds)
    if key == "noise_type" and value is not None and value not in list(_NOISES):
        raise ExperimentError(f"unknown noise_type {value!r}; {suggestion(value, _NOISES)}")
    if type(value) is str and _takes_schedule(key, kinds) and (match := _SCHEDULE.fullmatch(value.strip())):
        if match[1] != "lin":
            raise ExperimentError(f"{key}: unknown schedule {value!r}; the only one is linear, as in 'lin_{match[2]}'")
        if isinstance(to_number(match[2]), str) or to_number(match[2]) < 0:
            raise ExperimentError(f"{key}: a number of at least 0 must follow 'lin_', got {value!r}")
        return match[0]
    if not isinstance(value, Name):
        check_scalar(key, value, kinds)
    return value


def _takes_schedule(key: str, kinds: set[Any]) -> bool:
    return CALLABLE in kinds or key in ZOO_SCHEDULE_KEYS


def _absolute_prior(value: str) -> str:
    """A run may be resumed from another folder. By then the file may be gone, since a checkpoint holds the prior."""
    return str(Path(value).expanduser().resolve())


def prior_path(config: dict[str, Any]) -> Path | None:
    """The model or run folder that ``prior`` names, if it names one."""
    prior = config.get("prior")
    return Path(prior) if isinstance(prior, str) and prior != "uniform" else None


def model_arguments(config: dict[str, Any], cls: Any, action_space: gym.Space | None = None) -> dict[str, Any]:
    """Build the objects that a checked config describes, as keyword arguments for ``cls``. A prior stays a path."""
    kinds = Keywords.of(cls).kinds
    arguments = {}
    for key, value in config.items():
        if key in _ZOO_KEYS or key in _NOISE_KEYS:
            continue
        with blame(key):
            arguments[key] = import_name(value) if key == "policy" and "." in value else to_objects(value, key)
        key_kinds = kinds.get(key, set())
        # A class that takes the string gets the string: our own then save it as plain data.
        if type(value) is str and value.startswith("lin_") and _takes_schedule(key, key_kinds) and str not in key_kinds:
            arguments[key] = LinearSchedule(start=float(value[4:]), end=0.0, end_fraction=1.0)
    if arguments.get("policy_kwargs"):
        policy = cls.policy_aliases.get(arguments["policy"], arguments["policy"])
        with blame("policy_kwargs"):
            arguments["policy_kwargs"] = Keywords.of(policy).fit(arguments["policy_kwargs"])
    if config.get("noise_type"):
        if not isinstance(action_space, gym.spaces.Box) or "noise_std" not in config:
            raise ExperimentError("noise_type needs noise_std, and an env with Box actions")
        shape = action_space.shape
        arguments["action_noise"] = _NOISES[config["noise_type"]](np.zeros(shape), np.full(shape, config["noise_std"]))
    return arguments
