"""Check the keys of a config against an algorithm's class, and turn them into its constructor's arguments."""

import inspect
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.base import SoftOffPolicyAlgorithm
from sb3_softrl.common.arguments import check_net_arch
from sb3_softrl.common.schedules import parse_schedule
from sb3_softrl.experiments.config.expressions import Name, import_name, parse_expression, to_objects, to_plain
from sb3_softrl.experiments.config.keywords import CALLABLE, Keywords, check_scalar, constructors, convert, to_number
from sb3_softrl.experiments.config.sizes import check_sizes
from sb3_softrl.experiments.errors import ExperimentError, blame, suggestion

DEFAULT_TIMESTEPS = 100_000

_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_CLASS_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")
#: The keys that describe the environment, which is all that evaluation needs.
ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "normalize", "frame_stack")
#: The keys in which rl_zoo3 reads ``lin_``.
ZOO_SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_ZOO_KEYS = {*_COUNTS, *_CLASS_LISTS, *ENV_KEYS, "monitor_kwargs", "columns"}
_NOISE_KEYS: dict[str, set[Any]] = {"noise_type": {str, type(None)}, "noise_std": {float}}
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
_FLAGS |= {"demonstrations": "--data"}
_MAX_PRIOR_SIZE = 5000  # with more, config.yml and args.yml could be too large to be read back
_SCHEDULE = re.compile(r"([A-Za-z]+)_([-+.\d].*)")


def class_defaults(cls: Any) -> dict[str, Any]:
    """A run's config records these too, so that it does not depend on the installed version."""
    config = {"policy": _first_policy(cls), "n_timesteps": DEFAULT_TIMESTEPS, "n_envs": 1}
    return config | _plain_defaults(constructors(cls)[:1]) | _inherited_defaults(cls)


def _first_policy(cls: Any) -> str:
    return next(iter(cls.policy_aliases), "MlpPolicy")


def _plain_defaults(chain: list[Any]) -> dict[str, Any]:
    found = {name: one.default for init in chain[::-1] for name, one in inspect.signature(init).parameters.items()}
    plain = {name: value for name, value in found.items() if type(value) in (bool, int, float, str)}
    return {name: value for name, value in plain.items() if name not in _FLAGS and name[0] != "_"}


def _inherited_defaults(cls: Any) -> dict[str, Any]:
    """The defaults that ``**kwargs`` leads to. A subclass may set some itself, so a model without an env is asked."""
    chain, model = constructors(cls), None
    own = inspect.signature(chain[0]).parameters
    inherited = {name: value for name, value in _plain_defaults(chain).items() if name not in own}
    if inherited:
        with suppress(Exception):  # it may have an argument without a default
            model = cls(policy=_first_policy(cls), env=None, device="cpu", _init_setup_model=False)
    in_effect = {name: getattr(model, name, value) for name, value in inherited.items()}
    return {name: value for name, value in in_effect.items() if type(value) in (bool, int, float, str)}


def keys_of(cls: type) -> Keywords:
    own = Keywords.of(cls, passes_on=True)
    kinds = {name: kind for name, kind in own.kinds.items() if name not in _FLAGS}
    noise = _NOISE_KEYS if "action_noise" in kinds else {}
    return Keywords({"policy": set(), **kinds, **noise, **{key: set() for key in _ZOO_KEYS}}, own.is_open)


