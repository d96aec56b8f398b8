"""A multilayer perceptron: forward, backward and forward-mode derivatives."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import DUELING, ONE, ZERO, activate, duel, duel_back, times_derivative
from sb3_softrl.engines.fast.kernels.compiling import array, inner, kernel, record
from sb3_softrl.engines.fast.kernels.layer_norm import norm_backward, norm_forward, norm_push
from sb3_softrl.engines.fast.kernels.machine import Floats, at, start_of
from sb3_softrl.engines.fast.kernels.products import TILE, add_inner_products, add_product, dot, fill, total, transpose

# `start` is the place of its weight in the vector, and the bias follows. `row` is that of its input in a trace.
# It is a LayerNorm if `norm` is set, and otherwise Linear.
_WHOLE = ("n_in", "n_out", "start", "row", "norm", "activation")
LAYER = np.dtype([*((name, np.int64) for name in _WHOLE), ("alpha", float32), ("epsilon", float32)], align=True)
#: The source of a param that is always 0. Below it, ``CONSTANT − 1 − i`` stands for ``weights[i]``, as for log σ.
CONSTANT = -1
# Up to this many rows go through one by one, which is quicker than filling a tile with padding.
_FEW = 3


class Mlp(NamedTuple):
    """A function from rows of columns to rows of params.

    A trace holds, for a chunk of samples, the encoded input and then each layer's output: ``height`` rows in all.
    """

    layers: Any
    weights: Any
    gradient: Any  # like `weights`
    categories: Any  # for each column: the size of its one-hot code, or 0 for a number
    sources: Any  # for each param: its row among the last layer's outputs, or see CONSTANT
    input_units: Any  # the centre, the gain and the limit of each encoded input, as in `Frame`
    output_units: Any  # the shift and the scale of each output of the last layer
    scratch: Any  # a trace, the derivatives at each of its numbers, room for a loss's Chunk, and four spare rows
    height: int
    width: int  # the samples in a chunk


NUMBERS, INDICES, ROWS = array(float32), array(np.int64), array(float32, 2)
MLP = record(Mlp, array(LAYER), NUMBERS, NUMBERS, INDICES, INDICES, array(float, 2), ROWS, NUMBERS, int, int)


@inner
def padded(count: int) -> int:
    return (count + TILE - 1) // TILE * TILE


@inner
def _spare(net: Mlp) -> Floats:
    return at(start_of(net.scratch), len(net.scratch) - 4 * net.width)


@inner
def _rescale(net: Mlp, outputs: Floats, n: int, shifted: bool) -> None:
    for i in range(net.output_units.shape[1]):
        row, shift, scale = at(outputs, i * n), net.output_units[0, i] if shifted else ZERO, net.output_units[1, i]
        for j in range(n):
            row[j] = row[j] * scale + shift


@inner
def forward(net: Mlp, columns: np.ndarray, first: int, count: int, trace: Floats, n: int) -> Floats:
    """Fill a trace of ``n`` samples from ``count`` rows of ``columns``, and return where the outputs are."""
    if columns.shape[1] != len(net.categories) or first < 0 or first + count > len(columns):
        raise ValueError("The observations do not have the shape of the observation space")
    fill(trace, net.layers[0].n_in * n, ZERO)
    row = 0
    for column in range(len(net.categories)):
        size, x = net.categories[column], at(trace, row * n)
        centre, gain, limit = net.input_units[0, row], net.input_units[1, row], net.input_units[2, row]
        for j in range(count):
            value = columns[first + j, column]
            if size == 0:
                z = (value - centre) * gain
                x[j] = limit if z > limit else -limit if z < -limit else z
            elif value >= ZERO and value < size:
                x[int(value) * n + j] = ONE
            else:
                raise ValueError("A discrete observation lies outside the observation space")
        row += size if size else 1

    for index in range(len(net.layers)):  # y = f(W·x + b)
        layer = net.layers[index]
        x, weight = at(trace, layer.row * n), at(start_of(net.weights), layer.start)
        y, bias = at(x, layer.n_in * n), at(weight, layer.n_out * layer.n_in)
        if layer.norm:
            norm_forward(x, y, weight, layer.n_in, n, layer.epsilon, _spare(net))
        elif n == 1:
            for i in range(layer.n_out):
                y[i] = bias[i] + dot(at(weight, i * layer.n_in), x, layer.n_in)
        else:
            for i in range(layer.n_out):
                fill(at(y, i * n), n, bias[i])
            add_product(y, weight, layer.n_in, 1, x, layer.n_out, layer.n_in, n)
        if index == len(net.layers) - 1:
            _rescale(net, y, n, True)
        activate(layer.activation, layer.alpha, y, layer.n_out * n)
        if layer.activation == DUELING:
            duel(y, layer.n_out - 1, n)
    return y


@inner
def output_slopes(net: Mlp, n: int) -> Floats:
    """Where :func:`backward` reads the gradient in the outputs. It is cleared."""
    last = net.layers[len(net.layers) - 1]
    slopes = at(start_of(net.scratch), net.height * net.width + (last.row + last.n_in) * n)
    fill(slopes, last.n_out * n, ZERO)
    return slopes


@inner
def input_slopes(net: Mlp, n_inputs: int, n: int) -> Floats:
    """Where :func:`backward` leaves the gradient in the last ``n_inputs`` encoded inputs."""
    return at(start_of(net.scratch), net.height * net.width + (net.layers[0].n_in - n_inputs) * n)


@inner
def backward(net: Mlp, trace: Floats, n: int, n_inputs: int, to_weights: bool) -> None:
    """From the gradient in the outputs: find that in the last inputs, and add that in the weights to theirs."""
    slopes = at(start_of(net.scratch), net.height * net.width)
    for back in range(len(net.layers)):
        layer = net.layers[len(net.layers) - 1 - back]
        x, in_x = at(trace, layer.row * n), at(slopes, layer.row * n)
        y, in_y = at(x, layer.n_in * n), at(in_x, layer.n_in * n)
        in_weight = at(start_of(net.gradient), layer.start)
        in_bias = at(in_weight, layer.n_out * layer.n_in)
        times_derivative(layer.activation, layer.alpha, y, in_y, layer.n_out * n)
        if layer.activation == DUELING:
            duel_back(in_y, layer.n_out - 1, n)
        if back == 0:
            _rescale(net, in_y, n, False)
        weight = at(start_of(net.weights), layer.start)
        if layer.norm:
            norm_backward(x, in_x, in_y, weight, in_weight, to_weights, layer.n_in, n, layer.epsilon, _spare(net))
            continue
        if to_weights and (layer.n_in % TILE or layer.n_out < TILE):  # ∂W = ∂y·xᵀ
            add_inner_products(in_weight, in_y, x, layer.n_out, layer.n_in, n)
        elif to_weights:
            transpose(in_x, x, layer.n_in, n)  # `in_x` is not in use yet.
            add_product(in_weight, in_y, n, 1, in_x, layer.n_out, n, layer.n_in)
        for i in range(layer.n_out if to_weights else 0):
            in_bias[i] += total(at(in_y, i * n), n)
        skipped = 0 if layer.row else layer.n_in - n_inputs  # ∂x = Wᵀ·∂y
        fill(at(in_x, skipped * n), (layer.n_in - skipped) * n, ZERO)
        add_product(
            at(in_x, skipped * n), at(weight, skipped), 1, layer.n_in, in_y, layer.n_in - skipped, layer.n_out, n
        )


@inner
def read_params(
    net: Mlp, weights: Floats, outputs: Floats, n: int, count: int, params: Floats, down: int, across: int
) -> None:
    """Write param p of sample j to ``params[p·down + j·across]``."""
    for p in range(len(net.sources)):
        source, row = net.sources[p], at(params, p * down)
        value, given = weights[CONSTANT - 1 - source] if source < CONSTANT else ZERO, at(outputs, source * n)
        for j in range(count):
            row[j * across] = given[j] if source > CONSTANT else value


@inner
def write_slopes(net: Mlp, count: int, in_params: Floats, down: int, across: int) -> None:
    """The transpose of :func:`read_params`: it leaves for :func:`backward` the gradient in the outputs."""
    in_outputs = output_slopes(net, padded(count))
    for p in range(len(net.sources)):
        source, row = net.sources[p], at(in_params, p * down)
        if source > CONSTANT:
            for j in range(count):
                in_outputs[source * padded(count) + j] = row[j * across]
        elif source < CONSTANT:
            added = ZERO
            for j in range(count):
                added += row[j * across]
            net.gradient[CONSTANT - 1 - source] += added


@inner
def _check(net: Mlp, params: np.ndarray, traces: np.ndarray) -> None:
    if params.shape[1] != len(net.sources) or len(traces) != net.height * padded(len(params)):
        raise ValueError("The params or the traces do not fit the network")


@kernel(MLP, ROWS, ROWS, NUMBERS)
def evaluate(net: Mlp, columns: np.ndarray, params: np.ndarray, traces: np.ndarray) -> None:
    """Write the params of each row. Unless ``traces`` is empty, it receives the trace of each chunk."""
    n_rows, n_params, kept = len(params), len(net.sources), len(traces) > 0
    if params.shape[1] != n_params or (kept and len(traces) != net.height * padded(n_rows)):
        raise ValueError("The params or the traces do not fit the network")
    width = net.width if kept or n_rows > _FEW else 1
    for first in range(0, n_rows, width):
        count = min(width, n_rows - first)
        n = min(width, padded(count))
        trace = at(start_of(traces), first * net.height) if kept else start_of(net.scratch)
        outputs = forward(net, columns, first, count, trace, n)
        read_params(net, start_of(net.weights), outputs, n, count, at(start_of(params), first * n_params), 1, n_params)


@kernel(MLP, NUMBERS, ROWS, ROWS, bool)
def pull_back(net: Mlp, traces: np.ndarray, in_params: np.ndarray, in_inputs: np.ndarray, to_weights: bool) -> None:
    """Add ``Jᵀ·in_params`` to the gradient, where J is the Jacobian of the params at :func:`evaluate`'s traces.

    ``in_inputs`` receives the gradient in as many of the last inputs as it has columns.
    """
    _check(net, in_params, traces)
    n_inputs, skipped = in_inputs.shape[1], net.layers[0].n_in - in_inputs.shape[1]
    if len(in_inputs) != len(in_params) or skipped < 0:
        raise ValueError("The inputs do not fit the network")
    for first in range(0, len(in_params), net.width):
        count = min(net.width, len(in_params) - first)
        write_slopes(net, count, at(start_of(in_params), first * len(net.sources)), 1, len(net.sources))
        backward(net, at(start_of(traces), first * net.height), padded(count), n_inputs, to_weights)
        for k in range(n_inputs):
            slopes = input_slopes(net, n_inputs - k, padded(count))
            for j in range(count):
                in_inputs[first + j, k] = slopes[j] * net.input_units[1, skipped + k]


@kernel(MLP, NUMBERS, NUMBERS, ROWS)
def push_forward(net: Mlp, traces: np.ndarray, direction: np.ndarray, changes: np.ndarray) -> None:
    """Write ``J·direction``: how fast the params change as the weights move along ``direction``."""
    _check(net, changes, traces)
    last = net.layers[len(net.layers) - 1]
    if len(direction) < last.start + last.n_out * (last.n_in + 1):
        raise ValueError("The direction does not fit the network")
    for first in range(0, len(changes), net.width):
        count = min(net.width, len(changes) - first)
        n, trace = padded(count), at(start_of(traces), first * net.height)
        for index in range(len(net.layers)):  # ẏ = f'·(Ẇ·x + ḃ + W·ẋ)
            layer = net.layers[index]
            x, x_change = at(trace, layer.row * n), at(start_of(net.scratch), layer.row * n)
            y, y_change = at(x, layer.n_in * n), at(x_change, layer.n_in * n)
            weight, weight_change = at(start_of(net.weights), layer.start), at(start_of(direction), layer.start)
            if layer.norm:
                norm_push(x, x_change, y_change, weight, weight_change, layer.n_in, n, layer.epsilon, _spare(net))
            else:
                for i in range(layer.n_out):
                    fill(at(y_change, i * n), n, weight_change[layer.n_out * layer.n_in + i])
                add_product(y_change, weight_change, layer.n_in, 1, x, layer.n_out, layer.n_in, n)
                if index:
                    add_product(y_change, weight, layer.n_in, 1, x_change, layer.n_out, layer.n_in, n)
            times_derivative(layer.activation, layer.alpha, y, y_change, layer.n_out * n)
        _rescale(net, y_change, n, False)
        if last.activation == DUELING:
            duel(y_change, last.n_out - 1, n)
        rows = at(start_of(changes), first * len(net.sources))
        read_params(net, start_of(direction), y_change, n, count, rows, 1, len(net.sources))
