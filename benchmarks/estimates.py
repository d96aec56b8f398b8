"""How often the intervals of `evaluate_offline` hold the exact return and gain, and how wide they are."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_softrl import Dataset, evaluate_offline
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import TabularMDP, soft_policy_evaluation, soft_value_iteration
from tests.offline.problems import METHODS, logs_of


class Problem(NamedTuple):
    logs: Callable[[int], Dataset]  # from a seed
    policy: Any
    gamma: float
    value: float
    logged_value: float
    behavior: Callable[[Dataset], Any] = lambda data: None


def tabular(mdp, policy, logger, episodes, horizon, gamma):
    values = (soft_policy_evaluation(mdp, one, gamma, 0, horizon=horizon).soft_return for one in (policy, logger))
    return Problem(lambda seed: logs_of(mdp, logger, episodes, horizon, seed), policy, gamma, *values)


def grid(episodes, randomness):
    """A soft-optimal policy on a slippery grid, and a logger that mixes it with random actions."""
    mdp = GridWorld(slip=0.1, step_reward=-1, rewards={"X": -10}).mdp
    policy = soft_value_iteration(mdp, 0.95, 0.5).policy
    return tabular(mdp, policy, (1 - randomness) * policy + randomness / 4, episodes, 20, 0.95)


def mixed(episodes, horizon, step, states=10, actions=3, floor=0.5, offset=0):
    """A random MDP. The logger has a habit and a share of random actions, and the policy is a step towards the best."""
    rng = np.random.default_rng(0)
    moves, rewards = rng.dirichlet(np.ones(states), (states, actions)), offset + rng.uniform(-1, 1, (states, actions))
    mdp = TabularMDP(moves, rewards, np.full(states, 1 / states), np.zeros(states, bool))
    logger = (1 - floor) * np.eye(actions)[np.arange(states) % actions] + floor / actions
    policy = (1 - step) * logger + step * np.eye(actions)[rewards.argmax(axis=1)]
    return tabular(mdp, policy, logger, episodes, horizon, 1.0)


def walk(episodes, horizon, push, length=40):
    """Steps left or right on a line, whose reward rises and then falls. The logger tosses a coin."""
    places = np.arange(length)
    moves = np.eye(length)[np.clip(places[:, None] + [-1, 1], 0, length - 1)]
    rewards = np.repeat(np.sin(places[:, None] / 7), 2, axis=1)
    mdp = TabularMDP(moves, rewards, (places < 4) / 4, np.zeros(length, bool))
    return tabular(mdp, np.tile([1 - push, push], (length, 1)), np.full((length, 2), 0.5), episodes, horizon, 1.0)


def as_numbers(problem):
    """The state is seen as a number with noise in its fraction, so Q is fitted on features."""

    def logs(seed):
        data = problem.logs(seed)
        numbers = data.observations[:, None] + np.random.default_rng(seed).uniform(0, 0.9, (len(data), 1))
        space = spaces.Box(0, np.inf, (1,))
        return replace(data, observation_space=space, observations=numbers, final_observations=None)

    return problem._replace(logs=logs, policy=lambda x: problem.policy[x[:, 0].astype(int)])


def offers(episodes, actions, rule=False):
    """Five customers an episode, with four features. Each offer's reward is a wave in them, and the policy is greedy.

    The logger is uniform, or a fixed rule that the policy overrules for a fifth of the customers. The values are means
    over 200,000 customers.
    """
    slopes = np.random.default_rng(0).normal(0, 1.5, (4, actions))

    def means(x):
        return np.sin(x @ slopes)

    def logger(x):
        return np.eye(actions)[1 + (x[:, 1] > 0)] if rule else np.full((len(x), actions), 1 / actions)

    def policy(x):
        if rule:
            return np.where(x[:, :1] > 0.6, np.eye(actions)[1 + (x[:, 1] <= 0)], logger(x))
        return np.eye(actions)[means(x).argmax(axis=1)]

    def logs(seed):
        rng, rows = np.random.default_rng(seed), np.arange(5 * episodes)
        x = rng.uniform(-1, 1, (len(rows), 4)).astype(np.float32)
        a = (rng.random((len(x), 1)) > logger(x).cumsum(axis=1)[:, :-1]).sum(axis=1)
        return Dataset(
            observation_space=spaces.Box(-1, 1, (4,)),
            action_space=spaces.Discrete(actions),
            observations=x,
            actions=a,
            rewards=means(x)[rows, a] + rng.normal(0, 0.2, len(x)),
            probabilities=logger(x)[rows, a],
            episode_lengths=[5] * episodes,
            terminated=[True] * episodes,
        )

    x = np.random.default_rng(1).uniform(-1, 1, (200_000, 4))
    return Problem(logs, policy, 1.0, *(5 * (one(x) * means(x)).sum(axis=1).mean() for one in (policy, logger)))


def without_probabilities(problem):
    return problem._replace(logs=lambda seed: replace(problem.logs(seed), probabilities=None))


def counted(problem, smoothing=0.5):
    """The logger's probabilities are estimated by counting. Much smoothing makes them wrong."""

    def behavior(data):
        counts = np.full(problem.policy.shape, float(smoothing))
        np.add.at(counts, (data.observations, data.actions), 1)
        return counts / counts.sum(axis=1, keepdims=True)

    return without_probabilities(problem)._replace(behavior=behavior)


