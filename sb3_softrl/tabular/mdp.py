"""A finite Markov decision process, stored as the list of its possible transitions."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_softrl.tabular._chains import reachable
from sb3_softrl.tabular._checks import SUM_TOLERANCE, as_floats, locate, normalized
from sb3_softrl.tabular._counting import count_dynamics

_AXES = ("state", "action", "next state")


class Outcomes(NamedTuple):
    """Every transition of positive probability, sorted by state and action. Each field is (N,).

    Two entries may share a next state and differ in reward, as when slippery CliffWalking either bumps into the wall
    or falls back to the start. Inference needs ``E exp(r/τ)``, so they are not merged.
    """

    pairs: np.ndarray
    """``state·A + action``."""
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray


class TabularMDP:
    """A finite MDP with S states and A actions. It keeps its own read-only copy of the arguments.

    :param transitions: ``p(s'|s, a)``: dense (S, A, S), or a SciPy sparse (S·A, S) whose row is ``s·A + a``.
    :param rewards: (S, A), or either layout of ``transitions`` if they depend on the next state.
    :param initial: The distribution of the first state, (S,).
    :param terminal: Booleans, (S,). Entering a terminal state ends the episode: it earns no further reward and no
        entropy. Its rows of ``transitions`` and ``rewards`` are ignored, and stored as a free self-loop.
    """

    n_states: int
    n_actions: int
    transitions: sparse.csr_array
    """``p(s'|s, a)``, (S·A, S)."""
    rewards: np.ndarray
    """The expected reward, (S, A)."""
    initial: np.ndarray
    terminal: np.ndarray
    outcomes: Outcomes
    offsets: np.ndarray
    """The outcomes of pair ``i = s·A + a`` are ``offsets[i]:offsets[i + 1]``."""

    def __init__(self, transitions: Any, rewards: Any, initial: ArrayLike, terminal: ArrayLike | None = None) -> None:
        table = _as_table(transitions)
        n_states = table.shape[1]
        n_actions = table.shape[0] // n_states
        outcomes = Outcomes(
            table.row, table.col, table.data, _look_up(rewards, table.row, table.col, n_states, n_actions)
        )
        self._build(n_states, n_actions, outcomes, initial, terminal)

    @classmethod
    def from_env(cls, env: gym.Env) -> "TabularMDP":
        """Read the model of a Gymnasium toy-text env, such as FrozenLake, CliffWalking or Taxi.

        Wrappers are not part of the model. In particular a time limit is not: pass it to a solver as ``horizon``.

        :param env: Its unwrapped env lists ``(probability, next_state, reward, terminated)`` in ``P[state][action]``,
            and has an ``initial_state_distrib``.
        """
        source: Any = env.unwrapped
        name = type(source).__name__
        if isinstance(getattr(source, "mdp", None), cls):
            return source.mdp
        if not (hasattr(source, "P") and hasattr(source, "initial_state_distrib")):
            raise ValueError(f"{name} does not publish its model: from_env needs `P` and `initial_state_distrib`")
        if getattr(source, "fickle_passenger", False):
            raise ValueError("Taxi's table `P` leaves out the passenger's change of mind: use fickle_passenger=False")

        n_states, n_actions = int(source.observation_space.n), int(source.action_space.n)
        entries = [
            (state * n_actions + action, *entry)
            for state in range(n_states)
            for action in range(n_actions)
            for entry in source.P[state][action]
            if entry[0] != 0
        ]
        pairs, probabilities, next_states, rewards, ends = (np.array(column) for column in zip(*entries, strict=True))
        ends = ends.astype(bool)
        terminal = np.zeros(n_states, dtype=bool)
        terminal[next_states[ends]] = True

        # Taxi also enters its final states without ending, but only from states that no episode reaches.
        states = pairs // n_actions
        graph = sparse.csr_array((probabilities[~ends], (states[~ends], next_states[~ends])), (n_states, n_states))
        visited = reachable(graph, np.asarray(source.initial_state_distrib) > 0)
        if len(mixed := np.flatnonzero(visited & terminal)):
            raise ValueError(
                f"{name} ends the episode in state {mixed[0]} only some of the time: give those endings their own state"
            )

        mdp = cls.__new__(cls)
        outcomes = Outcomes(pairs, next_states, probabilities, rewards)
        mdp._build(n_states, n_actions, outcomes, source.initial_state_distrib, terminal)
        return mdp

    @classmethod
    def from_dataset(cls, dataset: Any) -> "TabularMDP":
        """Count the starts, the moves and the mean rewards of a dataset with Discrete observations and actions.

        A pair that was never seen stays in its state and earns the lowest logged reward; in a visited state that gives
        a warning. Where episodes terminate in no state of their own, one terminal state is added after the others.
        """
        mdp = cls(*count_dynamics(dataset))
        mdp._labels = dataset.labels
        return mdp

    def with_rewards(self, rewards: Any) -> "TabularMDP":
        """The same dynamics with other rewards, in any layout that the constructor takes."""
        return TabularMDP(self.transitions, rewards, self.initial, self.terminal)

    def __repr__(self) -> str:
        return f"TabularMDP({self.n_states} states, {self.n_actions} actions, {self.terminal.sum()} terminal)"

    def _build(
        self, n_states: int, n_actions: int, outcomes: Outcomes, initial: ArrayLike, terminal: ArrayLike | None
    ) -> None:
        self.n_states, self.n_actions = n_states, n_actions
        self._labels: dict[str, list[str]] = {}  # of the table that it was counted from
        self.initial = _as_initial(initial, n_states)
        self.terminal = _as_terminal(terminal, n_states)
        self.outcomes = _checked(_absorbed(outcomes, self.terminal, n_actions), n_states, n_actions)

        pairs, next_states, probabilities, rewards = self.outcomes
        n_pairs = n_states * n_actions
        self.offsets = np.searchsorted(pairs, np.arange(n_pairs + 1))
        self.transitions = sparse.csr_array((probabilities, (pairs, next_states)), (n_pairs, n_states))
        self.rewards = np.bincount(pairs, probabilities * rewards, n_pairs).reshape(n_states, n_actions)
        for array in (self.initial, self.terminal, self.offsets, self.rewards, self.transitions.data, *self.outcomes):
            array.flags.writeable = False


def _as_table(transitions: Any) -> sparse.coo_array:
    """The non-zero entries, as (S·A, S)."""
    if sparse.issparse(transitions):
        shape = transitions.shape
        if len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
            raise ValueError(f"sparse transitions must have shape (states·actions, states), got {shape}")
    else:
        transitions = as_floats("transitions", transitions)
        shape = transitions.shape
        if len(shape) != 3 or 0 in shape or shape[0] != shape[2]:
            raise ValueError(f"dense transitions must have shape (states, actions, states), got {shape}")
        transitions = transitions.reshape(-1, shape[2])
    table = sparse.csr_array(transitions, dtype=np.float64, copy=True)
    table.sum_duplicates()
    table.eliminate_zeros()
    return table.tocoo()


def _look_up(rewards: Any, pairs: np.ndarray, next_states: np.ndarray, n_states: int, n_actions: int) -> np.ndarray:
    """The reward of each outcome."""
    if sparse.issparse(rewards):
        if rewards.shape == (n_states * n_actions, n_states):
            return sparse.csr_array(rewards)[pairs, next_states]
    else:
        rewards = as_floats("rewards", rewards)
        if rewards.shape == (n_states, n_actions):
            return rewards.ravel()[pairs]
        if rewards.shape == (n_states, n_actions, n_states):
            return rewards.reshape(-1, n_states)[pairs, next_states]
    raise ValueError(
        f"with {n_states} states and {n_actions} actions, rewards must have shape {(n_states, n_actions)}, "
        f"{(n_states, n_actions, n_states)} or, if sparse, {(n_states * n_actions, n_states)}; got {rewards.shape}"
    )


def _as_initial(initial: ArrayLike, n_states: int) -> np.ndarray:
    initial = as_floats("initial", initial)
    if initial.shape != (n_states,):
        raise ValueError(f"initial must hold one probability per state, shape {(n_states,)}, got {initial.shape}")
    return normalized("initial", initial, _AXES[:1])


def _as_terminal(terminal: ArrayLike | None, n_states: int) -> np.ndarray:
    flags = np.zeros(n_states) if terminal is None else as_floats("terminal", terminal)
    if flags.shape != (n_states,):
        raise ValueError(f"terminal must hold one boolean per state, shape {(n_states,)}, got {flags.shape}")
    if len(bad := np.flatnonzero((flags != 0) & (flags != 1))):
        raise ValueError(f"terminal must hold booleans, got {flags[bad[0]]} at state {bad[0]}")
    return flags.astype(bool)


def _absorbed(outcomes: Outcomes, terminal: np.ndarray, n_actions: int) -> Outcomes:
    """Replace whatever leaves a terminal state by a free self-loop, and sort."""
    kept = ~terminal[outcomes.pairs // n_actions]
    pairs = np.flatnonzero(np.repeat(terminal, n_actions))
    loops = Outcomes(pairs, pairs // n_actions, np.ones(len(pairs)), np.zeros(len(pairs)))
    columns = [np.concatenate([old[kept], new]) for old, new in zip(outcomes, loops, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return Outcomes(*(column[order] for column in columns))


def _checked(outcomes: Outcomes, n_states: int, n_actions: int) -> Outcomes:
    pairs, next_states, probabilities, rewards = outcomes
    for rule, values, valid in (
        ("transitions must be probabilities", probabilities, np.isfinite(probabilities) & (probabilities > 0)),
        ("rewards must be finite (a zero in the prior forbids an action)", rewards, np.isfinite(rewards)),
    ):
        if not valid.all():
            i = valid.argmin()
            raise ValueError(f"{rule}, got {values[i]}{locate(_AXES, (*divmod(pairs[i], n_actions), next_states[i]))}")
    totals = np.bincount(pairs, probabilities, n_states * n_actions)
    if len(bad := np.flatnonzero(np.abs(totals - 1) > SUM_TOLERANCE)):
        raise ValueError(
            f"transitions must sum to 1, got {totals[bad[0]]:.8g}{locate(_AXES, divmod(bad[0], n_actions))}"
        )
    return outcomes._replace(probabilities=probabilities / totals[pairs])
