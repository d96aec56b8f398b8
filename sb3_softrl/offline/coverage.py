"""Whether a policy takes actions that the logger never could. No method can tell what those would earn."""

import warnings

import numpy as np
from gymnasium import spaces

from sb3_softrl.data.players import Player
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of

# A smaller share of the policy's actions is let pass, if the logger never takes them, and if it may just not have yet.
_TOLERATED, _TOLERATED_UNSEEN = 0.002, 0.02


class Coverage:
    """Adds up the policy's probability outside the logs, in the ways that it can be seen."""

    def __init__(self, data: Dataset, player: Player) -> None:
        self._data, self._outside, self._unseen = data, 0.0, 0.0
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
        # Where the probabilities of a state's logged actions add up to 1, the logger has no others.
        self._complete = np.zeros(n_states, bool)
        if data.probabilities is not None and columns.shape[1] == 1:
            means = np.bincount(columns[:, 0], data.probabilities, len(counts)) / np.maximum(counts, 1)
            self._complete = means.reshape(-1, width).sum(axis=1) > 0.999

    def see(self, rows: slice, params: np.ndarray, log_probs: np.ndarray) -> None:
        """Take in the policy at some steps, and its log-probabilities of the actions logged there."""
        if self._unlogged is None:
            return
        outside, states = np.zeros(len(params)), 0 if self._states is None else self._states[rows]
        if self._unlogged.any():
            unseen = np.minimum((params * self._unlogged[states]).sum(axis=1), 1)
            self._unseen, outside = self._unseen + float(unseen.sum()), unseen * self._complete[states]
        if self._data.probabilities is not None:  # Where the logger was sure, it could do nothing else.
            outside = np.where(self._data.probabilities[rows] == 1, -np.expm1(log_probs), outside)
        self._outside += float(outside.sum())

    def warn(self, log_ratios: np.ndarray | None) -> None:
        share, unseen = self._outside / len(self._data), self._unseen / len(self._data)
        share = max(share, unseen) if unseen > _TOLERATED_UNSEEN else share
        if log_ratios is not None:  # The mean of π/logger is π's probability of the actions that the logger can take.
            ratios = np.exp(np.minimum(log_ratios, 300))
            if (shortfall := 1 - ratios.mean()) > 4 * ratios.std() / np.sqrt(len(ratios)):
                share = max(share, shortfall)
        if share > _TOLERATED:
            warnings.warn(
                f"About {share:.1%} of the policy's actions are ones that the logger never takes in those states, or "
                "too rarely to be seen. The logs cannot tell what they earn, so the estimate is biased. Keep the "
                "policy to the logger's actions, or log with more exploration.",
                RuntimeWarning,
                stacklevel=3,
            )
