"""Fitted Q-evaluation: regress Q on ``r + γ·V(s')``, backwards from the end of the logged horizon.

Q is linear in fixed features, with other weights at each time. The dynamics are taken to be the same at all times, so
each regression uses every step, and all of them share two matrices: ``wₜ = b + γ·(share that goes on)·M·wₜ₊₁``.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy import linalg, sparse

from sb3_softrl.common.observations import Observations, select_rows
from sb3_softrl.data.players import Player
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import choices_of, codes_of, columns_of
from sb3_softrl.estimators.importance import effective_sample_size
from sb3_softrl.estimators.sequential import Episodes
from sb3_softrl.offline.intervals import Terms, jackknife
from sb3_softrl.offline.matching import APART, NEIGHBOURS, play_in_logs

MOST_FOLDS = 10
_UNITS, _MOST_LINEAR, _BATCH = 384, 512, 2048
# Neighbours are sought along this many principal axes of the state, since a k-d tree is slow in more.
_MOST_AXES = 8
_FEWEST_STEPS, _FEWEST_EPISODES = 10, 20
# V is exact for up to this many Discrete actions. Otherwise it is the mean of some samples.
_MOST_ENUMERATED, _SAMPLES = 16, 8
# Off its data a regression can make the values grow without bound. The first penalty that prevents it is used.
_RIDGES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)


class Check(NamedTuple):
    """What the logged steps that are nearest to the policy's own say of a fit."""

    corrected: Terms  # the estimate plus the fit's held-out errors on those steps
    scarce: bool  # whether they are a handful, or lie in a handful of the episodes, as at the edge of the logs
    unlogged: float  # the share of the policy's steps that are like no logged one
    stake: float  # how far the return could move if all were, and each turned out as the best or the worst logged step


class _Targets(NamedTuple):
    rewards: np.ndarray
    # Whether a step is before the horizon, and so says something of what follows.
    early: np.ndarray
    # 0 at an episode's end. Elsewhere a step also stands in for those that were cut off at its time.
    continues: np.ndarray


class FittedQ:
    """The policy's values on a dataset. ``params`` are the player's at each step."""

    q: np.ndarray  # (n,): Q of each logged step, from a fit that has not seen its episode
    v: np.ndarray  # (n,): likewise, its mean under π
    estimate: Terms

    def __init__(self, data: Dataset, player: Player, params: np.ndarray, episodes: Episodes) -> None:
        self._data, self._player, self._params, self._episodes = data, player, params, episodes
        n_folds = min(MOST_FOLDS, data.n_episodes)
        folds = np.repeat(np.arange(data.n_episodes) % n_folds, data.episode_lengths)
        shares = episodes.shares_going_on(data.terminated)
        continues = 1 / np.maximum(shares, 1e-9)[episodes.times]
        continues[episodes.last] = 0
        rewards: Any = data.rewards
        targets = _Targets(rewards, episodes.times < episodes.horizon - 1, continues)
        tabular = all(isinstance(space, spaces.Discrete) for space in (data.observation_space, data.action_space))
        self._model = model = (_Counts if tabular else _RandomFeatures)(data, player, params, targets, folds)

        least, most = episodes.extreme_returns(rewards)
        widths = most - least
        widths[-1] = widths[-2:][0]  # If all rewards are equal the last is 0, and a rounding error would exceed it.
        by_time = np.split(np.argsort(episodes.times, kind="stable"), np.cumsum(np.bincount(episodes.times))[:-1])
        self.q, self.v = q, v = np.empty((2, len(data)))
        for ridge in _RIDGES:
            fits = [model.fit(fold, ridge) for fold in range(n_folds)]
            weights, replicates = np.zeros((len(fits[0][0]), n_folds)), np.zeros(n_folds)
            for t in reversed(range(episodes.horizon)):
                later = episodes.gamma * shares[t] * weights
                weights = np.stack([b + matrix @ later[:, fold] for fold, (b, matrix) in enumerate(fits)], axis=1)
                for rows in _pieces(by_time[t]):
                    own, values = (np.arange(len(rows)), folds[rows]), model.averaged(rows) @ weights
                    q[rows], v[rows] = (model.taken(rows) @ weights)[own], values[own]
                    if t == 0:
                        values[own] = 0
                        replicates += values.sum(axis=0)
                grows = np.abs(v[by_time[t]] - (least[t] + most[t]) / 2).max() > widths[t]
                if grows and not tabular and ridge < _RIDGES[-1]:
                    break
            else:
                break
        replicates /= data.n_episodes - np.bincount(folds[episodes.first])
        self.estimate = jackknife(v[episodes.first].mean(), replicates, episodes.totals(rewards), folds[episodes.first])

    def check(self) -> Check:
        """The estimate is off by the sum of the fit's errors along the policy's steps, so look at the nearest ones."""
        data, episodes, rng = self._data, self._episodes, np.random.default_rng(0)
        samples = [self._player.sample(self._params, rng) for _ in range(NEIGHBOURS)]
        logged, *wanted = self._model.points([data.actions, *samples])
        visits, weights = play_in_logs(logged, wanted, episodes, data.terminated)
        later = np.roll(self.v, -1)
        later[episodes.last] = 0
        rewards: Any = data.rewards
        outcomes = rewards + episodes.gamma * later
        errors, shares = (np.add.reduceat(part, episodes.first) for part in (weights * (outcomes - self.q), weights))
        corrected = self.v[episodes.first] + data.n_episodes * errors
        highest, lowest = np.full((2, episodes.horizon), [[-np.inf], [np.inf]])
        np.maximum.at(highest, episodes.times, outcomes)
        np.minimum.at(lowest, episodes.times, outcomes)
        size = float(effective_sample_size(shares))
        return Check(
            Terms(corrected, episodes.totals(rewards), size),
            bool(effective_sample_size(weights) < _FEWEST_STEPS or size < min(_FEWEST_EPISODES, data.n_episodes / 3)),
            self._model.unlogged(visits, samples[0]),
            float(visits.sum() * max((highest - lowest).max(), np.ptp(rewards))),
        )


