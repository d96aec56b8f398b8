"""Rules for a numeric argument, and the value of one that follows a schedule. Nothing here needs SB3."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

# A number, a function of the remaining progress, or "lin_0.1".
Schedulable = float | str | Callable[[float], float]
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


def is_auto(value: Any) -> bool:
    return type(value) is str and value == "auto"


def or_auto(rule: Rule) -> Rule:
    return lambda name, value: value if is_auto(value) else rule(name, value)


def schedulable(rule: Rule, first: Rule | None = None) -> Rule:
    """A number that satisfies ``rule``, or a schedule whose first value satisfies ``first``, by default the same."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, str):
            try:
                linear_start(value)
            except ValueError:
                raise ValueError(f"{name} must be a number, a schedule or like 'lin_0.1', got {value!r}") from None
        if not is_schedule(value):
            return rule(name, value)
        try:
            start = value_at(value, 1.0)
        except TypeError as error:
            raise TypeError(
                f"The schedule {name} must take the remaining progress, and give a number: {error}"
            ) from error
        (first or rule)(f"the first value of the schedule {name}={value!r}", start)
        return value

    return check


FINITE = number("a finite number", math.isfinite)
POSITIVE = number("a positive number", lambda x: 0 < x < math.inf)
NON_NEGATIVE = number("a finite number of at least 0", lambda x: 0 <= x < math.inf)
FRACTION = number("between 0 and 1", lambda x: 0 <= x <= 1)
GRADIENT_NORM = number("a positive number, or inf for no clipping", lambda x: x > 0)


def linear_start(text: str) -> float:
    """The X of rl_zoo3's ``"lin_X"``, which falls from X to 0 over a run. Anything else is a ``ValueError``."""
    if not text.startswith("lin_"):
        raise ValueError(f"not a schedule: {text!r}")
    return float(text.removeprefix("lin_"))


def value_at(setting: Schedulable, progress_remaining: float) -> float:
    if type(setting) is float:
        return setting
    if isinstance(setting, str):
        start = linear_start(setting)
        return start - min(1 - progress_remaining, 1) * start
    return float(setting(progress_remaining) if callable(setting) else setting)


def is_schedule(setting: Schedulable) -> bool:
    return isinstance(setting, str) or callable(setting)
