"""Reading and judging a million rows and ten million, as a Markdown table. Each size runs in a process of its own."""

import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import duckdb

ROUNDS = 3
METHODS = ["importance", "weighted", "per_decision", "weighted_per_decision"]
COLUMNS = {"observation": ["stock", "price", "lead", "day"], "action": "ordered", "reward": "profit"}
COLUMNS |= {"episode": "store", "probability": "p"}


def write(path, n_rows):
    """Episodes of 50 steps, with labels for the actions."""
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false; SELECT setseed(0)").fetchall()
        connection.sql(
            "SELECT 's' || (i // 50) AS store, round(600 * random(), 1) AS stock, round(9 * random(), 2) AS price, "
            "round(random(), 4) AS lead, i % 7 AS day, ['none', 'few', 'some', 'many'][1 + floor(4 * random())::INT] "
            f"AS ordered, round(100 * random(), 2) AS profit, 0.25 AS p FROM range({n_rows}) AS rows(i)"
        ).write_csv(str(path))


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
    import pandas as pd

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
    ours, theirs = seconds(lambda: Dataset.from_table(path, **COLUMNS)), seconds(lambda: pd.read_csv(path))
    memory = f"{arrays:,.0f} | {loading / arrays:.1f}× | {judging / arrays:.1f}×"
    return f"| {len(data):,} | {ours:.2f} | {theirs:.2f} | {forward:.2f} | {extra - forward:.2f} | {memory} |"


if __name__ == "__main__":
    print(
        "| rows | `from_table`, s | `pandas.read_csv`, s | the policy, s | the slowest importance method, s more ",
        end="",
    )
    print("| arrays, MiB | peak in reading | peak in estimating |\n|" + "--:|" * 8)
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in map(int, sys.argv[1:] or [10**6, 10**7]):
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                pool.apply(write, (path := Path(folder, "log.csv"), n_rows))
                print(pool.apply(measure, (path,)), flush=True)
