"""Write a saved model as a file that runs without this package."""

import logging
from pathlib import Path
from typing import Any

from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.model_files import has_manifest
from sb3_softrl.experiments.runs.options import PathLike
from sb3_softrl.experiments.runs.restoring import find_model, load_model

logger = logging.getLogger(__name__)


def export(path: PathLike, output: PathLike, *, best: bool = False, safe: bool = True) -> Path:
    """
    Export a model with its normaliser. The run's wrappers are not in the graph, and a warning names them.

    :param path: A run folder or a model's zip, of one of this package's classes or a subclass.
    :param output: The file to write. It ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
    :param best: Take the folder's best model, not its final one.
    :param safe: Run no code from the files, and import nothing on their word. ``False`` is for files that you trust.
    :return: The file that was written.
    :raises ExperimentError: If the model can't be exported. An earlier file at ``output`` is then unchanged.
    """
    saved, target = find_model(path, best), Path(output).expanduser()
    model = load_model(saved, "cpu", safe) if has_manifest(saved.path) else None
    if not isinstance(model, SoftAlgorithm):
        raise ExperimentError(
            f"{saved.path} holds a model of {saved.algo or 'another library'}; "
            "only sb3_softrl's classes and their subclasses can be exported"
        )
    with blame(f"exporting {saved.path}", ValueError, ImportError):
        model.export(target)
    if wrappers := _wrappers(saved.config):
        logger.warning("Not in the graph, so apply them around it, innermost first: %s", ", ".join(wrappers))
    return target


def _wrappers(config: dict[str, Any]) -> list[str]:
    """As the config writes them, with their arguments."""
    names = []
    for entry in [*config.get("env_wrapper", []), *config.get("vec_env_wrapper", [])]:
        name, arguments = (entry, {}) if isinstance(entry, str) else next(iter(entry.items()))
        names.append(f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})")
    return names + ([f"VecFrameStack(n_stack={config['frame_stack']})"] if config.get("frame_stack") else [])
