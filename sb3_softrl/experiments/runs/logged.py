"""Runs that learn from a dataset."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sb3_softrl.data.logged import check_fit
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.experiments.config.hyperparameters import ENV_KEYS
from sb3_softrl.experiments.config.keywords import Keywords
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import Run, settings_dir
from sb3_softrl.experiments.runs.options import RunOptions

logger = logging.getLogger(__name__)


def takes_demonstrations(cls: type) -> bool:
    return "demonstrations" in Keywords.of(cls).kinds


def method_of(cls: type, options: RunOptions) -> str:
    """The name of the method that trains."""
    if not options.data or (takes_demonstrations(cls) and options.has_env):
        return "learn"
    if name := next((name for name in ("imitate", "learn_offline") if hasattr(cls, name)), None):
        return name
    raise ExperimentError(f"{options.algo} cannot learn from --data; use kl_ppo to imitate, or soft_dqn to improve")


def default_budget(cls: type, method: str) -> int:
    return inspect.signature(getattr(cls, method)).parameters["gradient_steps"].default


def check_config(config: dict[str, Any], cls: type, options: RunOptions) -> None:
    if takes_demonstrations(cls) and not options.data:
        raise ExperimentError(f"{options.algo} learns from demonstrations; pass them to softrl train with --data")
    if not options.has_env and (keys := [key for key in ENV_KEYS if config.get(key)]):
        raise ExperimentError(f"{keys[0]} describes an env, and there is none; remove it, or pass --env")


def read_dataset(path: Path, columns: dict[str, Any] | None, owner: Any = None) -> Dataset:
    """
    A file from ``Dataset.save``, or a table.

    :param owner: A model or an env, whose spaces the dataset must fit.
    """
    with blame("--data", ValueError, TypeError, ImportError, OSError):
        if path.suffix.lower() == ".npz":
            data = Dataset.load(path)
        else:
            if not (columns or {}).get("action"):
                raise ExperimentError(
                    "a table's columns must be named, under the config's key columns or as in: "
                    "--columns observation:\"['stock','weekday']\" action:order reward:profit episode:store"
                )
            with blame("columns"):
                arguments = Keywords.of(Dataset.from_table).fit(columns or {})
            both: Any = {name: getattr(owner, name, None) for name in ("observation_space", "action_space")}
            data = Dataset.from_table(path, **(both | arguments))
        if owner is not None:
            check_fit(owner, data, "the model" if hasattr(owner, "policy") else "the env")
    return data


def dataset_of(run: Run, env: Any) -> Dataset:
    """The run's config takes the labels, so that a later table gets the same codes."""
    data = read_dataset(Path(run.options.data or ""), run.config.get("columns"), env)
    if data.labels and "columns" in run.config and run.config["columns"].get("labels") != data.labels:
        run.config["columns"]["labels"] = data.labels
        write_mapping(settings_dir(run) / "config.yml", run.config)
    for line in str(data).splitlines():
        logger.info("%s", line)
    return data


def trainer(model: Any, method: str, data: Dataset) -> Callable[..., Any]:
    """``imitate`` or ``learn_offline``, called as ``learn`` is."""

    def train(steps: int, callback: Any, reset_num_timesteps: bool, **_: Any) -> None:
        getattr(model, method)(
            data, steps, callback=callback, reset_num_timesteps=reset_num_timesteps, progress_bar=False
        )

    return train
