"""Reading and judging a million rows and ten million, as a Markdown table. Each size runs in a process of its own."""

import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

ROUNDS = 3
METHODS = ["importance", "weighted", "per_decision", "weighted_per_decision"]
COLUMNS = {"observation": ["stock", "price", "lead", "day"], "action": "ordered", "reward": "profit"}
COLUMNS |= {"episode": "store", "probability": "p"}


def log(n_rows):
    """Episodes of 50 steps, with labels for the actions."""
    rng, rows = np.random.default_rng(0), np.arange(n_rows)
    columns = {"store": np.char.add("s", (rows // 50).astype(str)), "stock": rng.uniform(0, 600, n_rows).round(1)}
    columns |= {"price": rng.uniform(0, 9, n_rows).round(2), "lead": rng.random(n_rows).round(4), "day": rows % 7}
    columns |= {"ordered": rng.choice(["none", "few", "some", "many"], n_rows)}
    return pd.DataFrame(columns | {"profit": rng.uniform(0, 100, n_rows).round(2), "p": 0.25})


def write(path, n_rows):
    log(n_rows).to_csv(path, index=False)


def seconds(call):
    """The least CPU time of a few calls, over all threads."""
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path):
    from sb3_softrl import KLPPO, Dataset, evaluate_offline

    warnings.simplefilter("ignore")
    before = peak()
    data = Dataset.from_table(path, **COLUMNS)
    arrays = sum(array.nbytes for array in vars(data).values() if hasattr(array, "nbytes")) / 2**20
    loading = peak() - before
    model = KLPPO("MlpPolicy", data, seed=0, device="cpu")
    extra = max(seconds(lambda method=method: evaluate_offline(model, data, method=method)) for method in METHODS)
    judging = peak() - before
    # The policy's own forward pass, with nothing done to its outputs.
    forward = seconds(lambda: model.get_agent().params(data.observations, None))
    ours = seconds(lambda: Dataset.from_table(path, **COLUMNS))
    memory = f"{arrays:,.0f} | {loading / arrays:.1f}× | {judging / arrays:.1f}×"
    return f"| {len(data):,} | {ours:.2f} | {forward:.2f} | {extra - forward:.2f} | {memory} |"


if __name__ == "__main__":
    print("| rows | `from_table`, s | the policy, s | the slowest importance method, s more ", end="")
    print("| arrays, MiB | peak in reading | peak in estimating |\n|" + "--:|" * 7)
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in map(int, sys.argv[1:] or [10**6, 10**7]):
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                pool.apply(write, (path := Path(folder, "log.csv"), n_rows))
                print(pool.apply(measure, (path,)), flush=True)
