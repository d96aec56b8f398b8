"""Whether a policy takes actions that the logger never could. No method can tell what those would earn."""

import numpy as np
from gymnasium import spaces

from sb3_softrl.data.players import Player
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of

# A share counts if it is this many standard errors, and more than the probabilities' rounding.
_SIGNIFICANT, _ROUNDING = 4, 0.001


class Coverage:
    """Adds up the policy's probability outside the logs, in the ways that it can be seen."""

    def __init__(self, data: Dataset, player: Player) -> None:
        self._data, self._against_sure, self._unseen = data, 0.0, 0.0
        self._states: np.ndarray | None = None
        self._unlogged: np.ndarray | None = None
        if player.is_box:
            return
        width, columns = player.family.parts[-1].stop, player.columns(data.actions)
        if isinstance(data.observation_space, spaces.Discrete) and data.observation_space.n * width <= 10**7:
            self._states = codes_of(data.observation_space, data.observations)[:, 0]
            columns += width * self._states[:, None]
        n_states = 1 if self._states is None else data.observation_space.n
        counts = np.bincount(columns.ravel(), minlength=n_states * width)
        self._unlogged = (counts == 0).reshape(-1, width)
        self._once, self._twice = ((counts == count)[columns].any(axis=1) for count in (1, 2))

    def see(self, rows: slice, params: np.ndarray, log_probs: np.ndarray) -> None:
        """Take in the policy at some steps, and its log-probabilities of the actions logged there."""
        if self._unlogged is None:
            return
        if self._unlogged.any():
            unlogged = self._unlogged[0 if self._states is None else self._states[rows]]
            self._unseen += float(np.minimum((params * unlogged).sum(axis=1), 1).sum())
        if self._data.probabilities is not None:  # Where the logger was sure, it could do nothing else.
            self._against_sure -= float(np.expm1(log_probs[self._data.probabilities[rows] == 1]).sum())

    def share(self, log_ratios: np.ndarray) -> float:
        """The share of the policy's actions that the logger never takes, from ``log(π/logger)`` at each step."""
        ratios = np.exp(np.minimum(log_ratios, 300))
        # Numbers of steps, each with its variance. The mean ratio is π's probability of what the logger can take.
        counts = [(self._against_sure, 0.0), (len(ratios) - ratios.sum(), len(ratios) * ratios.var())]
        if self._unlogged is not None:
            # Good and Turing: the actions that were missed by chance weigh as much as those that were logged once.
            variance = 3 + np.square(ratios[self._once | self._twice]).sum()
            counts.append((self._unseen - ratios[self._once].sum(), variance))
        share = max(count * (count > _SIGNIFICANT * np.sqrt(variance)) for count, variance in counts) / len(ratios)
        return float(share) if share > _ROUNDING else 0.0
