"""What each argument may be. A name means the same in every algorithm, so one table serves them all."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import get_device

from sb3_softrl.common.schedules import parse_schedule

# Takes an argument's name and value. Returns the value, with a whole float such as 1e5 as an int, or raises.
Rule = Callable[[str, Any], Any]


def number(description: str, accepts: Callable[[float], bool], whole: bool = False) -> Rule:
    def rule(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be {description}, got {value!r}")
        if not accepts(float(value)) or (whole and not float(value).is_integer()):
            raise ValueError(f"{name} must be {description}, got {value!r}")
        return int(value) if whole else float(value)  # type: ignore[call-overload]

    return rule


def integer(least: int) -> Rule:
    return number(f"an integer of at least {least}", lambda x: x >= least, whole=True)


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if value is None else rule(name, value)


def schedulable(rule: Rule, first: Rule | None = None) -> Rule:
    """A number that satisfies ``rule``, or a schedule whose first value satisfies ``first``, by default the same."""

    def check(name: str, value: Any) -> Any:
        schedule = value
        if isinstance(value, str):
            try:
                schedule = parse_schedule(value)
            except ValueError:
                raise ValueError(f"{name} must be a number, a schedule or like 'lin_0.1', got {value!r}") from None
        if not callable(schedule):
            return rule(name, value)
        (first or rule)(f"the first value of the schedule {name}={value!r}", float(schedule(1.0)))
        return value

    return check


def one_of(*choices: str) -> Rule:
    def rule(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
        return value

    return rule


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _train_freq(name: str, value: Any) -> Any:
    if isinstance(value, TrainFreq):
        return value
    if not isinstance(value, tuple | list):
        return integer(1)(name, value)
    if len(value) != 2:
        raise ValueError(f"{name} must be a number of steps or a pair such as (1, 'episode'), got {value!r}")
    return integer(1)(name, value[0]), one_of("step", "episode")(f"the unit of {name}", value[1])


def check_net_arch(net_arch: Any) -> None:
    for part in net_arch.values() if isinstance(net_arch, dict) else [net_arch]:
        for width in part if isinstance(part, list | tuple) else ():
            if isinstance(width, Real) and (width < 1 or width % 1):
                raise ValueError(f"each width in net_arch must be a whole number of at least 1, got {net_arch!r}")


def _policy_kwargs(name: str, value: dict[str, Any]) -> dict[str, Any]:
    check_net_arch(value.get("net_arch"))
    return value


FINITE = number("a finite number", math.isfinite)
POSITIVE = number("a positive number", lambda x: 0 < x < math.inf)
NON_NEGATIVE = number("a finite number of at least 0", lambda x: 0 <= x < math.inf)
FRACTION = number("between 0 and 1", lambda x: 0 <= x <= 1)

RULES: dict[str, Rule] = {
    "baseline": one_of("value", "mean", "none"),
    "batch_size": integer(1),
    "buffer_size": integer(1),
    "cg_damping": NON_NEGATIVE,
    "cg_max_steps": integer(1),
    # rl_zoo3 loads models for evaluation with a schedule of 0 here.
    "clip_range": optional(schedulable(POSITIVE, first=NON_NEGATIVE)),
    "clip_range_vf": optional(schedulable(POSITIVE)),
    "engine": one_of("auto", "autograd", "numpy"),
    "ent_coef": schedulable(FINITE),
    "exploration_final_eps": FRACTION,
    "exploration_fraction": FRACTION,
    "exploration_initial_eps": FRACTION,
    "gae_lambda": FRACTION,
    "gamma": FRACTION,
    "gradient_steps": integer(-1),
    "kl_coef": schedulable(NON_NEGATIVE),
    "kl_target": optional(schedulable(POSITIVE)),
    "learning_rate": optional(schedulable(NON_NEGATIVE)),
    "learning_starts": integer(0),
    "line_search_max_iter": integer(1),
    "line_search_shrinking_factor": number("above 0 and below 1", lambda x: 0 < x < 1),
    "max_episode_steps": integer(1),
    "max_grad_norm": number("a positive number, or inf for no clipping", lambda x: x > 0),
    "munchausen": number("at least 0 and below 1", lambda x: 0 <= x < 1),
    "n_critic_updates": integer(0),
    "n_epochs": integer(1),
    "n_steps": integer(1),
    "normalize_advantage": flag,
    "optimize_memory_usage": flag,
    "policy_kwargs": _policy_kwargs,
    "returns": one_of("to_go", "episode"),
    "rms_prop_eps": POSITIVE,
    "sde_sample_freq": integer(-1),
    "seed": optional(number("an integer from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, whole=True)),
    "stats_window_size": integer(1),
    "sub_sampling_factor": integer(1),
    "target_entropy": optional(FINITE),
    "target_kl": optional(schedulable(POSITIVE)),
    "target_update_interval": integer(1),
    "tau": FRACTION,
    "temperature": schedulable(NON_NEGATIVE),
    "train_freq": _train_freq,
    "use_rms_prop": flag,
    "use_sde": flag,
    "vf_coef": NON_NEGATIVE,
}


def check_verbose(value: Any) -> int:
    return int(value) if isinstance(value, bool) else integer(-1)("verbose", value)


def check_device(value: Any) -> th.device:
    try:
        return get_device(value)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or another PyTorch device, got {value!r}") from None


def check_arguments(model: object, rules: Mapping[str, Rule]) -> None:
    """Apply its rule to each argument that ``model`` holds."""
    attributes = vars(model)
    for name, rule in rules.items():
        attribute = "_stats_window_size" if name == "stats_window_size" else name
        if attribute in attributes:
            attributes[attribute] = rule(name, attributes[attribute])


def copy_kwargs(name: str, kwargs: Any) -> dict[str, Any]:
    """A copy down through nested dicts, since SB3 writes into the ones it is given."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"{name} must be a dict, got {kwargs!r}")
    return {key: copy_kwargs(key, item) if type(item) is dict else item for key, item in (kwargs or {}).items()}
