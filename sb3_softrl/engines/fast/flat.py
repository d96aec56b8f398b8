"""Torch parameters as views of a flat NumPy vector, so that both libraries see one memory."""

from collections.abc import Sequence
from ctypes import addressof, c_char
from itertools import accumulate, pairwise

import numpy as np
import torch as th
from torch.autograd.graph import increment_version


def aligned_zeros(size: int) -> np.ndarray:
    """They start a cache line, for SIMD."""
    spare = np.zeros(size + 15, np.float32)
    start = -addressof(c_char.from_buffer(spare.data)) % 64 // 4
    return spare[start : start + size]


def adopt(view: np.ndarray, tensor: th.Tensor | None) -> th.Tensor:
    """A tensor on the memory of ``view``, holding the value of ``tensor``."""
    if tensor is not None:
        view[...] = tensor.detach().numpy()
    return th.from_numpy(view)


class FlatWeights:
    """Moves parameters into one vector, ``data``, and leaves each of them a view of its part."""

    def __init__(self, parameters: Sequence[th.Tensor]) -> None:
        self.parameters = list(parameters)
        self.indices = {parameter: index for index, parameter in enumerate(parameters)}
        #: Parameter i lies from ``ends[i]`` to ``ends[i + 1]``.
        self.ends = list(accumulate((parameter.numel() for parameter in parameters), initial=0))
        self.data = aligned_zeros(self.ends[-1])
        for parameter, view in zip(parameters, self.views(self.data), strict=True):
            parameter.data = adopt(view, parameter)

    def start_of(self, parameter: th.Tensor) -> int:
        return self.ends[self.indices[parameter]]

    def views(self, vector: np.ndarray) -> list[np.ndarray]:
        """A vector like ``data``, cut into the shapes of the parameters."""
        spans = zip(self.parameters, pairwise(self.ends), strict=True)
        return [vector[start:stop].reshape(parameter.shape) for parameter, (start, stop) in spans]

    def mark_changed(self) -> None:
        """Tell autograd of a write, so that a graph built before it fails and gives no stale gradient."""
        increment_version(self.parameters)
