"""The six estimates against the exact return on a 20-step grid world, over 200 repeats, as a Markdown table."""

import warnings

import numpy as np

from sb3_softrl import evaluate_offline
from sb3_softrl.tabular import soft_policy_evaluation
from tests.offline.problems import GAMMA, GRID, HORIZON, METHODS, TARGET, logger_for, logs_of

TRUTH = soft_policy_evaluation(GRID, TARGET, GAMMA, 0, horizon=HORIZON).soft_return


def repeat(episodes, randomness, repeats=200, first_seed=1000):
    """For each method: the errors, whether each interval covers, and whether a warning was given."""
    results = {method: [] for method in METHODS}
    for seed in range(first_seed, first_seed + repeats):
        data = logs_of(GRID, logger_for(randomness), episodes, HORIZON, seed)
        for method in METHODS:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                estimate = evaluate_offline(TARGET, data, GAMMA, method)
            low, high = estimate.confidence_interval
            results[method].append((estimate.mean - TRUTH, low <= TRUTH <= high, bool(caught)))
    return {method: [np.array(column) for column in zip(*rows, strict=True)] for method, rows in results.items()}


if __name__ == "__main__":
    print(f"The true return is {TRUTH:.4f}.\n")
    print(
        "| episodes | random actions | method | bias | RMS error | warned | covered, if not |\n|--:|--:|---|"
        + "--:|" * 4
    )
    for episodes, randomness in [(1000, 0.3), (200, 0.3), (200, 0.7)]:
        for method, (errors, covered, warned) in repeat(episodes, randomness).items():
            figures = f"{errors.mean():.4f} | {np.sqrt(np.square(errors).mean()):.4f} | {warned.mean():.0%}"
            share = "" if warned.all() else f"{covered[~warned].mean():.0%}"
            print(
                f"| {episodes} | {randomness:.0%} | `{method}` | {figures} | {share} |".replace(" -0", " −0"),
                flush=True,
            )
