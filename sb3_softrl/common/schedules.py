"""Settings that may change over a run: a number, a function of the remaining progress, or ``"lin_0.1"``."""

from functools import lru_cache

from stable_baselines3.common.utils import LinearSchedule

from sb3_softrl.common.rules import Schedulable as Schedulable
from sb3_softrl.common.rules import is_schedule as is_schedule
from sb3_softrl.common.rules import linear_start
from sb3_softrl.common.rules import value_at as value_at


@lru_cache
def parse_schedule(text: str) -> LinearSchedule:
    """``"lin_X"`` as SB3's schedule. Anything else is a ``ValueError``."""
    return LinearSchedule(linear_start(text), 0.0, 1.0)


def ever_positive(setting: Schedulable) -> bool:
    """Whether a setting is above 0 at any of 101 evenly spaced points of a run."""
    return setting == "auto" or any(value_at(setting, percent / 100) > 0 for percent in range(100, -1, -1))
