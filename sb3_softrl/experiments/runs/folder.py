"""A run's folder: its layout, and the files that say how it was set up."""

import json
import os
import platform
import shlex
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.config.yaml_files import read_mapping, write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.options import RunOptions

FORMAT_VERSION = 1
LOCK = ".lock"
SCORE = "score.json"

_LIBRARIES = ("sb3_softrl", "stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy")


@dataclass(frozen=True)
class Run:
    """
    A run folder, written by :func:`train` or by rl_zoo3.

    :param path: The folder, such as ``logs/soft_dqn/CartPole-v1_1``.
    :param config: The resolved config, as in ``config.yml``.
    :param args: The options, as in ``args.yml``.
    :param format_version: The version of the folder's format, or None if rl_zoo3 wrote it.
    """

    path: Path
    config: dict[str, Any]
    args: dict[str, Any]
    format_version: int | None = FORMAT_VERSION

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Read the run folder at ``path``."""
        path = Path(path).expanduser()
        found = list(path.glob("*/args.yml"))
        if len(found) != 1:
            inside = sorted(file.parents[1] for depth in (2, 3) for file in path.glob("*/" * depth + "args.yml"))
            hint = f"; did you mean {inside[-1]}?" if inside else ", which holds <env>/args.yml"
            raise ExperimentError(f"{path} is not a run folder{hint}" if path.exists() else f"{path} does not exist")
        settings = found[0].parent
        version = None
        if (settings / "run.json").exists():
            version = check_version(read_json(settings / "run.json"), path)
        args = read_mapping(found[0])
        if not all(isinstance(args.get(key), str) for key in ("algo", "env")):
            raise ExperimentError(f"{found[0]} must name the run's 'algo' and 'env'")
        return cls(path, read_mapping(settings / "config.yml"), args, version)

    @property
    def algo(self) -> str:
        """The algorithm's registered name."""
        return self.args["algo"]

    @property
    def env_id(self) -> str:
        """The Gymnasium id of the env."""
        return self.args["env"]

    @property
    def seed(self) -> int:
        """The seed, also when it was drawn at random."""
        if type(self.args.get("seed")) is not int:
            raise ExperimentError(f"{settings_dir(self) / 'args.yml'} must hold the run's 'seed'")
        return self.args["seed"]

    @cached_property
    def options(self) -> RunOptions:
        """``args``, checked, and with the default of each option that the folder is too old to have."""
        with blame(settings_dir(self) / "args.yml"):
            return RunOptions.pick(self.args)

    @property
    def model_path(self) -> Path:
        """The final model, which exists once the run is finished."""
        return self.path / f"{folder_name(self.env_id)}.zip"

    @property
    def finished(self) -> bool:
        """Whether training has ended and saved its final model."""
        return self.model_path.exists()


def run_folders(candidates: Iterable[Path]) -> list[Path]:
    """Those of ``candidates`` that hold a run, or what is left of one. Oldest first within each parent."""
    marks = ("*/args.yml", "*/run.json", "*/command.txt", "progress.jsonl")
    folders = {path for path in candidates if any(any(path.glob(mark)) for mark in marks)}
    return sorted(folders, key=lambda path: (path.parent, len(path.name), path.name))


def folder_name(env_id: str) -> str:
    return env_id.replace("/", "-")


def settings_dir(run: Run) -> Path:
    return run.path / folder_name(run.env_id)


def read_json(path: Path) -> dict[str, Any]:
    with blame(path, ValueError, RecursionError):
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ExperimentError("expected a JSON object")
    return data


def write_json(path: Path, data: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")


def check_version(record: dict[str, Any], source: Path) -> int:
    version = record.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ExperimentError(
            f"{source} has run format {version!r}, and this sb3_softrl reads up to {FORMAT_VERSION}; upgrade it"
        )
    return version


def make_folder(path: Path) -> Path:
    if files := [one for one in (path, *path.parents) if one.exists() and not one.is_dir()]:
        raise ExperimentError(f"{files[0]} is a file, not a folder")
    path.mkdir(parents=True, exist_ok=True)
    return path


def claim_folder(parent: Path, name: str, unique: bool = False) -> Path:
    """
    Create ``parent/name_N`` with the next free N. ``mkdir`` is atomic, so two processes never get the same one.

    :param unique: Append a UUID, so that no other machine has the same name either.
    """
    make_folder(parent)
    ending = f"_{uuid.uuid4()}" if unique else ""
    suffixes = [entry.name.removeprefix(f"{name}_") for entry in parent.iterdir() if entry.name.startswith(f"{name}_")]
    number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    while True:
        number += 1
        try:
            (path := parent / f"{name}_{number}{ending}").mkdir()
        except FileExistsError:
            continue
        return path


def write_settings(run: Run, plugin_package: str) -> None:
    """Write all that is needed to train ``run`` from its first step. ``args.yml``, which marks a run, comes last."""
    settings = settings_dir(run)
    settings.mkdir(exist_ok=True)
    versions = {name: metadata.version(name) for name in (*_LIBRARIES, plugin_package)}
    record = {
        "format_version": FORMAT_VERSION,
        "versions": {"python": platform.python_version(), **versions},
        "platform": platform.platform(),
    }
    write_json(settings / "run.json", record)
    (settings / "command.txt").write_bytes(os.fsencode(shlex.join(sys.orig_argv) + "\n"))
    write_mapping(settings / "config.yml", run.config)
    write_mapping(settings / "args.yml", run.args)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other processes from training in ``folder``. The system drops the lock however its holder ends."""
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ExperimentError(f"{folder} is being trained by another process") from None
    try:
        yield
    finally:
        lock.release()
