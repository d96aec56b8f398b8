"""Loading a model without knowing its class."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv

from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.plugins.registry import list_algorithms
from sb3_softrl.storage.archive import Archive, PathOrFile
from sb3_softrl.storage.classes import NeedsCodeError, find_class
from sb3_softrl.storage.limits import UnsafeError
from sb3_softrl.storage.loading import stock_class
from sb3_softrl.storage.stock_file import load_any

__all__ = ["load"]


def load(
    path: PathOrFile,
    env: GymEnv | str | None = None,
    device: th.device | str = "auto",
    *,
    safe: bool = True,
    **kwargs: Any,
) -> Any:
    """Load a model as the class that saved it: one of this package's, or a subclass of one.

    :param path: What ``save`` was given.
    :param env: An env to go on learning in. Predicting needs none.
    :param device: Where the model will run.
    :param safe: Run and import nothing on the file's word. ``False`` is for your own files.
    :param kwargs: The other arguments of the class's own ``load``, and new values for those of its constructor.
    """
    archive = Archive(path, safe)
    return load_any(stock_class(archive) or _subclass(archive), path, safe, env=env, device=device, **kwargs)


def _subclass(archive: Archive) -> Any:
    class_path = archive.manifest["class"]
    for spec in list_algorithms():
        if spec.class_path == class_path:
            return spec.cls
    try:
        return find_class(class_path, (SoftAlgorithm,), archive.safe)
    except NeedsCodeError as error:
        reason = f"it {error}. Import the class yourself, and call {archive.manifest['algorithm']}.load(path)"
        raise (
            UnsafeError(archive.label, reason) if archive.safe else ValueError(f"{archive.label}: {reason}")
        ) from None
