"""Building an LSTM policy, and running its LSTM on one step or on many sequences at once."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_softrl.common.structures import leaves_of

# Sequences are padded to one length together, for as long as the padding adds no more than their steps and these.
_SPARE_STEPS = 256


def lstm_arguments(policy_class: type, arguments: dict[str, Any], observation_space: Any) -> dict[str, Any]:
    """``policy_kwargs``, less two of sb3-contrib's traps."""
    arguments = {"enable_critic_lstm": False, **arguments} if arguments.get("shared_lstm") else arguments
    default = getattr(inspect.signature(policy_class).parameters.get("features_extractor_class"), "default", None)
    extractor = arguments.get("features_extractor_class", default)
    if extractor is None or not any(isinstance(leaf, spaces.MultiDiscrete) for _, leaf in leaves_of(observation_space)):
        return arguments
    return arguments | {"features_extractor_class": partial(_with_plain_size, extractor)}


def _with_plain_size(extractor_class: Any, *args: Any, **kwargs: Any) -> Any:
    """SB3 counts a MultiDiscrete's features in a NumPy integer, which an LSTM refuses."""
    extractor = extractor_class(*args, **kwargs)
    extractor._features_dim = int(extractor.features_dim)
    return extractor


def one_step(lstm: nn.LSTM, inputs: th.Tensor, hidden: th.Tensor, cell: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """From (n, features), and h and c as (layers, n, size), to the next h and c. The output is the last layer's h."""
    states = []
    for layer, weights in enumerate(lstm.all_weights):
        states.append(th.lstm_cell(inputs, (hidden[layer], cell[layer]), *weights))
        inputs = th.dropout(states[-1][0], lstm.dropout, lstm.training) if lstm.dropout else states[-1][0]
    return th.stack([h for h, _ in states]), th.stack([c for _, c in states])


class Padding:
    """Rows as padded blocks of sequences. A row goes on from the one whose ``order`` is lower by 1."""

    def __init__(self, order: np.ndarray, device: th.device) -> None:
        rows = np.argsort(order)
        firsts = np.flatnonzero(np.diff(order[rows], prepend=order.min() - 2) != 1)
        lengths = np.diff(firsts, append=len(rows))
        #: For each block, its sequences' first rows, and the row at each (time, sequence). Padding repeats a row.
        self.blocks: list[tuple[np.ndarray, th.Tensor]] = []
        places, filled = np.empty(len(rows), np.int64), 0
        for group in _groups(lengths):
            times = np.arange(lengths[group[0]])[:, None]
            grid, real = rows[firsts[group] + np.minimum(times, lengths[group] - 1)], times < lengths[group]
            places[grid[real]] = filled + np.flatnonzero(real)
            self.blocks.append((grid[0], th.as_tensor(grid.ravel(), device=device)))
            filled += grid.size
        self._places = th.as_tensor(places, device=device)

    def run(self, lstm: nn.LSTM, inputs: th.Tensor, memory: np.ndarray) -> th.Tensor:
        """Each row's output. ``memory`` is (n, 2, layers, size), of which a sequence's first row counts."""
        outputs = []
        for firsts, grid in self.blocks:
            state: Any = inputs.new_tensor(np.ascontiguousarray(memory[firsts].transpose(1, 2, 0, 3))).unbind()
            outputs.append(lstm(inputs.index_select(0, grid).unflatten(0, (-1, len(firsts))), state)[0].flatten(0, 1))
        return th.cat(outputs).index_select(0, self._places)


def _groups(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The sequences, longest first."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        fits = lengths[left[0]] * np.arange(1, len(left) + 1) <= 2 * np.cumsum(lengths[left]) + _SPARE_STEPS
        count = len(left) if fits.all() else int(fits.argmin())
        yield left[:count]
        left = left[count:]
