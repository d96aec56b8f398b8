"""The logs in a run folder: ``progress.jsonl``, the Monitor files and ``evaluations.npz``."""

import csv
import io
import json
import math
import numbers
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.zips import read_members

PROGRESS = "progress.jsonl"
EVALUATIONS = "evaluations.npz"

_COLUMNS = {"timesteps": 1, "results": 2, "ep_lengths": 2}  # and the number of their axes

Curve = tuple[np.ndarray, np.ndarray]


class ProgressWriter(KVWriter):
    """Append the logger's numbers as JSON lines. SB3's own writers would overwrite the file of a resumed run."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / PROGRESS).open("a", encoding="utf-8", buffering=1)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = {key: float(value) for key, value in key_values.items() if isinstance(value, numbers.Real)}
        row = {key: value for key, value in row.items() if math.isfinite(value)}
        self._file.write(json.dumps({"timesteps": int(step), **row}) + "\n")

    def close(self) -> None:
        with suppress(OSError):  # all that it could still write is a line that has already failed
            self._file.close()


def _appended_logs(folder: Path) -> list[Path]:
    return [*folder.glob("*.monitor.csv"), *folder.glob(PROGRESS)]


def log_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in _appended_logs(folder)}


def rewind_logs(folder: Path, sizes: dict[str, int], timesteps: int) -> None:
    """Drop what was logged after the checkpoint, because those steps will be taken again."""
    for path in _appended_logs(folder):
        os.truncate(path, path.read_bytes().rfind(b"\n", 0, sizes.get(path.name, 0)) + 1)  # a full disk cuts a line
    if evaluations := read_evaluations(folder):
        kept = evaluations["timesteps"] <= timesteps
        _write_evaluations(folder, {key: column[kept] for key, column in evaluations.items()})


def read_evaluations(folder: Path) -> dict[str, np.ndarray]:
    if not (path := folder / EVALUATIONS).exists():
        return {}
    members = read_members(path, "is damaged", *(f"{key}.npy" for key in _COLUMNS))
    with blame(f"{path} is damaged", ValueError, EOFError, KeyError, MemoryError):
        columns = {key: np.load(io.BytesIO(members[f"{key}.npy"])) for key in _COLUMNS}
        for key, column in columns.items():
            if (
                column.dtype.kind not in "if"
                or column.ndim != _COLUMNS[key]
                or len(column) != len(columns["timesteps"])
            ):
                raise ExperimentError(f"{key} must hold numbers, with one row per evaluation")
    return columns


def evaluation_means(folder: Path) -> list[float]:
    """The mean return of each evaluation in training."""
    return [float(np.mean(returns)) for returns in read_evaluations(folder).get("results", [])]


def _write_evaluations(folder: Path, evaluations: dict[str, Any]) -> None:
    with atomic_write(folder / EVALUATIONS) as file:
        np.savez(file, **evaluations)


def append_evaluation(folder: Path, timesteps: int, returns: list[float], lengths: list[int]) -> None:
    """Add a row in the format of SB3's ``EvalCallback``."""
    old = read_evaluations(folder)
    row = {"timesteps": timesteps, "results": returns, "ep_lengths": lengths}
    _write_evaluations(folder, {key: np.array([*old.get(key, []), value]) for key, value in row.items()})


def _whole_lines(path: Path) -> list[str]:
    """The last line of a live or killed run may be half written."""
    return path.read_text(encoding="utf-8").split("\n")[:-1]


def read_curves(folder: Path) -> dict[str, Curve]:
    """Return (timesteps, values) for each logged key. A folder of rl_zoo3 gives the returns only."""
    points: dict[str, dict[int, float]] = {}
    with blame(f"{folder / PROGRESS} is damaged", ValueError, KeyError, TypeError, AttributeError, RecursionError):
        for row in map(json.loads, _whole_lines(folder / PROGRESS) if (folder / PROGRESS).exists() else []):
            timesteps = int(row.pop("timesteps"))
            for key, value in row.items():
                points.setdefault(key, {})[timesteps] = float(value)
    curves = {key: (np.array(list(values)), np.array(list(values.values()))) for key, values in points.items()}
    if "rollout/ep_rew_mean" not in curves and (curve := _monitor_curve(folder)) is not None:
        curves["rollout/ep_rew_mean"] = curve
    if len((evaluations := read_evaluations(folder)).get("timesteps", [])):
        curves["eval/mean_reward"] = (evaluations["timesteps"], evaluations["results"].mean(axis=1))
    return curves


def read_episodes(folder: Path) -> Curve:
    """The step at which each training episode ended, and its return."""
    files = sorted(folder.glob("*.monitor.csv"))
    episodes = []
    for path in files:
        steps = 0
        with blame(f"{path} is damaged", ValueError, KeyError, TypeError, csv.Error):
            for row in csv.DictReader(_whole_lines(path)[1:]):
                steps += int(row["l"]) * len(files)  # the envs advance in lockstep
                episodes.append((steps, float(row["r"])))
    timesteps, returns = np.array(sorted(episodes)).reshape(-1, 2).T
    return timesteps, returns


def _monitor_curve(folder: Path, window: int = 100) -> Curve | None:
    """The mean return of the last ``window`` episodes, which is what SB3 logs."""
    timesteps, returns = read_episodes(folder)
    if not len(returns):
        return None
    sums = np.convolve(returns, np.ones(window))[: len(returns)]
    return timesteps, sums / np.minimum(np.arange(1, len(returns) + 1), window)
