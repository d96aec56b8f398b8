"""Checking demonstrations against an MDP, and counting their steps."""

import warnings
from typing import Any

import numpy as np
from scipy.special import logsumexp

from sb3_softrl.tabular._checks import as_floats
from sb3_softrl.tabular._counting import is_dataset, pairs_of
from sb3_softrl.tabular.mdp import TabularMDP

# A Dataset, or episodes of (state, action) pairs.
Demonstrations = Any


def count_steps(
    mdp: TabularMDP, demonstrations: Demonstrations, log_prior: np.ndarray | None, horizon: int | None
) -> np.ndarray:
    """How often each pair was demonstrated: (S, A), or (T, S, A) with a horizon."""
    counts, moves = np.zeros((horizon or 1, *mdp.rewards.shape)), []
    if is_dataset(demonstrations):
        demonstrations = np.split(
            np.stack(pairs_of(demonstrations), axis=1), np.cumsum(demonstrations.episode_lengths)[:-1]
        )
    for index, episode in enumerate(demonstrations):
        steps = as_floats(f"demonstration {index}", episode)
        if not steps.size:
            continue
        if steps.ndim != 2 or steps.shape[1] != 2:
            raise ValueError(
                f"demonstration {index} must be a sequence of (state, action) pairs, got shape {steps.shape}"
            )
        if horizon is not None and len(steps) > horizon:
            raise ValueError(f"demonstration {index} has {len(steps)} steps, more than the horizon of {horizon}")
        known = ((steps >= 0) & (steps < mdp.rewards.shape) & (steps == steps.round())).all(axis=1)
        _refuse(
            ~known, steps, index, f"the MDP has states 0 to {mdp.n_states - 1} and actions 0 to {mdp.n_actions - 1}"
        )
        states, actions = steps.astype(int).T
        _refuse(mdp.terminal[states], steps, index, "that state is terminal, so no action is taken there")
        if log_prior is not None:
            _refuse(log_prior[states, actions] == -np.inf, steps, index, "the prior forbids that action")
        times = np.zeros_like(states) if horizon is None else np.arange(len(steps))
        np.add.at(counts, (times, states, actions), 1)
        moves.append(np.stack([np.full(len(steps), index)[1:], states[:-1], actions[:-1], states[1:]]))
    if not counts.any():
        raise ValueError("demonstrations must hold at least one (state, action) pair")
    _check_moves(mdp, np.concatenate(moves, axis=1))
    return counts[0] if horizon is None else counts


def _check_moves(mdp: TabularMDP, moves: np.ndarray) -> None:
    """The likelihood reads only actions, so it would not notice."""
    episodes, states, actions, next_states = moves
    if len(states) and len(bad := np.flatnonzero(mdp.transitions[states * mdp.n_actions + actions, next_states] == 0)):
        first = bad[0]
        warnings.warn(
            f"{len(bad):,} of {len(states):,} demonstrated moves are impossible in the MDP. In demonstration "
            f"{episodes[first]}, step {first - np.searchsorted(episodes, episodes[first])}, action {actions[first]} "
            f"leads from state {states[first]} to {next_states[first]}. Check that both number their states and "
            "actions alike.",
            RuntimeWarning,
            stacklevel=4,
        )


def with_masks(mdp: TabularMDP, log_prior: np.ndarray | None, demonstrations: Demonstrations) -> np.ndarray | None:
    """The prior, less the actions that a dataset's masks forbid. As in the learners, it is renormalised."""
    if not is_dataset(demonstrations) or (masks := demonstrations.masks) is None:
        return log_prior
    states, allowed = pairs_of(demonstrations)[0], np.ones(mdp.rewards.shape, bool)
    if masks.shape[1] != mdp.n_actions or states.max() >= mdp.n_states:
        raise ValueError(f"the dataset's masks or states do not fit {mdp}")
    allowed[states] = masks
    if len(bad := np.flatnonzero((allowed[states] != masks).any(axis=1))):
        raise ValueError(
            f"the dataset's masks differ between visits to state {states[bad[0]]}, so it is not a whole state"
        )
    masked = np.asfortranarray(np.where(allowed, 0 if log_prior is None else log_prior, -np.inf))
    return masked if log_prior is None else masked - logsumexp(masked, axis=1, keepdims=True)


def _refuse(bad: np.ndarray, steps: np.ndarray, index: int, reason: str) -> None:
    if bad.any():
        state, action = steps[bad.argmax()]
        raise ValueError(
            f"demonstration {index}, step {bad.argmax()} has state {state:.12g}, action {action:g}: {reason}"
        )
