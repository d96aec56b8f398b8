"""A stack of torch layers as the kernels run it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import nn

from sb3_softrl.agent.dueling import Dueling
from sb3_softrl.common.observations import Observations, count_rows, select_rows
from sb3_softrl.engines.fast.columns import Columns, plain
from sb3_softrl.engines.fast.coverage import alpha_of
from sb3_softrl.engines.fast.flat import FlatWeights, aligned_zeros
from sb3_softrl.engines.fast.kernels import activations, compiling, mlp
from sb3_softrl.engines.fast.kernels.losses import Targets

# Pieces of a batch, each with what the layers computed on it.
Traces = list[tuple[slice, np.ndarray]]

NO_NUMBERS, NO_INDICES, NO_MASKS = np.zeros(0, np.float32), np.zeros((0, 0), np.int64), np.zeros((0, 0), bool)
# Python cannot answer Ctrl-C during a kernel's call, so each takes about this many multiplications at most.
_WORK = 2**27
_FLOAT = np.dtype(np.float32)
_ACTIVATIONS = {nn.Tanh: activations.TANH, nn.ReLU: activations.LEAKY, nn.LeakyReLU: activations.LEAKY}
_ACTIVATIONS |= {nn.ELU: activations.ELU, Dueling: activations.DUELING, type(None): activations.LINEAR}


class Network:
    """
    :param gradient: The vector, laid out like the weights, to which gradients are added.
    :param sources: As in ``Mlp``. By default the params are the last layer's outputs.
    """

    def __init__(
        self,
        stack: Sequence[Any],
        columns: Columns,
        weights: FlatWeights,
        gradient: np.ndarray,
        sources: Sequence[int] | None = None,
    ) -> None:
        self._kernels, layers, row = compiling.load(), [], 0
        for linear, after in zip_longest(stack[::2], stack[1::2]):
            (n_out, n_in), alpha = linear.weight.shape, alpha_of(after)
            layers.append((n_in, n_out, weights.start_of(linear.weight), row, _ACTIVATIONS[type(after)], alpha))
            row += n_in
        n_used = n_out - (type(after) is Dueling)
        table, places = np.array(layers, mlp.LAYER), np.array(sources or range(n_used), np.int64)
        self.n_params, self._columns, height = len(places), columns, row + n_out
        if table["n_in"].tolist() != [np.maximum(columns.categories, 1).sum(), *table["n_out"][:-1]] or (
            places.max() != n_used - 1
        ):
            raise ValueError(f"The layers {stack} do not fit each other, or the observation and action spaces")
        # A narrow network's chunk stays in the first-level cache, and a wide one's weights are read half as often.
        width = 64 if table["n_out"].max() <= 128 else 128
        scratch = aligned_zeros((2 * height + 4 * self.n_params + 3) * width)
        self.mlp = mlp.Mlp(table, weights.data, gradient, columns.categories, places, scratch, height, width)
        #: The most rows for one call of a kernel.
        self.piece = max(1, _WORK // int(table["n_in"] @ table["n_out"]) // width) * width

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        return ((first, min(first + self.piece, stop)) for first in range(start, stop, self.piece))

    def params(self, observations: Observations, traces: Traces | None = None) -> np.ndarray:
        """(n, n_params). ``traces`` receives what derivatives need."""
        n_rows = count_rows(observations) if self._columns.keys else len(observations)
        params = np.empty((n_rows, self.n_params), _FLOAT)
        if traces is None and n_rows <= self.piece:
            self._kernels.evaluate(self.mlp, self._columns.of(observations), params, NO_NUMBERS)
            return params
        for first, stop in self.pieces(0, n_rows):
            rows, trace = slice(first, stop), NO_NUMBERS
            if traces is not None:
                traces.append((rows, trace := aligned_zeros(self.mlp.height * mlp.padded(stop - first))))
            self._kernels.evaluate(self.mlp, self._columns.of(select_rows(observations, rows)), params[rows], trace)
        return params

    def pull_back(self, traces: Traces, in_params: np.ndarray) -> None:
        """Turn a gradient in the params into one in the weights, and add it to the gradient."""
        for rows, trace in traces:
            self._kernels.pull_back(self.mlp, trace, plain(in_params[rows], 2))

    def push_forward(self, traces: Traces, direction: np.ndarray) -> np.ndarray:
        """How fast the params change as the weights move along ``direction``."""
        changes = np.empty((traces[-1][0].stop, self.n_params), np.float32)
        for rows, trace in traces:
            self._kernels.push_forward(self.mlp, trace, plain(direction), changes[rows])
        return changes

    def add_squared_error(self, steps: Targets, start: int, stop: int, scale: float) -> float:
        if stop - start <= self.piece:
            return self._kernels.add_squared_error(self.mlp, steps, start, stop, scale)
        return sum(
            self._kernels.add_squared_error(self.mlp, steps, *piece, scale) for piece in self.pieces(start, stop)
        )