def check_block(block: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Check one block against ``cls`` and give each value its one spelling. Wrappers are not imported yet."""
    accepted = keys_of(cls)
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
                with blame(key, ValueError):
                    check_net_arch(checked[key].get("net_arch"))
        else:
            checked[key] = _argument(key, value, accepted.kinds.get(key, set()))
    check_sizes(checked, replays="buffer_size" in accepted.kinds)
    return checked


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
        return _named_prior(value)
    if key == "prior" and isinstance(value, list | tuple) and _count_numbers(value) > _MAX_PRIOR_SIZE:
        raise ExperimentError(
            f"a prior in a config may have {_MAX_PRIOR_SIZE:,} numbers; save it with numpy.save, and name the .npy file"
        )
    value = convert(to_number(value) if isinstance(value, list) or not kinds else value, kinds)
    if key == "noise_type" and value is not None and value not in list(_NOISES):
        raise ExperimentError(f"unknown noise_type {value!r}; {suggestion(value, _NOISES)}")
    if type(value) is str and _takes_schedule(key, kinds) and (match := _SCHEDULE.fullmatch(value.strip())):
        if match[1] != "lin":
            raise ExperimentError(f"{key}: unknown schedule {value!r}; the only one is linear, as in 'lin_{match[2]}'")
        with suppress(ValueError):
            if 0 <= parse_schedule(match[0])(1.0) < math.inf:
                return match[0]
        raise ExperimentError(f"{key}: a number of at least 0 must follow 'lin_', got {value!r}")
    if not isinstance(value, Name):
        check_scalar(key, value, kinds)
    return value


def _takes_schedule(key: str, kinds: set[Any]) -> bool:
    return CALLABLE in kinds or key in ZOO_SCHEDULE_KEYS


def _count_numbers(rows: Sequence[Any]) -> int:
    return sum(len(row) if isinstance(row, list | tuple) else 1 for row in rows)


def _named_prior(value: str) -> str:
    """
    A function's dotted name, or else an absolute path, since a run may be resumed from another folder.

    By then the file may be gone: a checkpoint holds the prior.
    """
    path = Path(value).expanduser()
    is_dotted = "." in value and all(part.isidentifier() for part in value.split("."))
    is_file = path.suffix in (".zip", ".npy") or os.path.exists(path) or os.path.exists(f"{path}.zip")
    return Name(value) if isinstance(value, Name) or (is_dotted and not is_file) else str(path.resolve())


def prior_path(config: dict[str, Any]) -> Path | None:
    """The file or run folder that ``prior`` names, if it names one."""
    prior = config.get("prior")
    return Path(prior) if type(prior) is str and prior != "uniform" else None


def model_arguments(config: dict[str, Any], cls: Any, action_space: gym.Space | None = None) -> dict[str, Any]:
    """Build the objects that a checked config describes, as keyword arguments for ``cls``. A prior stays a path."""
    kinds, inherited = Keywords.of(cls).kinds, _inherited_defaults(cls)
    arguments = {}
    for key, value in config.items():
        # A subclass that passes an argument to its base itself would get it twice.
        if key in _ZOO_KEYS or key in _NOISE_KEYS or (key in inherited and value == inherited[key]):
            continue
        with blame(key):
            arguments[key] = import_name(value) if key == "policy" and "." in value else to_objects(value, key)
        key_kinds = kinds.get(key, set())
        # A class that takes the string gets the string: our own then save it as plain data.
        if type(value) is str and value.startswith("lin_") and _takes_schedule(key, key_kinds) and str not in key_kinds:
            arguments[key] = parse_schedule(value)
    if arguments.get("policy_kwargs"):
        policy = cls.policy_aliases.get(arguments["policy"], arguments["policy"])
        with blame("policy_kwargs"):
            keywords = Keywords.of(policy)
            if issubclass(cls, SoftOffPolicyAlgorithm) and gym.spaces.Discrete in cls._action_spaces:
                keywords.kinds.update(dueling={bool}, layer_norm={bool})  # The model takes them itself.
            arguments["policy_kwargs"] = keywords.fit(arguments["policy_kwargs"])
    if config.get("noise_type"):
        if not isinstance(action_space, gym.spaces.Box) or "noise_std" not in config:
            raise ExperimentError("noise_type needs noise_std, and an env with Box actions")
        shape = action_space.shape
        arguments["action_noise"] = _NOISES[config["noise_type"]](np.zeros(shape), np.full(shape, config["noise_std"]))
    return arguments
