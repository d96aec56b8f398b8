"""Settings that may change over a run: a number, a function of the remaining progress, or ``"lin_0.1"``."""

from collections.abc import Callable
from functools import lru_cache

from stable_baselines3.common.utils import LinearSchedule

Schedulable = float | str | Callable[[float], float]


@lru_cache
def parse_schedule(text: str) -> LinearSchedule:
    """rl_zoo3's ``"lin_X"``: from X at the start of a run to 0 at its end. Anything else is a ``ValueError``."""
    if not text.startswith("lin_"):
        raise ValueError(f"not a schedule: {text!r}")
    return LinearSchedule(float(text.removeprefix("lin_")), 0.0, 1.0)


def value_at(setting: Schedulable, progress_remaining: float) -> float:
    if type(setting) is float:
        return setting
    if isinstance(setting, str):
        setting = parse_schedule(setting)
    return float(setting(progress_remaining) if callable(setting) else setting)


def is_schedule(setting: Schedulable) -> bool:
    return isinstance(setting, str) or callable(setting)


def ever_positive(setting: Schedulable) -> bool:
    """Whether a setting is above 0 at any of 101 evenly spaced points of a run."""
    return any(value_at(setting, percent / 100) > 0 for percent in range(100, -1, -1))
