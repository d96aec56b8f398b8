"""Proportional prioritised replay (Schaul et al. 2016), for SB3's plain buffers.

The buffer holds the state, so that its file does: ``priorities``, (steps, envs), and ``priority_marks``.
"""

from typing import Any

import numpy as np

# Two levels of sums, each over this many entries of the level below, leave a thousand numbers of a million to search.
_FAN = 32
# No step's error counts as less than this share of its batch's mean error, so that any may be drawn again.
_FLOOR = 0.01


class Priorities:
    """The sums by which steps are drawn. A row is ``step·n_envs + env``."""

    def __init__(self, buffer: Any) -> None:
        size = buffer.buffer_size * buffer.n_envs
        self._buffer, self._leaves = buffer, np.zeros(-(-size // _FAN**2) * _FAN**2)
        if hasattr(buffer, "priorities"):
            self._leaves[:size] = buffer.priorities.ravel()
        else:  # The position and the size that the buffer was last seen with, and the highest priority so far.
            buffer.priority_marks = 0, 0, 0.0
        buffer.priorities = self._leaves[:size].reshape(buffer.buffer_size, buffer.n_envs)
        self._lower = self._leaves.reshape(-1, _FAN)
        self._middle = self._lower.sum(axis=1).reshape(-1, _FAN)
        self._top = self._middle.sum(axis=1)

    def serves(self, buffer: Any) -> bool:
        return buffer is self._buffer and buffer.priorities.base is self._leaves

    def _add_up(self, groups: np.ndarray) -> None:
        self._middle.reshape(-1)[groups] = np.add.reduce(self._lower.take(groups, axis=0), axis=1)
        groups = groups // _FAN
        self._top[groups] = np.add.reduce(self._middle.take(groups, axis=0), axis=1)

    def _fill(self, first_step: int, stop_step: int, priority: float) -> None:
        first, stop = first_step * self._buffer.n_envs, stop_step * self._buffer.n_envs
        if first < stop:
            self._leaves[first:stop] = priority
            self._add_up(np.arange(first // _FAN, (stop - 1) // _FAN + 1))

    def _admit(self) -> None:
        """Steps that have been added since the last draw get the highest priority so far."""
        buffer, size = self._buffer, self._buffer.size()
        position, known, highest = buffer.priority_marks
        if size < known:  # It has been reset.
            self._fill(0, known, 0)
            position = known = 0
        wrapped = buffer.pos < position or size == buffer.buffer_size > known
        self._fill(position, size if wrapped else buffer.pos, highest or 1)
        self._fill(0, buffer.pos if wrapped else 0, highest or 1)
        buffer.priority_marks = buffer.pos, size, highest

    def draw(self, count: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows, each with probability P, and their weights ``(N·P)^−β``, which at β = 1 undo the priorities."""
        self._admit()
        draws, ends = 1 - rng.random((3, count)), self._top.cumsum()
        rows = ends.searchsorted(draws[0] * ends[-1])
        for level, shares in ((self._middle, draws[1]), (self._lower, draws[2])):
            sums = level.take(rows, axis=0).cumsum(axis=1)
            rows = rows * _FAN + (sums >= (shares * sums[:, -1])[:, None]).argmax(axis=1)
        stored = self._buffer.size() * self._buffer.n_envs
        return rows, ((self._leaves.take(rows) * (stored / ends[-1])) ** -beta).astype(np.float32)

    def update(self, rows: np.ndarray, errors: np.ndarray, alpha: float) -> None:
        """A step's priority is ``|error|^α``."""
        sizes = np.abs(errors, dtype=np.float64)
        priorities = (sizes + (_FLOOR * np.add.reduce(sizes) / len(sizes) or 1e-30)) ** alpha
        position, size, highest = self._buffer.priority_marks
        self._buffer.priority_marks = position, size, max(highest, top := float(np.maximum.reduce(priorities)))
        if not highest:  # Only now are the errors' units known.
            self._fill(0, size, top)
        self._leaves[rows] = priorities
        self._add_up(rows // _FAN)
