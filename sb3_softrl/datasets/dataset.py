"""Episodes of logged steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.observations import Observations, map_arrays, select_rows
from sb3_softrl.common.spaces import check_observation_space
from sb3_softrl.common.structures import is_nested, unnested, unnested_space
from sb3_softrl.datasets.columns import Names, encode, read_table
from sb3_softrl.datasets.files import PathOrFile, read_fields, write_fields
from sb3_softrl.datasets.members import as_members, choices_of, is_permitted, require_rows
from sb3_softrl.datasets.summary import summarize

__all__ = ["Dataset"]

_PER_STEP = ("observations", "actions", "rewards", "probabilities", "masks", "times")
_PER_EPISODE = ("episode_lengths", "terminated", "final_observations", "final_masks")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """n logged steps in E episodes, one episode after another. ``print`` gives a summary.

    Make one with :meth:`from_table`, :meth:`collect`, :meth:`from_minari` or :meth:`load`, or from these arrays.
    """

    observation_space: Any
    action_space: Any
    observations: Observations
    """(n, ...), or a dict of such arrays."""
    actions: np.ndarray
    """(n, ...), as the env takes them."""
    episode_lengths: np.ndarray
    """(E,)."""
    terminated: np.ndarray
    """(E,): whether an episode came to its end. Otherwise it was cut off."""
    rewards: np.ndarray | None = None
    """(n,)."""
    probabilities: np.ndarray | None = None
    """(n,): the logger's probability of the action that it took, or its density for a Box."""
    masks: np.ndarray | None = None
    """(n, choices): the actions that were allowed."""
    times: np.ndarray | None = None
    """(n,): numbers or ``datetime64``."""
    final_observations: Observations = None
    """(E, ...): what followed each episode's last step."""
    final_masks: np.ndarray | None = None
    """(E, choices): what was allowed there."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """For each column of labels, the label of each code."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The table's columns behind ``"observation"`` and ``"action"``, and any whose labels were ``"sorted"``."""

    def __post_init__(self) -> None:
        check_observation_space(self.observation_space)
        space = self.action_space
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"action_space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space!r}")
        lengths = np.asarray(self.episode_lengths)
        if lengths.ndim != 1 or not len(lengths) or lengths.dtype.kind not in "iu" or lengths.min() < 1:
            raise ValueError(f"episode_lengths must list whole numbers of at least 1, got {self.episode_lengths!r}")
        box: Any = spaces.Box
        number, flag = box(-np.inf, np.inf, (), np.float64), box(0, 1, (), bool)
        flags = box(0, 1, (int(choices_of(space).sum()),), bool)
        kinds = {"observations": self.observation_space, "actions": space, "terminated": flag, "masks": flags}
        kinds |= {"final_observations": self.observation_space, "final_masks": flags}
        values = vars(self)
        values["episode_lengths"] = lengths.astype(np.int64, copy=False)
        if self.times is not None:
            times = values["times"] = np.asarray(self.times)
            if times.shape != (len(self),) or times.dtype.kind not in "iufMm":
                raise ValueError(f"times must be {len(self)} numbers or dates, got {times.dtype} of {times.shape}")
        for name in (*_PER_STEP[:-1], *_PER_EPISODE[1:]):
            if values[name] is not None or name in ("observations", "actions", "terminated"):
                n_rows = len(self) if name in _PER_STEP else len(lengths)
                values[name] = as_members(name, kinds.get(name, number), values[name], n_rows, name == "actions")
        if (p := self.probabilities) is not None:
            valid = (p > 0) & ((p <= 1) | isinstance(space, spaces.Box))
            require_rows("probabilities", p, valid, "that of a logged action must be in (0, 1], or a density above 0")
        if self.masks is not None:
            require_rows("actions", self.actions, is_permitted(space, self.actions, self.masks), "its mask forbids it")

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        action: str | Sequence[str],
        observation: Names = None,
        reward: str | None = None,
        episode: Names = None,
        time: str | None = None,
        probability: str | None = None,
        terminated: str | None = None,
        masks: Sequence[str] | None = None,
        next_observation: Names = None,
        labels: Mapping[str, Sequence[Any]] | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        decimal: str | None = None,
        time_format: str | None = None,
    ) -> "Dataset":
        """Read a table with one row per step. It needs the ``data`` extra.

        :param table: The path of a CSV or Parquet file, a DataFrame, or a dict of columns.
        :param action: Integers or labels are Discrete, or MultiDiscrete in several columns. Other numbers are a Box.
        :param observation: One column of integers or labels is Discrete. A list is a Box, with labels one-hot.
        :param reward: What the step earned.
        :param episode: The column or columns that name a row's episode. Without it each row is a whole episode.
        :param time: Numbers or dates that order each episode's rows. Without it they must be in order.
        :param probability: The logger's probability of the logged action.
        :param terminated: True in the last row of an episode that came to its end. Without it each was cut off.
        :param masks: One column for each choice, true where it was allowed.
        :param next_observation: The columns of what followed. Within an episode they must match the next row.
        :param labels: For some columns, all their labels in order. By default they are those found, sorted.
        :param observation_space: In place of the space that the columns suggest.
        :param action_space: Likewise.
        :param decimal: ``"."`` or ``","``. The other mark may then stand between thousands.
        :param time_format: The form of the dates in ``time``, such as ``"%d/%m/%y %H:%M"``.
        """
        roles = {"action": action, "observation": observation, "reward": reward, "episode": episode, "time": time}
        roles |= {"probability": probability, "terminated": terminated, "masks": masks}
        roles |= {"next_observation": next_observation}
        return cls(**read_table(table, roles, labels, observation_space, action_space, decimal, time_format))

    @classmethod
    def collect(
        cls, policy: Any, env: Any, episodes: int = 100, *, deterministic: bool = False, seed: int | None = None
    ) -> "Dataset":
        """Play whole episodes, and record each action with the probability that it really had.

        :param policy: A model, probabilities as (A,) or (S, A), or a function. The function maps a batch of
            observations to probabilities, or else one observation to an action, whose probability is then unknown.
        :param env: An env, its id, or a vectorised one. Its ``action_masks()`` are obeyed and recorded.
        :param episodes: How many.
        :param deterministic: Take the most likely action.
        :param seed: For the env and for the actions.
        """
        from sb3_softrl.data.playing import collect  # Only this needs torch.

        return collect(policy, env, episodes, deterministic, seed)

    @classmethod
    def from_minari(cls, dataset: Any) -> "Dataset":
        """Read what ``minari.load_dataset`` returns. It has no masks and no probabilities."""
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
        if not episodes:
            raise ValueError("The Minari dataset holds no steps")
        space, seen = dataset.observation_space, [episode.observations for episode in episodes]
        if is_nested(space):
            space = unnested_space(space)
            seen = [unnested(one, space.spaces) for one in seen]
        check_observation_space(space)

        def observations(rows: slice) -> Observations:
            return map_arrays(lambda *parts: np.concatenate([part[rows] for part in parts]), *seen)

        return cls(
            observation_space=space,
            action_space=dataset.action_space,
            observations=observations(slice(-1)),
            final_observations=observations(slice(-1, None)),
            actions=np.concatenate([episode.actions for episode in episodes]),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
            episode_lengths=np.array([len(episode.rewards) for episode in episodes]),
            terminated=np.array([episode.terminations[-1] for episode in episodes]),
        )

    def save(self, path: PathOrFile) -> None:
        """Write plain arrays, atomically. ``.npz`` is added to a path that has no suffix."""
        write_fields(path, {one.name: getattr(self, one.name) for one in fields(self)})

    @classmethod
    def load(cls, path: PathOrFile) -> "Dataset":
        """Read what :meth:`save` wrote. Nothing is unpickled."""
        return cls(**read_fields(path))

    def __len__(self) -> int:
        return int(self.episode_lengths.sum())

    @property
    def n_episodes(self) -> int:
        """E."""
        return len(self.episode_lengths)

    @property
    def next_observations(self) -> Observations:
        """(n, ...). Without ``final_observations``, an episode's last step repeats its own observation."""
        last = np.cumsum(self.episode_lengths) - 1

        def shifted(now: np.ndarray, final: np.ndarray) -> np.ndarray:
            later = np.roll(now, -1, axis=0)
            later[last] = final
            return later

        final = select_rows(self.observations, last) if self.final_observations is None else self.final_observations
        return map_arrays(shifted, self.observations, final)

    def returns(self, gamma: float = 1.0) -> np.ndarray:
        """Each episode's discounted reward, (E,)."""
        if self.rewards is None:
            raise ValueError("The dataset has no rewards: name their column with reward=")
        starts = np.cumsum(self.episode_lengths) - self.episode_lengths
        times = np.arange(len(self)) - np.repeat(starts, self.episode_lengths)
        return np.add.reduceat(self.rewards * (gamma ** np.arange(times.max() + 1.0))[times], starts)

    def select(self, episodes: Any) -> "Dataset":
        """Some of the episodes, by their numbers, a slice or a flag for each."""
        chosen = np.atleast_1d(np.arange(self.n_episodes)[episodes])
        if not len(chosen):
            raise ValueError("No episode is selected")
        lengths = self.episode_lengths[chosen]
        rows = np.arange(lengths.sum()) + np.repeat(
            np.cumsum(self.episode_lengths)[chosen] - np.cumsum(lengths), lengths
        )
        picks = dict.fromkeys(_PER_STEP, rows) | dict.fromkeys(_PER_EPISODE, chosen)
        present = {name: value for name in picks if (value := getattr(self, name)) is not None}
        return replace(self, **{name: select_rows(value, picks[name]) for name, value in present.items()})

    def split(self, fraction: float = 0.8, *, seed: int | None = None) -> tuple["Dataset", "Dataset"]:
        """Two datasets of whole episodes, drawn at random. The first has this fraction of them, or at least one."""
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be above 0 and below 1, got {fraction}")
        if self.n_episodes < 2:
            raise ValueError("A dataset is split by episode, and this one has only one")
        count = min(max(round(fraction * self.n_episodes), 1), self.n_episodes - 1)
        first = np.random.default_rng(seed).permutation(self.n_episodes) < count
        return self.select(first), self.select(~first)

    def encode(self, table: Any, *, decimal: str | None = None) -> np.ndarray:
        """The rows of another table as a batch of observations, with this one's columns and labels, for ``predict``.

        :param table: As for :meth:`from_table`. It may also be one row as a dict, or a list of such rows.
        :param decimal: As for :meth:`from_table`.
        """
        return encode(table, self.columns, self.labels, self.observation_space, decimal)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} steps in {self.n_episodes:,} episode{'s' * (self.n_episodes > 1)})"

    def __str__(self) -> str:
        return summarize(self)
