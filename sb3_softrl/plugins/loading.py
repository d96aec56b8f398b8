"""Loading a model without knowing its class."""

import pkgutil
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv

from sb3_softrl.plugins.registry import list_algorithms
from sb3_softrl.storage.archive import Archive, PathOrFile
from sb3_softrl.storage.loading import stock_class

__all__ = ["load"]


def load(
    path: PathOrFile,
    env: GymEnv | str | None = None,
    device: th.device | str = "auto",
    *,
    safe: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a model as the class that saved it: one of this package's, or a subclass of one.

    :param path: What ``save`` was given.
    :param env: An env to go on learning in. Predicting needs none.
    :param device: Where the model will run.
    :param safe: Unpickle nothing and import nothing that the file names, or refuse the file.
    :param kwargs: The other arguments of the class's own ``load``, and new values for those of its constructor.
    """
    archive = Archive(path, safe)
    cls = stock_class(archive) or _subclass(archive, safe)
    return cls.load(path, env, device, **({"safe": True} if safe else {}), **kwargs)


def _subclass(archive: Archive, safe: bool) -> Any:
    name, class_path = archive.manifest["algorithm"], archive.manifest["class"]
    for spec in list_algorithms():
        if spec.class_path == class_path:
            return spec.cls
    advice = f"Import the class yourself and call {name}.load(path)."
    if safe:
        raise ValueError(
            f"{archive.label} cannot be loaded with safe=True: its class {class_path} is not in an installed plugin. "
            + advice
        )
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{archive.label} holds a {class_path}, which cannot be imported ({error}). {advice}"
        ) from None
