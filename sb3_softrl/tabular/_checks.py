"""Checks of the arrays that the exact solvers are given."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# Loose enough for probabilities that were computed in float32.
SUM_TOLERANCE = 1e-5


def as_floats(name: str, value: ArrayLike) -> np.ndarray:
    """A float64 copy, so that the caller's array is neither changed nor shared."""
    try:
        return np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error


def locate(axes: tuple[str, ...], index: Any) -> str:
    """For example ``" at state 3, action 1"``."""
    parts = [f"{axis} {int(i)}" for axis, i in zip(axes, index, strict=False)]
    return " at " + ", ".join(parts) if parts else ""


def check_finite(name: str, array: np.ndarray, axes: tuple[str, ...]) -> None:
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"{name} must be finite, got {array[tuple(bad[0])]}{locate(axes, bad[0])}")


def normalized(name: str, array: np.ndarray, axes: tuple[str, ...]) -> np.ndarray:
    """Check that the last axis holds probabilities, and remove the rounding error from their sum."""
    check_finite(name, array, axes)
    if len(bad := np.argwhere(array < 0)):
        raise ValueError(f"{name} must not be negative, got {array[tuple(bad[0])]}{locate(axes, bad[0])}")
    totals = array.sum(axis=-1, keepdims=True)
    if len(bad := np.argwhere(np.abs(totals - 1) > SUM_TOLERANCE)):
        raise ValueError(f"{name} must sum to 1, got {totals[tuple(bad[0])]:.8g}{locate(axes[:-1], bad[0])}")
    return array / totals