TABLES = {
    "grid": lambda: grid(1000, 0.3),
    "rare mistakes": lambda: grid(300, 0.02),
    "small change": lambda: mixed(500, 10, 0.1),
    "rewards near 1,000": lambda: mixed(500, 10, 0.1, offset=1000),
    "counted logger": lambda: counted(mixed(500, 10, 0.1)),
    "misjudged logger": lambda: counted(mixed(500, 10, 0.1), smoothing=100),
    "8 episodes": lambda: mixed(8, 10, 0.3),
    "far policy": lambda: grid(200, 0.7),
    "100 steps": lambda: mixed(50, 100, 1),
    "narrow logger": lambda: mixed(200, 10, 0.2, floor=0.02),
    "one step, 20 actions": lambda: mixed(2000, 1, 1, states=100, actions=20, floor=1),
    "50 actions": lambda: mixed(500, 4, 1, states=30, actions=50),
    "unseen states": lambda: walk(100, 30, 0.95),
}
FEATURES = {
    "4 offers": lambda: offers(500, 4),
    "40 offers": lambda: without_probabilities(offers(600, 40)),
    "fixed rule": lambda: without_probabilities(offers(400, 3, rule=True)),
    "drift": lambda: as_numbers(walk(100, 30, 0.6)),
    "drift out of the logs": lambda: as_numbers(walk(100, 30, 0.95)),
}


def repeat(problem, methods, seeds):
    """For each method and seed: the error, whether the return's and the gain's intervals cover, and their widths."""
    results = {}
    for data in map(problem.logs, seeds):
        behavior = problem.behavior(data)
        for method in methods if data.probabilities is not None or behavior is not None else ["fitted_q"]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                try:
                    estimate = evaluate_offline(problem.policy, data, problem.gamma, method, behavior=behavior)
                except ValueError:  # There are no weights to normalise.
                    continue
            (low, high), (least, most) = estimate.confidence_interval, estimate.gain_confidence_interval
            covers = low <= problem.value <= high, least <= problem.value - problem.logged_value <= most
            results.setdefault(method, []).append((estimate.mean - problem.value, *covers, high - low, most - least))
    return {method: np.array(rows).T for method, rows in results.items()}


def table(problems, methods, seeds):
    print("\n| logs | true gain |", " | ".join(f"`{method}`" for method in methods), "|")
    print("|---|--:|" + "--:|" * len(methods))
    for name, build in problems.items():
        results, cells = repeat(problem := build(), methods, seeds), dict.fromkeys(methods, "")
        for method, (_, covers, gain_covers, _, widths) in results.items():
            width = np.format_float_positional(np.median(widths), 2, fractional=False, trim="-").replace("inf", "∞")
            cells[method] = f"{100 * covers.mean():.0f}, {100 * gain_covers.mean():.0f}, {width}"
        gain = f"{problem.value - problem.logged_value:.2f}".replace("-", "−")
        print(f"| {name} | {gain} |", " | ".join(cells.values()), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--repeats", type=int, nargs=2, default=[200, 40], help="for tables, and for features")
    args = parser.parse_args()
    table(TABLES, METHODS, range(args.first_seed, args.first_seed + args.repeats[0]))
    table(FEATURES, METHODS[4:], range(args.first_seed, args.first_seed + args.repeats[1]))
