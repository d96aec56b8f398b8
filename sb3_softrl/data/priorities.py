"""Proportional prioritised replay (Schaul et al. 2016), for SB3's plain buffers.

The buffer holds the state, so that its file does: ``priorities``, (steps, envs), and ``priority_marks``.
"""

from typing import Any

import numpy as np

# Two levels of sums, each over this many entries of the level below, leave a thousand numbers of a million to search.
_FAN = 32
# No step's error counts as less than this share of its batch's mean error, so that any may be drawn again.
_FLOOR = 0.01
# A product with this gives a row's running sums, several times sooner than `cumsum`.
_RUNNING = np.triu(np.ones((_FAN, _FAN), np.float32))


def _sums(rows: np.ndarray) -> np.ndarray:
    """Each is rounded alike whatever the other rows are, so that a tree built from a file is the one that was saved."""
    return np.einsum("ij->i", rows)


class Priorities:
    """The sums by which steps are drawn. A row is ``step·n_envs + env``."""

    def __init__(self, buffer: Any) -> None:
        size = buffer.buffer_size * buffer.n_envs
        self._buffer, self._leaves = buffer, np.zeros(-(-size // _FAN**2) * _FAN**2, np.float32)
        if hasattr(buffer, "priorities"):
            self._leaves[:size] = buffer.priorities.ravel()
        else:  # The position and the size that the buffer was last seen with, and the highest priority so far.
            buffer.priority_marks = 0, 0, 0.0
        buffer.priorities = self._leaves[:size].reshape(buffer.buffer_size, buffer.n_envs)
        self._lower = self._leaves.reshape(-1, _FAN)
        self._middle = _sums(self._lower).reshape(-1, _FAN)
        self._top = _sums(self._middle)

    def serves(self, buffer: Any) -> bool:
        return buffer is self._buffer and buffer.priorities.base is self._leaves

    def _add_up(self, groups: np.ndarray) -> None:
        self._middle.reshape(-1)[groups] = _sums(self._lower.take(groups, axis=0))
        upper = groups // _FAN if len(groups) < len(self._top) // 4 else slice(None)
        self._top[upper] = _sums(self._middle[upper])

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
        draws, ends = 1 - rng.random((3, count)), self._top.cumsum(dtype=np.float64)
        rows = ends.searchsorted(np.sort(draws[0]) * ends[-1])  # In order, the searches take a fraction of the time.
        rng.shuffle(rows)
        for level, shares in zip((self._middle, self._lower), draws[1:].astype(np.float32), strict=True):
            sums = level.take(rows, axis=0) @ _RUNNING
            rows = rows * _FAN + (sums >= (shares * sums[:, -1])[:, None]).argmax(axis=1)
        stored = self._buffer.size() * self._buffer.n_envs
        return rows, (self._leaves.take(rows) * np.float32(stored / ends[-1])) ** np.float32(-beta)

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
