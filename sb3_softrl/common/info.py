"""The numbers in a step's info."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_NUMBERS = (int, float, np.number, np.bool_)


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are one finite number, less the one that a VecEnv adds."""
    given = {key: value for key, value in info.items() if isinstance(value, _NUMBERS) and abs(float(value)) < 1e150}
    return {str(key): float(value) for key, value in given.items() if key != "TimeLimit.truncated"}


def means_of(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """For each key, over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key, value in row.items():
            columns.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in columns.items()}


def record_all(logger: Any, figures: Mapping[str, float]) -> None:
    """SB3 writes keys into a CSV file unquoted, and its table fails on two long ones that begin alike."""
    for key, value in figures.items():
        plain = re.sub(r"[^\w./ -]", "_", key)
        logger.record(plain, value, exclude=("stdout", "log") if len(plain.partition("/")[2]) > 32 else None)
