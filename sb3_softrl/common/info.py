"""The numbers in a step's info."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

#: A cost may pass its limit by this share.
TOLERANCE = 0.05
_NUMBERS = (int, float, np.number, np.bool_)


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are one finite number, less the one that a VecEnv adds."""
    given = {key: value for key, value in info.items() if isinstance(value, _NUMBERS) and abs(float(value)) < 1e150}
    return {str(key): float(value) for key, value in given.items() if key != "TimeLimit.truncated"}


def means_of(rows: Collection[Mapping[str, float]]) -> dict[str, float]:
    """A row that lacks a key counts as 0, since envs often report an event only when it happens."""
    return {key: sum(row.get(key, 0) for row in rows) / len(rows) for key in {key: 0 for row in rows for key in row}}


def excess_over(limits: Mapping[str, float] | None, info: Mapping[str, Mapping[str, float]]) -> float:
    """How far an evaluation's costs are beyond the tolerance, in shares of their limits. It is 0 if all are kept."""
    over = ((info.get(key, {}).get("sum", 0) - limit) / (abs(limit) or 1) for key, limit in (limits or {}).items())
    return sum(max(share - TOLERANCE, 0.0) for share in over)


def record_all(logger: Any, figures: Mapping[str, float]) -> None:
    """SB3 writes keys into a CSV file unquoted, and its table fails on two long ones that begin alike."""
    for key, value in figures.items():
        plain = re.sub(r"[^\w./ -]", "_", key)
        logger.record(plain, value, exclude=("stdout", "log") if len(plain.partition("/")[2]) > 32 else None)