def _pieces(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))


class _Counts:
    """One feature for each pair. A pair that a fit has not seen gets the mean of its state's steps, or else of all."""

    def __init__(self, data: Dataset, player: Player, params: np.ndarray, targets: _Targets, folds: np.ndarray) -> None:
        self._states = np.unique(data.observations, return_inverse=True)[1]
        self._params, self._targets, self._folds, self._space = params, targets, folds, player.action_space
        self._pairs = self._states * params.shape[1] + codes_of(player.action_space, data.actions)[:, 0]
        self._size = (self._states.max() + 1) * params.shape[1]

    def taken(self, rows: np.ndarray) -> Any:
        return sparse.csr_array(
            (np.ones(len(rows)), self._pairs[rows], np.arange(len(rows) + 1)), (len(rows), self._size)
        )

    def averaged(self, rows: np.ndarray) -> Any:
        width = self._params.shape[1]
        columns = (self._states[rows, None] * width + np.arange(width)).ravel()
        return sparse.csr_array(
            (self._params[rows].ravel(), columns, np.arange(len(rows) + 1) * width), (len(rows), self._size)
        )

    def points(self, actions: list[np.ndarray]) -> list[np.ndarray]:
        width = self._params.shape[1]
        return [APART * (2 * width * self._states[:, None] + codes_of(self._space, one)) for one in actions]

    def unlogged(self, visits: np.ndarray, sample: np.ndarray) -> float:
        never = (np.bincount(self._pairs, minlength=self._size) == 0).reshape(-1, self._params.shape[1])
        return float(np.average((self._params * never[self._states]).sum(axis=1), weights=visits))

    def _means(self, rows: np.ndarray, values: Any) -> Any:
        """For each pair, the mean of ``values`` over its rows among these."""
        width = self._params.shape[1]
        sums, counts = self.taken(rows).T @ values, np.bincount(self._pairs[rows], minlength=self._size)
        unseen = np.flatnonzero(counts == 0)
        siblings = (unseen[:, None] // width * width + np.arange(width)).ravel()
        entries = np.ones(len(siblings)), (np.repeat(unseen, width), siblings)
        pooling = sparse.eye_array(self._size) + sparse.csr_array(entries, (self._size, self._size))
        return sparse.diags_array(1 / np.maximum(pooling @ counts, 1)) @ pooling @ sums, pooling @ counts == 0

    def fit(self, fold: int, ridge: float) -> tuple[np.ndarray, Any]:
        rewards, early, continues = self._targets
        rows = np.flatnonzero(self._folds != fold)
        means, unknown = self._means(rows, rewards[rows])
        means[unknown] = rewards[rows].mean()
        rows = rows[early[rows]]
        later = sparse.diags_array(continues[rows]) @ self.averaged(rows + (continues[rows] > 0))
        return means, self._means(rows, later)[0].tocsr()


class _RandomFeatures:
    """A constant, the standardised observation and action, their products, and a layer of random units on them."""

    def __init__(self, data: Dataset, player: Player, params: np.ndarray, targets: _Targets, folds: np.ndarray) -> None:
        self._data, self._player, self._params, self._rng = data, player, params, np.random.default_rng(0)
        sample = np.linspace(0, len(data) - 1, min(len(data), _BATCH)).astype(np.int64)
        states = _numbers(data.observation_space, select_rows(data.observations, sample))
        actions = _numbers(player.action_space, data.actions[sample])
        self._units = [_units(states), _units(actions)]
        # Each unit looks at a few inputs, so that some are sharp in one of them.
        rng, widths = self._rng, (states.shape[1], actions.shape[1])
        chosen = rng.random((widths[0], _UNITS)) < 2 / widths[0]
        chosen[rng.integers(widths[0], size=_UNITS), np.arange(_UNITS)] = True
        on_states = (
            rng.standard_normal(chosen.shape) * chosen * rng.choice([0.7, 2.0], _UNITS) / np.sqrt(chosen.sum(axis=0))
        )
        on_actions = rng.standard_normal((widths[1], _UNITS)) / np.sqrt(np.prod(player.action_space.shape))
        self._weights = on_states.astype(np.float32), on_actions.astype(np.float32)
        self._bias = rng.standard_normal(_UNITS).astype(np.float32)
        self._sums = [self._statistics(np.flatnonzero(folds == fold), targets) for fold in range(folds.max() + 1)]
        self._totals = [sum(parts) for parts in zip(*self._sums, strict=True)]

    def _states(self, rows: np.ndarray) -> np.ndarray:
        centre, scale = self._units[0]
        return (_numbers(self._data.observation_space, select_rows(self._data.observations, rows)) - centre) / scale

    def _features(self, rows: np.ndarray, choices: list[tuple[Any, np.ndarray]]) -> np.ndarray:
        """Their weighted sum over ``choices``, each a weight and an action for every row."""
        states, (action_centre, action_scale) = self._states(rows), self._units[1]
        inputs = states @ self._weights[0] + self._bias
        hidden, mean_action = np.zeros_like(inputs), np.float32(0)
        for weight, actions in choices:
            numbers = (_numbers(self._player.action_space, actions) - action_centre) / action_scale
            hidden += weight * np.tanh(inputs + numbers @ self._weights[1])
            mean_action = mean_action + weight * numbers
        mean_actions = np.broadcast_to(mean_action, (len(rows), len(action_scale)))
        linear = [part for part in (states, mean_actions) if part.shape[1] <= _MOST_LINEAR]
        if states.shape[1] * len(action_scale) <= _MOST_LINEAR:
            linear.append((states[:, :, None] * mean_actions[:, None]).reshape(len(rows), -1))
        return np.concatenate([np.ones((len(rows), 1)), *linear, hidden], axis=1)

    def taken(self, rows: np.ndarray) -> np.ndarray:
        return self._features(rows, [(np.float32(1), self._data.actions[rows])])

    def averaged(self, rows: np.ndarray) -> np.ndarray:
        space, params = self._player.action_space, self._params[rows]
        if isinstance(space, spaces.Discrete) and space.n <= _MOST_ENUMERATED:
            weights = params.astype(np.float32)
            return self._features(rows, [(weights[:, [a]], np.array([space.start + a])) for a in range(space.n)])
        return self._features(
            rows, [(np.float32(1 / _SAMPLES), self._player.sample(params, self._rng)) for _ in range(_SAMPLES)]
        )

    def points(self, actions: list[np.ndarray]) -> list[np.ndarray]:
        rows, space, (centre, scale) = np.arange(len(self._data)), self._player.action_space, self._units[1]
        axes = linalg.svd(self._states(rows[:: 1 + len(rows) // 512]), full_matrices=False)[2][:_MOST_AXES]
        states = np.concatenate([self._states(piece) @ axes.T for piece in _pieces(rows)])
        places = [
            (_numbers(space, one) - centre) / scale if self._player.is_box else 5 * codes_of(space, one)
            for one in actions
        ]
        # A greedy policy takes an action just where it is best, so a neighbour must be as likely under the policy too.
        likelihoods = [2 * np.maximum(self._player.log_likelihood(self._params, one), -30) for one in actions]
        return [np.column_stack([states, *parts]) for parts in zip(places, likelihoods, strict=True)]

    def unlogged(self, visits: np.ndarray, sample: np.ndarray) -> float:
        """Learn to tell the policy's steps from the logger's, and count those that score above all of the logger's."""
        rows, one = np.random.default_rng(0).permutation(len(sample)), np.float32(1)
        learned, rest = np.split(rows, [min(len(rows) // 2, _BATCH)])
        both = np.vstack([self.taken(learned), self._features(learned, [(one, sample[learned])])])
        slopes = _regress(both.T @ both, both.T @ np.repeat([-1, 1], len(learned)), 1.0)
        logged = np.sort(np.concatenate([self.taken(piece) @ slopes for piece in _pieces(rest)]))
        own = np.concatenate([self._features(piece, [(one, sample[piece])]) @ slopes for piece in _pieces(rest)])
        # By chance, as many lie above the highest as between any two of the next. Four times as many are let pass.
        beyond, near = own > logged[-1] + 1e-6, own > logged[-5:][0] + 1e-6
        return max(float(visits[rest] @ (2.0 * beyond - near) / max(visits[rest].sum(), 1e-9)), 0.0)

    def _statistics(self, rows: np.ndarray, targets: _Targets) -> list[Any]:
        """``ΦᵀΦ`` of the last steps and of the early ones, ``Φᵀr``, and ``ΦᵀΦ'``."""
        sums: list[Any] = [0.0] * 4
        for piece in _pieces(rows):
            features, early, on = self.taken(piece), targets.early[piece], targets.continues[piece] > 0
            later = self.averaged(piece[on] + 1) * targets.continues[piece[on], None] if on.any() else features[on]
            grams = (part.T @ part for part in (features[~early], features[early]))
            terms = *grams, features.T @ targets.rewards[piece], features[on].T @ later
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        return sums

    def fit(self, fold: int, ridge: float) -> tuple[np.ndarray, Any]:
        last, early, rewards, later = (total - part for total, part in zip(self._totals, self._sums[fold], strict=True))
        penalty = ridge * len(self._data) + 0.1
        return _regress(last + early, rewards, penalty), _regress(early, later, penalty)


def _regress(gram: np.ndarray, products: np.ndarray, penalty: float) -> np.ndarray:
    """Ridge regression. The constant goes free, so that adding a number to each reward changes nothing else."""
    penalties = np.diag(np.append(1e-12, np.full(len(gram) - 1, penalty)))
    return linalg.cho_solve(linalg.cho_factor(gram + penalties), products)


def _numbers(space: Any, values: Observations) -> np.ndarray:
    """Side by side, with choices one-hot."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([_numbers(part, values[key]) for key, part in space.items()], axis=1)
    if isinstance(space, spaces.Box):
        return values.reshape(len(values), -1).astype(np.float32)
    one_hot = np.zeros((len(values), choices_of(space).sum()), np.float32)
    np.put_along_axis(one_hot, columns_of(space, values), 1, axis=1)
    return one_hot


def _units(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale of each number. A rare flag keeps its size."""
    spread = np.maximum(sample.std(axis=0), np.ptp(sample, axis=0) / 10)
    is_flag = np.isin(sample, (0, 1)).all(axis=0)
    return sample.mean(axis=0), np.where(is_flag | (spread == 0), np.float32(1), spread)
