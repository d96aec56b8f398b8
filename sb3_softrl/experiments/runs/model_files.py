"""
Model files that carry their run's state.

Such a file is the model's own zip plus ``run/state.json`` and ``run/config.yml``. Weights and normaliser are therefore
replaced in one atomic step and can't be paired wrongly, whichever class the model has.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.vec_normalize import describe_normalizer, observation_moments
from sb3_softrl.experiments.config.yaml_files import parse_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import FORMAT_VERSION, Run, check_version, settings_dir
from sb3_softrl.experiments.runs.zips import read_members
from sb3_softrl.storage.archive import DAMAGE, MANIFEST

BEST = "best_model.zip"
CHECKPOINT = "checkpoint.zip"

_STATE = "run/state.json"
_CONFIG = "run/config.yml"
_STATE_TYPES: dict[str, Any] = {
    "algo": str,
    "env": str,
    "gym_packages": list,
    "timesteps": int,
    "normalizer": dict | None,
}
_NOT_WHOLE = "is not a whole model file"


def _statistics(model: BaseAlgorithm) -> list[Any]:
    normalizer = model.get_vec_normalize_env()
    return [] if normalizer is None else [normalizer.ret_rms, *observation_moments(normalizer).values()]


def save_model(model: BaseAlgorithm, run: Run, path: Path, **extra: Any) -> None:
    """Save ``model`` with its normaliser, what names its env, and ``extra``."""
    state = {
        "format_version": FORMAT_VERSION,
        "algo": run.algo,
        "env": run.env_id,
        "has_env": run.options.has_env,
        "gym_packages": run.options.gym_packages,
        "timesteps": int(model.num_timesteps),
        "normalizer": describe_normalizer(model.get_vec_normalize_env()),
        **extra,
    }
    content = io.BytesIO()
    model.save(content)
    # SB3's own classes would save these, in place of the last sound model.
    if not all(weights.isfinite().all() for weights in model.policy.parameters()):
        raise NonFiniteError("The weights are not finite, so the model was not saved")
    if not all(np.isfinite([one.mean, one.var]).all() for one in _statistics(model)):
        raise NonFiniteError("The normaliser's statistics are not finite, so the model was not saved")
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(_STATE, json.dumps(state))
        archive.writestr(_CONFIG, (settings_dir(run) / "config.yml").read_bytes())
    with atomic_write(path) as file:
        file.write(content.getvalue())


def read_state(path: Path) -> dict[str, Any] | None:
    """Return the run's state, or None for a model that was saved in another way."""
    if (content := read_members(path, _NOT_WHOLE, _STATE).get(_STATE)) is None:
        return None
    with blame(f"{path} {_NOT_WHOLE}", ValueError, RecursionError):
        state = json.loads(content)
        if not isinstance(state, dict):
            raise ExperimentError(f"{_STATE} must hold a JSON object")
    check_version(state, path)
    for key, kind in _STATE_TYPES.items():
        if not isinstance(state.get(key, ...), kind):
            raise ExperimentError(f"{path} {_NOT_WHOLE}: {_STATE} has no valid {key!r}")
    return state


def read_config(path: Path) -> dict[str, Any]:
    content = read_members(path, _NOT_WHOLE, _CONFIG).get(_CONFIG, b"")
    with blame(path / _CONFIG):
        return parse_mapping(content)[0]


def has_manifest(path: Path) -> bool:
    """Whether one of this package's classes saved the file."""
    with path.open("rb") as file, blame(f"{path} {_NOT_WHOLE}", *DAMAGE), zipfile.ZipFile(file) as archive:
        return MANIFEST in archive.namelist()
