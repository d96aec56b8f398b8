"""Give each run of a sweep its folder: that of an earlier run that it can go on from, or else a new one."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

from sb3_softrl.experiments.config.hyperparameters import class_defaults
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import (
    LOCK,
    Run,
    claim_folder,
    exclusive,
    folder_name,
    make_folder,
    run_folders,
    settings_dir,
    write_settings,
)
from sb3_softrl.plugins import get_algorithm

logger = logging.getLogger(__name__)


def place(plans: list[Run], seeds: range, root: Path, varied: Sequence[str] = ()) -> list[Run]:
    """
    Return one run for each plan and seed, with its settings written.

    :param varied: The keys of the config that tell the plans of one algorithm and env apart.
    """
    with blame("-f"):
        make_folder(root)
    with filelock.FileLock(root / LOCK):  # another sweep may be filling the same folder
        earlier = {pair: _earlier_runs(*pair, root) for pair in dict.fromkeys((one.algo, one.env_id) for one in plans)}
        grid = []
        for plan in plans:
            by_seed = _runs_of(plan, earlier[plan.algo, plan.env_id], varied)
            for seed in seeds:
                if (old := by_seed.get(seed)) and _has_trained(old):
                    check_same(plan.algo, old.config, plan.config, f"{old.path} was trained", "this sweep")
                grid.append((dataclasses.replace(plan, args={**plan.args, "seed": seed}), old))
        return [_folder_for(plan, old, root) for plan, old in grid]


def _earlier_runs(algo: str, env_id: str, root: Path) -> list[tuple[int, Run]]:
    """With their seeds. A run of rl_zoo3, or one that began with -i, can't stand for a seed of the grid."""
    runs = []
    for path in run_folders((root / algo).glob(f"{folder_name(env_id)}_*")):
        try:
            run = Run.open(path)
            if run.env_id == env_id and run.format_version is not None and not run.options.trained_agent:
                runs.append((run.seed, run))
        except ExperimentError as error:
            logger.warning("%s is passed over: %s", path, error)
    return runs


def _runs_of(plan: Run, earlier: list[tuple[int, Run]], varied: Sequence[str]) -> dict[int, Run]:
    """For each seed, the newest run with the plan's config, or else the newest with its values of ``varied``."""
    defaults = class_defaults(get_algorithm(plan.algo).cls)
    differences = [(seed, run, _differences(run.config, plan.config, defaults)) for seed, run in earlier]
    near = {seed: run for seed, run, keys in differences if not set(keys).intersection(varied)}
    return near | {seed: run for seed, run, keys in differences if not keys}


def _differences(old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """A config that was written before an argument existed counts as having its default."""
    old, new = defaults | old, defaults | new
    return [key for key in sorted({*old, *new}, key=str) if old.get(key) != new.get(key)]


def _has_trained(run: Run) -> bool:
    return any(run.path.glob("*.zip"))


def check_same(algo: str, old: dict[str, Any], new: dict[str, Any], earlier: str, now: str) -> None:
    """Refuse to go on with other settings. ``earlier`` and ``now`` begin the two halves of the error."""
    if keys := _differences(old, new, class_defaults(get_algorithm(algo).cls)):
        had = f"with {keys[0]}={old[keys[0]]!r}" if keys[0] in old else f"without the key {keys[0]}"
        raise ExperimentError(
            f"{earlier} {had}, and {now} has {new.get(keys[0])!r}; choose another folder with -f, or delete those runs"
        )


def _folder_for(plan: Run, earlier: Run | None, root: Path) -> Run:
    if earlier and (earlier.finished or (earlier.config, earlier.options) == (plan.config, plan.options)):
        return earlier
    if earlier and _has_trained(earlier):  # the record of the command and the versions that began it stays
        args = earlier.args | {key: plan.args[key] for key in ("device", "save_freq")}
        write_mapping(settings_dir(earlier) / "args.yml", args)
        return dataclasses.replace(earlier, args=args)
    # A run that failed before it saved a model has nothing to lose, so it takes the corrected settings.
    folder = earlier.path if earlier else claim_folder(root / plan.algo, folder_name(plan.env_id))
    run = dataclasses.replace(plan, path=folder)
    with exclusive(folder):
        write_settings(run, get_algorithm(run.algo).package)
    return run
