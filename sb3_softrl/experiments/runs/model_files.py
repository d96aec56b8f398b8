"""
Model files that carry their run's state.

Such a file is the model's own zip plus ``run/state.json`` and ``run/config.yml``. Weights and normaliser are therefore
replaced in one atomic step and can't be paired wrongly, whichever class the model has.
"""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.config.yaml_files import read_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import FORMAT_VERSION, Run, check_version, settings_dir
from sb3_softrl.storage.normalizer import describe_normalizer

BEST = "best_model.zip"
CHECKPOINT = "checkpoint.zip"

_STATE = "run/state.json"
_CONFIG = "run/config.yml"
_MAX_STATE_BYTES = 2**27


def save_model(model: BaseAlgorithm, run: Run, path: Path, **extra: Any) -> None:
    """Save ``model`` with its normaliser, what names its env, and ``extra``."""
    state = {
        "format_version": FORMAT_VERSION,
        "algo": run.algo,
        "env": run.env_id,
        "gym_packages": run.args["gym_packages"],
        "timesteps": int(model.num_timesteps),
        "normalizer": describe_normalizer(model.get_vec_normalize_env()),
        **extra,
    }
    content = io.BytesIO()
    model.save(content)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(_STATE, json.dumps(state))
        archive.writestr(_CONFIG, (settings_dir(run) / "config.yml").read_bytes())
    with atomic_write(path) as file:
        file.write(content.getvalue())


def read_state(path: Path) -> dict[str, Any] | None:
    """Return the run's state, or None for a model that was saved in another way."""
    with blame(f"{path} is not a whole model file", zipfile.BadZipFile, zlib.error, ValueError, RecursionError):
        with zipfile.ZipFile(path) as archive:
            if _STATE not in archive.namelist():
                return None
            if archive.getinfo(_STATE).file_size > _MAX_STATE_BYTES:
                raise ExperimentError(f"{_STATE} is larger than {_MAX_STATE_BYTES // 2**20} MiB")
            state = json.loads(archive.read(_STATE))
        needed = {"algo", "env", "gym_packages", "timesteps", "normalizer"}
        if not isinstance(state, dict) or (state.get("format_version") == FORMAT_VERSION and needed - set(state)):
            raise ExperimentError(f"{_STATE} must hold {', '.join(sorted(needed))}")
    check_version(state, path)
    return state


def read_config(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        return read_mapping(zipfile.Path(archive, _CONFIG))
