"""Which inputs a step gets."""

from collections.abc import Iterable, Mapping, Set, Sized
from functools import lru_cache
from typing import Any

import numpy as np
import torch as th


def check_inputs(name: str, inputs: Any) -> Any:
    """Something that gives a row for its position. A data set is not read yet."""
    if not isinstance(inputs, Sized) or isinstance(inputs, str | Mapping | Set) or hasattr(inputs, "columns"):
        advice = '. For a DataFrame, pass frame.to_dict("records"), and for a DatasetDict, one split'
        raise TypeError(
            f"{name} must be a list, an array, a tensor or a data set with a length, got a {type(inputs).__name__}"
            + advice * (isinstance(inputs, Mapping) or hasattr(inputs, "columns"))
        )
    if len(inputs) == 0:
        raise ValueError(f"{name} is empty. If the sampler needs no input, pass [None].")
    by_label = hasattr(inputs, "iloc") or isinstance(inputs, th.utils.data.IterableDataset)
    return list(inputs) if by_label or not hasattr(inputs, "__getitem__") else inputs  # type: ignore[call-overload]


def shuffled_rows(size: int, seed: int, positions: Iterable[int]) -> list[int]:
    """The rows at these positions of an endless stream that goes through all rows, each time in a new order."""
    return [int(_order(size, seed, position // size)[position % size]) for position in positions]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng([seed, lap]).permutation(size)


def repeated(inputs: Any, rows: Iterable[int], times: int, device: th.device) -> Any:
    """Each of the rows ``times`` times in a row: from a tensor or an array the same, and otherwise a list."""
    if not isinstance(inputs, th.Tensor | np.ndarray):
        return [one for row in rows for one in [inputs[row]] * times]
    batch = inputs[[row for row in rows for _ in range(times)]]
    return batch.to(device) if isinstance(batch, th.Tensor) else batch
