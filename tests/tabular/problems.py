"""Random MDPs as plain dense arrays, and every trajectory through them."""

from dataclasses import dataclass

import numpy as np

from sb3_softrl.tabular import TabularMDP


@dataclass
class Problem:
    transitions: np.ndarray
    rewards: np.ndarray
    initial: np.ndarray
    terminal: np.ndarray
    prior: np.ndarray

    @property
    def mdp(self):
        return TabularMDP(self.transitions, self.rewards, self.initial, self.terminal)

    def paths(self, state, steps, action_weights):
        """Yield (states, actions, rewards, weight). An ended path is padded with its last state and action -1."""
        if steps == 0 or self.terminal[state]:
            yield (state,) * (steps + 1), (-1,) * steps, (0.0,) * steps, 1.0
            return
        weights = action_weights[-steps] if action_weights.ndim == 3 else action_weights
        for action, following in np.argwhere(weights[state, :, None] * self.transitions[state] > 0):
            first = weights[state, action] * self.transitions[state, action, following]
            reward = self.rewards[state, action, following]
            for states, actions, rewards, rest in self.paths(following, steps - 1, action_weights):
                yield (state, *states), (action, *actions), (reward, *rewards), first * rest

    def all_paths(self, steps, action_weights):
        """The four fields of `paths` as arrays, from the initial distribution."""
        rows = [
            (*path, self.initial[state] * weight)
            for state in np.flatnonzero(self.initial)
            for *path, weight in self.paths(state, steps, action_weights)
        ]
        return [np.array(column) for column in zip(*rows, strict=True)]


def random_rows(rng, *shape):
    """Probabilities along the last axis, about a quarter of them 0."""
    weights = rng.uniform(0.1, 1, shape) * (rng.random(shape) > 0.3)
    np.put_along_axis(weights, rng.integers(shape[-1], size=(*shape[:-1], 1)), 1.0, axis=-1)
    return weights / weights.sum(axis=-1, keepdims=True)


def random_problem(seed, n_states=4, n_actions=3, *, terminal=True, deterministic=False):
    """Rewards depend on the next state, the prior forbids some actions, and the last state may be terminal."""
    rng = np.random.default_rng(seed)
    transitions = random_rows(rng, n_states, n_actions, n_states)
    if deterministic:
        transitions = np.eye(n_states)[transitions.argmax(axis=-1)]
    return Problem(
        transitions,
        rng.normal(size=transitions.shape),
        np.append(random_rows(rng, n_states - 1), 0),
        (np.arange(n_states) == n_states - 1) & terminal,
        random_rows(rng, n_states, n_actions),
    )


def single_state(rewards):
    return TabularMDP(np.ones((1, len(rewards), 1)), [rewards], [1])


def errors_by_differences(log_likelihoods, parameters, step=3e-4):
    """The gradient, the errors from the Hessian, and the clustered errors, of a function with one term per episode."""
    axes = step * np.eye(len(parameters))
    centre, ahead, behind = (
        np.array([log_likelihoods(parameters + move) for move in moves]) for moves in ([0], axes, -axes)
    )
    scores, bends = (ahead - behind).T / (2 * step), (ahead + behind - 2 * centre).sum(axis=1)
    hessian = np.diag(bends)
    for i, j in zip(*np.triu_indices(len(axes), 1), strict=True):
        both = sum(log_likelihoods(parameters + sign * (axes[i] + axes[j])) - centre for sign in (1, -1)).sum()
        hessian[i, j] = hessian[j, i] = (both - bends[i] - bends[j]) / 2
    inverse = np.linalg.inv(-hessian / step**2)
    clustered = inverse @ scores.T @ scores @ inverse * len(scores) / (len(scores) - 1)
    return scores.sum(axis=0), np.sqrt(np.diag(inverse)), np.sqrt(np.diag(clustered))
