"""A slippery grid world, drawn as text."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from sb3_softrl.common.rules import FRACTION
from sb3_softrl.envs.tabular_env import TabularEnv
from sb3_softrl.tabular import TabularMDP
from sb3_softrl.tabular.plotting import MOVES

_LAYOUT = (
    "....G",
    ".##..",
    ".....",
    ".#.X.",
    "S....",
)
_REWARDS = {"S": 0.0, ".": 0.0, "#": 0.0, "G": 1.0, "X": -1.0}


class GridWorld(TabularEnv):
    """A walk on a grid. The state is ``row·columns + column``; the actions are left, down, right and up.

    A move into a wall or off the edge stays put. There is no time limit.

    :param layout: One string per row: ``S`` a start (several are equally likely), ``.`` floor, ``#`` a wall, ``G`` a
        goal and ``X`` a pit. A goal or a pit ends the episode. Any other character is floor, and needs a reward.
    :param slip: The probability of moving sideways instead, half to each side.
    :param step_reward: Paid on every step.
    :param rewards: Paid in addition, by the character of the cell where a step ends. ``G`` is 1 and ``X`` is −1 unless
        they are given here.
    """

    shape: tuple[int, int]
    """(rows, columns)."""
    cells: np.ndarray
    """The character of each state, (S,)."""
    walls: np.ndarray
    """Booleans, (S,). A wall is a state that cannot be entered, and counts as terminal in ``mdp``."""

    def __init__(
        self,
        layout: Sequence[str] = _LAYOUT,
        *,
        slip: float = 0.0,
        step_reward: float = 0.0,
        rewards: Mapping[str, float] | None = None,
    ) -> None:
        if isinstance(layout, str) or len({len(row) for row in layout}) != 1:
            raise ValueError(f"layout must be a list of strings of one length, got {layout!r}")
        FRACTION("slip", slip)
        payments = {**_REWARDS, **(rewards or {})}
        characters = "".join(layout)
        if unknown := sorted(set(characters) - set(payments)):
            raise ValueError(f"layout has the unknown cell {unknown[0]!r}: give it an entry in rewards")
        if "S" not in characters:
            raise ValueError("layout needs a start, 'S'")

        self.shape = (len(layout), len(layout[0]))
        self.cells = np.array(list(characters))
        self.walls = self.cells == "#"
        transitions = self._transitions(slip)
        arrival = step_reward + np.array([payments[cell] for cell in characters], dtype=float)
        starts = self.cells == "S"
        terminal = np.isin(self.cells, ["G", "X", "#"])
        super().__init__(TabularMDP(transitions, (transitions > 0) * arrival, starts / starts.sum(), terminal))

    def _transitions(self, slip: float) -> sparse.csr_array:
        states = np.arange(len(self.cells))[:, None]
        rows, columns = np.divmod(states, self.shape[1])
        down, right = np.transpose(MOVES)
        neighbours = np.ravel_multi_index((rows + down, columns + right), self.shape, mode="clip")
        neighbours = np.where(self.walls[neighbours], states, neighbours)

        # (S, A, 3): the intended move, between the two at right angles to it.
        next_states = neighbours[:, [[(action + turn) % 4 for turn in (-1, 0, 1)] for action in range(4)]]
        probabilities = np.tile([slip / 2, 1 - slip, slip / 2], neighbours.size)
        pairs = np.repeat(np.arange(neighbours.size), 3)
        return sparse.csr_array((probabilities, (pairs, next_states.ravel())), (neighbours.size, len(states)))
