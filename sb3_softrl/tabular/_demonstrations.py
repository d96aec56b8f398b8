"""Reading demonstrations, and checking them against an MDP."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from sb3_softrl.tabular._checks import as_floats
from sb3_softrl.tabular._counting import is_dataset, pairs_of
from sb3_softrl.tabular.mdp import TabularMDP

# A Dataset, or episodes of (state, action) pairs.
Demonstrations = Any
NO_GOAL = -1


class Steps(NamedTuple):
    """The demonstrated steps, in order. Each array is (n,)."""

    episodes: np.ndarray
    times: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    goals: np.ndarray
    n_episodes: int
    """Empty ones included."""


def read_steps(
    mdp: TabularMDP,
    demonstrations: Demonstrations,
    log_prior: np.ndarray | None,
    horizon: int | None,
    goals: ArrayLike | None = None,
) -> Steps:
    if is_dataset(demonstrations):
        pairs, lengths = np.stack(pairs_of(demonstrations), axis=1), demonstrations.episode_lengths
    else:
        each = [_as_pairs(f"demonstration {index}", episode) for index, episode in enumerate(demonstrations)]
        pairs, lengths = np.concatenate([np.zeros((0, 2)), *each]), np.array([len(one) for one in each])
    if not len(pairs):
        raise ValueError("demonstrations must hold at least one (state, action) pair")
    if horizon is not None and lengths.max() > horizon:
        raise ValueError(
            f"demonstration {lengths.argmax()} has {lengths.max()} steps, more than the horizon of {horizon}"
        )
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    times = np.arange(len(pairs)) - (np.cumsum(lengths) - lengths)[episodes]

    def refuse(bad: np.ndarray, reason: str) -> None:
        if bad.any():
            i = bad.argmax()
            where = f"demonstration {episodes[i]}, step {times[i]}"
            raise ValueError(f"{where} has state {pairs[i, 0]:.12g}, action {pairs[i, 1]:g}: {reason}")

    known = ((pairs >= 0) & (pairs < mdp.rewards.shape) & (pairs == pairs.round())).all(axis=1)
    refuse(~known, f"the MDP has states 0 to {mdp.n_states - 1} and actions 0 to {mdp.n_actions - 1}")
    states, actions = pairs.astype(int).T
    refuse(mdp.terminal[states], "that state is terminal, so no action is taken there")
    if log_prior is not None:
        refuse(log_prior[states, actions] == -np.inf, "the prior forbids that action")
    ends = np.full(len(lengths), NO_GOAL) if goals is None else _as_goals(mdp, goals, len(lengths))
    steps = Steps(episodes, times, states, actions, ends[episodes], len(lengths))
    refuse(states == steps.goals, "that state is its goal, so the episode has already ended")
    if goals is not None:
        _check_arrivals(mdp, steps)
    _check_moves(mdp, steps)
    return steps


def check_table(mdp: TabularMDP, demonstrations: Demonstrations, known: dict[str, list[str]]) -> None:
    """Codes that are in range can still stand for the wrong states. ``known`` has the labels that they must have."""
    columns = getattr(demonstrations, "columns", {}) if is_dataset(demonstrations) else {}
    if columns and not columns["observation"] and (~mdp.terminal).sum() > 1:
        raise ValueError(f"the dataset has no states, and the MDP has {mdp.n_states}: pass from_table observation=")
    for name in [*columns.get("observation", ()), *columns.get("action", ())]:
        found = demonstrations.labels.get(name)
        if found != known.get(name, None if name in columns.get("sorted", ()) else found):
            raise ValueError(
                f"The labels of {name!r} may not be in the order of the MDP and the features. List them for from_table "
                f"in that order, even if it is the sorted one: labels={ {name: known.get(name, found)} }."
            )


def _as_pairs(name: str, episode: ArrayLike) -> np.ndarray:
    pairs = as_floats(name, episode)
    if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2):
        raise ValueError(f"{name} must be a sequence of (state, action) pairs, got shape {pairs.shape}")
    return pairs.reshape(-1, 2)


def _as_goals(mdp: TabularMDP, goals: ArrayLike, n_episodes: int) -> np.ndarray:
    ends = as_floats("goals", goals)
    if ends.shape != (n_episodes,):
        raise ValueError(f"goals must hold one state for each of the {n_episodes} episodes, got shape {ends.shape}")
    if len(bad := np.flatnonzero(~np.isin(ends, np.arange(mdp.n_states)))):
        raise ValueError(f"goals must be states from 0 to {mdp.n_states - 1}, got {ends[bad[0]]:g} at episode {bad[0]}")
    if len(np.unique(ends[mdp.terminal[ends.astype(int)]])) > 1:
        raise ValueError(
            "several goals are terminal in the MDP, so each would end the episodes that are bound for the others: "
            "leave the goals out of terminal="
        )
    return ends.astype(int)


def _check_arrivals(mdp: TabularMDP, steps: Steps) -> None:
    last = np.flatnonzero(np.append(steps.times[1:] == 0, True))
    chances = mdp.transitions[steps.states[last] * mdp.n_actions + steps.actions[last], steps.goals[last]]
    if len(bad := last[chances == 0]):
        i = bad[0]
        raise ValueError(
            f"demonstration {steps.episodes[i]} never reaches its goal, state {steps.goals[i]}: its last step, action "
            f"{steps.actions[i]} in state {steps.states[i]}, does not lead there ({len(bad):,} of {len(last):,} "
            "episodes are like this). The goal is the state after the last action."
        )


def _check_moves(mdp: TabularMDP, steps: Steps) -> None:
    """The likelihood reads only actions, so it would not notice."""
    episodes, times, states, actions = steps[:4]
    if not len(moves := np.flatnonzero(times[1:])):
        return
    if len(bad := moves[mdp.transitions[states[moves] * mdp.n_actions + actions[moves], states[moves + 1]] == 0]):
        i = bad[0]
        warnings.warn(
            f"{len(bad):,} of {len(moves):,} demonstrated moves are impossible in the MDP. In demonstration "
            f"{episodes[i]}, step {times[i]}, action {actions[i]} leads from state {states[i]} to {states[i + 1]}. "
            "Check that both number their states and actions alike.",
            RuntimeWarning,
            stacklevel=4,
        )


def allowed_by(mdp: TabularMDP, demonstrations: Demonstrations, elsewhere: np.ndarray | None) -> np.ndarray | None:
    """A dataset's masks as (S, A). They are ``elsewhere`` in the states that it does not visit."""
    if not is_dataset(demonstrations) or (masks := demonstrations.masks) is None:
        return elsewhere
    states = pairs_of(demonstrations)[0]
    if masks.shape[1] != mdp.n_actions or states.max() >= mdp.n_states:
        raise ValueError(f"the dataset's masks or states do not fit {mdp}")
    allowed = np.ones(mdp.rewards.shape, bool) if elsewhere is None else elsewhere.copy()
    allowed[states] = masks
    if len(bad := np.flatnonzero((allowed[states] != masks).any(axis=1))):
        raise ValueError(
            f"the dataset's masks differ between visits to state {states[bad[0]]}, so it is not a whole state"
        )
    return allowed


def with_masks(log_prior: np.ndarray | None, allowed: np.ndarray | None) -> np.ndarray | None:
    """The prior, less the actions that masks forbid. As in the learners, it is renormalised, unless it only forbids."""
    if allowed is None:
        return log_prior
    masked = np.asfortranarray(np.where(allowed, 0 if log_prior is None else log_prior, -np.inf))
    if len(stuck := np.flatnonzero(masked.max(axis=1) == -np.inf)):
        raise ValueError(f"the prior, with the masks or closed actions, forbids every action at state {stuck[0]}")
    if log_prior is None:
        return masked
    only_forbids = np.isin(log_prior, (0, -np.inf)).all()
    return masked if only_forbids else masked - logsumexp(masked, axis=1, keepdims=True)
