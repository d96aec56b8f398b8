"""The few operations that NumPy and PyTorch spell differently, so that a formula is written once for both.

Acting runs the formulas on arrays, which is quicker. Losses and exported agents run them on tensors.
"""

import sys
from typing import Any

import numpy as np

#: A NumPy array or a tensor.
Array = Any


def is_numpy(array: Array) -> bool:
    return isinstance(array, (np.ndarray, np.generic))


def library(array: Array) -> Any:
    """``numpy`` or ``torch``."""
    return np if is_numpy(array) else sys.modules["torch"]


def like(reference: Array, values: Any) -> Array:
    """``values`` in the library and on the device of ``reference``. ``None`` stays."""
    if values is None or is_numpy(reference):
        return values
    values = np.array(values) if isinstance(values, np.ndarray) and not values.flags.writeable else values
    return sys.modules["torch"].as_tensor(values, device=reference.device)


def as_numpy(array: Array) -> np.ndarray:
    return array if is_numpy(array) else array.detach().cpu().numpy()


def astype(array: Array, dtype: Any) -> Array:
    """To one of NumPy's types."""
    if is_numpy(array):
        return array.astype(dtype, copy=False)
    return array.to(getattr(sys.modules["torch"], np.dtype(dtype).type.__name__))  # A dtype's `name` is slow.


def largest(array: Array) -> Array:
    """Along the last axis, which is kept."""
    return np.maximum.reduce(array, axis=-1, keepdims=True) if is_numpy(array) else array.amax(dim=-1, keepdim=True)


def pick(rows: Array, columns: Array) -> Array:
    """From (n, A) and (n, k), the entries of each row at its own columns."""
    return rows[np.arange(len(rows))[:, None], columns] if is_numpy(rows) else rows.gather(1, columns)


def softplus(array: Array) -> Array:
    """``log(1 + eˣ)``."""
    if is_numpy(array):
        return np.maximum(array, 0) + np.log1p(np.exp(-np.abs(array)))
    return sys.modules["torch"].nn.functional.softplus(array)


def by_column(rows: Array) -> Array:
    """The same values. NumPy reduces many short rows far sooner if they are stored by column."""
    return np.asfortranarray(rows) if is_numpy(rows) and rows.shape[-1] < 20 else rows


def log_softmax(logits: Array) -> Array:
    """Along the last axis."""
    if not is_numpy(logits):
        return logits.log_softmax(dim=-1)
    logits = by_column(logits)
    shifted = logits - largest(logits)
    shifted -= np.log(np.add.reduce(np.exp(shifted), axis=-1, keepdims=True))
    return shifted
