"""A stack of torch layers as the kernels run it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from sb3_softrl.agent.edges import Edge, Frame
from sb3_softrl.agent.networks import Stack
from sb3_softrl.agent.q_networks import Dueling
from sb3_softrl.engines.coverage import alpha_of, paired, weights_of
from sb3_softrl.engines.fast.columns import Columns, plain
from sb3_softrl.engines.fast.flat import FlatWeights, aligned_zeros
from sb3_softrl.engines.fast.kernels import activations, compiling, mlp
from sb3_softrl.engines.fast.kernels.losses import Targets

# Pieces of a batch, each with what the layers computed on it.
Traces = list[tuple[slice, np.ndarray]]

NO_NUMBERS, NO_ROWS = np.zeros(0, np.float32), np.zeros((0, 0), np.float32)
NO_INDICES, NO_MASKS = np.zeros((0, 0), np.int64), np.zeros((0, 0), bool)
# Python cannot answer Ctrl-C during a kernel's call, so each takes about this many multiplications at most.
_WORK = 2**27
_FLOAT = np.dtype(np.float32)
_ACTIVATIONS = {nn.Tanh: activations.TANH, nn.ReLU: activations.LEAKY, nn.LeakyReLU: activations.LEAKY}
_ACTIVATIONS |= {nn.ELU: activations.ELU, Dueling: activations.DUELING, type(None): activations.LINEAR}


class CompiledNetwork:
    """
    :param flat: The vector in which the stack's weights lie together.
    :param gradient: The one, laid out alike, to which their gradients are added.
    """

    def __init__(self, stack: Stack, columns: Columns, flat: FlatWeights, gradient: np.ndarray) -> None:
        self._kernels, self._columns, self.n_actions = compiling.load(), columns, stack.n_actions
        own = [flat.indices[parameter] for parameter in weights_of(stack)]
        #: Which of the vector's parameters are this network's.
        self.tensors = np.isin(np.arange(len(flat.parameters)), own)
        span, layers, row = slice(flat.ends[own[0]], flat.ends[own[-1] + 1]), [], 0
        for layer, after in (pairs := paired(stack.layers)):
            n_out, n_in, start = layer.weight.shape[0], layer.weight.shape[-1], flat.start_of(layer.weight) - span.start
            shape = n_in, n_out, start, row, type(layer) is nn.LayerNorm, _ACTIVATIONS[type(after)]
            layers.append((*shape, alpha_of(after), getattr(layer, "eps", 0)))
            row += n_in
        self._first, self._last = pairs[0][0], pairs[-1][0]
        table, sources = np.array(layers, mlp.LAYER), _sources(stack, n_out - (type(after) is Dueling))
        categories = np.append(columns.categories, np.zeros(stack.n_actions, np.int64))
        if table["n_in"].tolist() != [np.maximum(categories, 1).sum(), *table["n_out"][:-1]]:
            raise ValueError(f"The layers {stack.layers} do not fit each other, or the observation and action spaces")
        self.n_outputs, height = len(sources), row + n_out
        # A narrow network's chunk stays in the first-level cache, and a wide one's weights are read half as often.
        width = 64 if table["n_out"].max() <= 128 else 128
        scratch = aligned_zeros((2 * height + 4 * self.n_outputs + 7) * width)
        units = np.zeros((3, table["n_in"][0])), np.zeros((2, n_out), np.float32)
        self.mlp = mlp.Mlp(table, flat.data[span], gradient[span], categories, sources, *units, scratch, height, width)
        #: The most rows for one call of a kernel.
        self.piece = max(1, _WORK // int(table["n_in"] @ table["n_out"]) // width) * width

    def take_units(self, edges: Mapping[nn.Module, Edge], frame: Frame) -> None:
        inputs = edges[self._first].input_units(frame) if self._first in edges else (0, 1, np.inf)
        outputs = edges[self._last].output_units(frame) if self._last in edges else (0, 1)
        for row, values in zip([*self.mlp.input_units, *self.mlp.output_units], [*inputs, *outputs], strict=True):
            row[:] = values
        if self._columns.centres_itself:
            self.mlp.input_units[0] = 0

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        return ((first, min(first + self.piece, stop)) for first in range(start, stop, self.piece))

    def outputs(self, columns: np.ndarray, traces: Traces | None = None) -> np.ndarray:
        """(n, n_outputs). ``traces`` receives what derivatives need."""
        outputs = np.empty((len(columns), self.n_outputs), _FLOAT)
        if traces is None and len(columns) <= self.piece:
            self._kernels.evaluate(self.mlp, columns, outputs, NO_NUMBERS)
            return outputs
        for first, stop in self.pieces(0, len(columns)):
            rows, trace = slice(first, stop), NO_NUMBERS
            if traces is not None:
                traces.append((rows, trace := aligned_zeros(self.mlp.height * mlp.padded(stop - first))))
            self._kernels.evaluate(self.mlp, columns[rows], outputs[rows], trace)
        return outputs

    def pull_back(
        self, traces: Traces, slopes: np.ndarray, to_actions: bool = False, to_weights: bool = True
    ) -> np.ndarray:
        """From a gradient in the outputs: add the one in the weights to theirs, and return any in the actions."""
        slopes = plain(slopes.reshape(-1, slopes.shape[-1]), 2)
        in_actions = np.empty((len(slopes), self.n_actions * to_actions), _FLOAT)
        for rows, trace in traces:
            self._kernels.pull_back(self.mlp, trace, slopes[rows], in_actions[rows], to_weights)
        return in_actions

    def push_forward(self, traces: Traces, direction: np.ndarray) -> np.ndarray:
        """How fast the outputs change as the weights move along ``direction``."""
        changes = np.empty((traces[-1][0].stop, self.n_outputs), _FLOAT)
        for rows, trace in traces:
            self._kernels.push_forward(self.mlp, trace, plain(direction), changes[rows])
        return changes

    def add_squared_error(self, steps: Targets, start: int, stop: int, scale: float) -> float:
        if stop - start <= self.piece:
            return self._kernels.add_squared_error(self.mlp, steps, start, stop, scale)
        return sum(
            self._kernels.add_squared_error(self.mlp, steps, *piece, scale) for piece in self.pieces(start, stop)
        )


def _sources(stack: Any, width: int) -> np.ndarray:
    """Where each output comes from, as in ``Mlp``. The appended parameter is the first of the weights."""
    if stack.binary:
        return np.array([index // 2 if index % 2 else mlp.CONSTANT for index in range(2 * width)], np.int64)
    appended = range(0 if stack.appended is None else stack.appended.numel())
    return np.array([*range(width), *(mlp.CONSTANT - 1 - index for index in appended)], np.int64)
