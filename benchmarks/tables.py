"""`Dataset.from_table` against `pandas.read_csv` on files of several shapes and dialects, as a Markdown table."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.logs_scale import COLUMNS, log, seconds
from sb3_softrl import Dataset


def cases():
    """Each has a name, a frame, the roles of its columns, and the options that write it and those that read it."""
    frame, excel = log(10**6), {"sep": ";", "decimal": ","}
    yield "plain", frame[:250_000], COLUMNS, {}, {}
    yield "plain", frame, COLUMNS, {}, {}
    yield "semicolons, decimal commas", frame, COLUMNS, excel | {"encoding": "utf-8-sig"}, excel
    yield "every cell in quotes", frame, COLUMNS, {"quoting": csv.QUOTE_ALL}, {}
    dated = frame.assign(when=pd.date_range("2024-01-01", periods=len(frame), freq="min"))
    yield "a different time in each row", dated, COLUMNS | {"time": "when"}, {}, {"parse_dates": ["when"]}
    for n_rows, width in [(10_000, 196), (10_000, 784), (1000, 3136), (1000, 12_544)]:
        pixels = pd.DataFrame(np.random.default_rng(0).random((n_rows, width)).round(4)).add_prefix("x")
        roles = {"observation": list(pixels), "action": "digit"}
        yield "numbers", pixels.assign(digit=np.arange(n_rows) % 10), roles, {}, {}


def measure(path, roles, options):
    """The two take turns, so that other work on the machine slows both alike."""
    calls = [lambda: Dataset.from_table(path, **roles), lambda: pd.read_csv(path, **options)]
    return np.min([[seconds(call) for call in calls] for _ in range(3)], axis=0)


if __name__ == "__main__":
    print("| file | rows | columns | `from_table`, s | `pandas.read_csv`, s | ratio |\n|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as folder:
        for name, frame, roles, writing, reading in cases():
            frame.to_csv(path := Path(folder, "log.csv"), index=False, **writing)
            ours, theirs = measure(path, roles, reading)
            size = f"{len(frame):,} | {frame.shape[1]:,}"
            print(f"| {name} | {size} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)
