"""Which inputs a step gets."""

from collections.abc import Iterable, Mapping, Set, Sized
from functools import lru_cache
from typing import Any

import numpy as np
import torch as th


def check_inputs(name: str, inputs: Any) -> Any:
    """A tensor or an array as it is, and any other sequence as a list."""
    if not isinstance(inputs, Sized) or isinstance(inputs, str | Mapping | Set) or hasattr(inputs, "columns"):
        raise TypeError(f"{name} must be a list, an array or a tensor of inputs, got a {type(inputs).__name__}")
    if len(inputs) == 0:
        raise ValueError(f"{name} is empty. If the sampler needs no input, pass [None].")
    return inputs if isinstance(inputs, th.Tensor | np.ndarray) else list(inputs)  # type: ignore[call-overload]


def shuffled_rows(size: int, seed: int, positions: Iterable[int]) -> list[int]:
    """The rows at these positions of an endless stream that goes through all rows, each time in a new order."""
    return [int(_order(size, seed, position // size)[position % size]) for position in positions]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng([seed, lap]).permutation(size)


def repeated(inputs: Any, rows: Iterable[int], times: int, device: th.device) -> Any:
    """Each of the rows ``times`` times in a row, in the same kind of container."""
    rows = [row for row in rows for _ in range(times)]
    if isinstance(inputs, th.Tensor):
        return inputs[rows].to(device)
    return inputs[rows] if isinstance(inputs, np.ndarray) else [inputs[row] for row in rows]
