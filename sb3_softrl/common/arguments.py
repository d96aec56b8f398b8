"""Rules for what an argument may be. Each class lists those of its own arguments."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import get_device

from sb3_softrl.common.rules import FINITE as FINITE
from sb3_softrl.common.rules import FRACTION as FRACTION
from sb3_softrl.common.rules import GRADIENT_NORM as GRADIENT_NORM
from sb3_softrl.common.rules import NON_NEGATIVE as NON_NEGATIVE
from sb3_softrl.common.rules import POSITIVE as POSITIVE
from sb3_softrl.common.rules import Rule as Rule
from sb3_softrl.common.rules import integer as integer
from sb3_softrl.common.rules import is_auto as is_auto
from sb3_softrl.common.rules import number as number
from sb3_softrl.common.rules import optional as optional
from sb3_softrl.common.rules import or_auto as or_auto
from sb3_softrl.common.rules import schedulable as schedulable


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


def train_frequency(name: str, value: Any) -> TrainFreq:
    if isinstance(value, TrainFreq):
        return value
    pair = value if isinstance(value, tuple | list) else (value, "step")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a number of steps or a pair such as (1, 'episode'), got {value!r}")
    unit = one_of("step", "episode")(f"the unit of {name}", pair[1])
    return TrainFreq(integer(1)(name, pair[0]), TrainFrequencyUnit(unit))


def check_net_arch(net_arch: Any) -> None:
    for part in net_arch.values() if isinstance(net_arch, dict) else [net_arch]:
        for width in part if isinstance(part, list | tuple) else ():
            if isinstance(width, Real) and (width < 1 or width % 1):
                raise ValueError(f"each width in net_arch must be a whole number of at least 1, got {net_arch!r}")


def policy_arguments(name: str, value: dict[str, Any]) -> dict[str, Any]:
    check_net_arch(value.get("net_arch"))
    return value


def check_verbose(value: Any) -> int:
    return int(value) if isinstance(value, bool) else integer(-1)("verbose", value)


def check_device(value: Any) -> th.device:
    try:
        return get_device(value)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or another PyTorch device, got {value!r}") from None


def arguments_of(cls: type) -> set[str]:
    """The names that a constructor takes, following ``**kwargs`` into the bases."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(base).parameters.values()
        names |= {parameter.name for parameter in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def attribute_of(argument: str) -> str:
    """SB3 keeps two arguments under other names."""
    return {"policy": "policy_class", "stats_window_size": "_stats_window_size"}.get(argument, argument)


def check_arguments(model: object, rules: Mapping[str, Rule]) -> None:
    """Apply its rule to each argument that ``model`` holds."""
    attributes = vars(model)
    for name, rule in rules.items():
        if (attribute := attribute_of(name)) in attributes:
            attributes[attribute] = rule(name, attributes[attribute])


class Assignments:
    """Notices which of a model's attributes have been assigned to, in a microsecond or two."""

    def __init__(self, model: object, names: Iterable[str]) -> None:
        #: The values when they were last looked at.
        self.seen = {name: vars(model).get(name) for name in names}
        self._absent = self.seen.keys() - vars(model)
        self._read = itemgetter(*(self.seen.keys() - self._absent))
        self._values = self._read(vars(model))

    def changed(self, model: object) -> set[str]:
        try:
            if self._read(vars(model)) == self._values and vars(model).keys().isdisjoint(self._absent):
                return set()
        except (KeyError, RuntimeError, ValueError):  # One has been deleted, or has become an array.
            pass
        now = vars(model).get
        others = {name: old for name, old in self.seen.items() if now(name) is not old}
        return {name for name, old in others.items() if not isinstance(old, Real | str) or now(name) != old}


def copy_kwargs(name: str, kwargs: Any) -> dict[str, Any]:
    """A copy down through nested dicts, since SB3 writes into the ones it is given."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"{name} must be a dict, got {kwargs!r}")
    return {key: copy_kwargs(key, item) if type(item) is dict else item for key, item in (kwargs or {}).items()}
