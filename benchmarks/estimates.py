"""The six estimates against the exact return on a 20-step grid world, over 200 repeats, as a Markdown table."""

import warnings

import numpy as np

from sb3_softrl import evaluate_offline
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import soft_policy_evaluation, soft_value_iteration
from tests.offline.problems import METHODS, logs_of

GAMMA, HORIZON = 0.95, 20
# The cost of a step, the episodes, and the logger's share of random actions. At 0.1 the costs nearly cancel the goal.
SETTINGS = [(1.0, 1000, 0.3), (1.0, 200, 0.7), (0.1, 1000, 0.3)]


def repeat(cost, episodes, randomness, repeats=200, first_seed=1000):
    """For each method: the errors, whether each interval covers, and whether a warning was given."""
    grid = GridWorld(slip=0.1, step_reward=-cost, rewards={"X": -10 * cost}).mdp
    policy = soft_value_iteration(grid, GAMMA, cost / 2).policy
    truth = soft_policy_evaluation(grid, policy, GAMMA, 0, horizon=HORIZON).soft_return
    results = {method: [] for method in METHODS}
    for seed in range(first_seed, first_seed + repeats):
        data = logs_of(grid, (1 - randomness) * policy + randomness / 4, episodes, HORIZON, seed)
        for method in METHODS:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                estimate = evaluate_offline(policy, data, GAMMA, method)
            low, high = estimate.confidence_interval
            results[method].append((estimate.mean - truth, low <= truth <= high, bool(caught)))
    return {method: [np.array(column) for column in zip(*rows, strict=True)] for method, rows in results.items()}


if __name__ == "__main__":
    print("| step cost, episodes, random actions |", " | ".join(f"{a:g}, {b:,}, {c:.0%}" for a, b, c in SETTINGS), "|")
    print("|---|" + "--:|" * len(SETTINGS))
    columns = [repeat(*setting) for setting in SETTINGS]
    for method in METHODS:
        cells = []
        for errors, covered, warned in (column[method] for column in columns):
            share = "warns" if warned.all() else f"{covered[~warned].sum()}/{(~warned).sum()}"
            cells.append(f"{errors.mean():+.3f}, {np.sqrt(np.square(errors).mean()):.3f}, {share}".replace("-", "−"))
        print(f"| `{method}` |", " | ".join(cells), "|")
