"""Whether arrays hold elements of a space."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.observations import Observations


def bounds_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each number in an element, as flat vectors."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    low = np.zeros_like(counts := choices_of(space)) + np.ravel(getattr(space, "start", 0))
    return low, low + counts - 1


def choices_of(space: Any) -> np.ndarray:
    """The number of values that each dimension can take. A Box has no such dimension."""
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", [])).astype(np.int64)


def codes_of(space: Any, values: np.ndarray) -> np.ndarray:
    """Elements of a discrete space counted from 0, (n, dimensions)."""
    return values.reshape(len(values), -1).astype(np.int64, copy=False) - bounds_of(space)[0]


def columns_of(space: Any, actions: np.ndarray) -> np.ndarray:
    """Where each action's choices stand in a mask, (n, dimensions)."""
    counts = choices_of(space)
    return codes_of(space, actions) + (np.cumsum(counts) - counts)


def is_member(values: np.ndarray, low: Any, high: Any, whole: bool) -> np.ndarray:
    """For each number. A bound of a Box holds to single precision."""
    if not whole:
        return (values >= low - 1e-6 * np.abs(low)) & (values <= high + 1e-6 * np.abs(high))
    inside = (values >= low) & (values <= high)
    return inside & (values % 1 == 0) if values.dtype.kind == "f" else inside


def is_permitted(space: Any, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return np.asarray(np.take_along_axis(masks, columns_of(space, actions), axis=1).all(axis=1))


def require_rows(name: str, values: np.ndarray, valid: np.ndarray, rule: str) -> None:
    if not valid.all():
        row = int(valid.reshape(len(valid), -1).all(axis=1).argmin())
        raise ValueError(f"{name}[{row}] is {np.array2string(values[row], threshold=20)}, but {rule}")


def as_members(name: str, space: Any, batch: Observations, n_rows: int, bounded: bool = False) -> Observations:
    """A batch in the type of its space. It must lie within a Box only if ``bounded``."""
    if isinstance(space, spaces.Dict):
        if not isinstance(batch, dict) or batch.keys() != space.keys():
            raise ValueError(f"{name} must be a dict of arrays with the keys {list(space)}")
        return {key: as_members(f"{name}[{key!r}]", part, batch[key], n_rows) for key, part in space.items()}
    values, is_box = np.asarray(batch), isinstance(space, spaces.Box)
    if values.shape != (n_rows, *space.shape) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be numbers of the shape {(n_rows, *space.shape)}, got {values.dtype} of {values.shape}"
        )
    if bounded or not is_box:
        inside = is_member(values.reshape(n_rows, -1), *bounds_of(space), whole=space.dtype.kind != "f")
        require_rows(name, values, inside, f"it lies outside {space}")
    values = values.astype(space.dtype, copy=False)
    if values.dtype.kind == "f":
        require_rows(name, values, np.isfinite(values), "it must be finite")
    return values
