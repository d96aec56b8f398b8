"""Observations together with what a recurrent policy remembers."""

from typing import Any

import numpy as np

from sb3_softrl.common.observations import Observations, select_rows


class Sequences:
    """Stands for a batch of observations wherever an agent or an engine takes one.

    :param memory: (n, slots, layers, size), from before each step: the actor's h and c, then any critic's.
    :param order: A row goes on from the one whose number is lower by 1, if the batch has that. Only otherwise is its
        memory read. ``None`` makes each row a step of its own.
    """

    def __init__(self, observations: Observations, memory: np.ndarray, order: np.ndarray | None = None) -> None:
        self.observations, self.memory, self.order = observations, memory, order
        #: Where the rows are single steps, the agent leaves here the memory after them.
        self.after: Any = None

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, index: Any) -> "Sequences":
        order = None if self.order is None else self.order[index]
        return Sequences(select_rows(self.observations, index), self.memory[index], order)

    def stretches(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """All the rows, in runs of ``size`` consecutive steps. The cuts and the order of the runs are random."""
        rows = np.roll(np.argsort(self.order), rng.integers(len(self)))  # type: ignore[arg-type]
        return [rows[start : start + size] for start in rng.permutation(range(0, len(self), size))]


def order_of(memory: np.ndarray) -> np.ndarray:
    """The ``order`` of (T, N) steps. A blank memory breaks it, since the step before has left nothing there."""
    blank: Any = ~memory.reshape(*memory.shape[:2], -1).any(axis=2)
    return np.cumsum(1 + blank, axis=0) + np.arange(blank.shape[1]) * (2 * len(blank) + 1)


def recalled(memory: np.ndarray | None, starts: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The envs' memory for their next step: blank where an episode starts, or if there is none of this shape."""
    if memory is None or memory.shape != (len(starts), *shape):
        return np.zeros((len(starts), *shape), np.float32)
    return np.where(starts[:, None, None, None], np.float32(0), memory) if starts.any() else memory


def from_state(state: Any, episode_start: Any, n_rows: int, layers: int, size: int) -> np.ndarray:
    """The actor's memory from the arguments of sb3-contrib's ``predict``."""
    starts = np.zeros(n_rows, bool) if episode_start is None else np.ravel(episode_start).astype(bool)
    if len(starts) != n_rows:
        raise ValueError(f"episode_start must have a flag for each of {n_rows} observations, got {len(starts)}")
    if state is None:
        return recalled(None, starts, (2, layers, size))
    if (shapes := [np.shape(part) for part in state] if np.iterable(state) else state) != [(layers, n_rows, size)] * 2:
        raise ValueError(
            f"state must be what predict last returned: two arrays of the shape {(layers, n_rows, size)}, got {shapes}"
        )
    return recalled(np.asarray(state, np.float32).transpose(2, 0, 1, 3), starts, (2, layers, size))


def as_state(memory: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.ascontiguousarray(memory[:, slot].swapaxes(0, 1)) for slot in range(2))


def observations_in(batch: Any) -> Observations:
    return batch.observations if type(batch) is Sequences else batch
