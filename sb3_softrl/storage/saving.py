"""From a model's data to its file."""

import io
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.common.atomic import open_for_saving
from sb3_softrl.common.vec_normalize import describe_normalizer
from sb3_softrl.storage.archive import PathOrFile, pack


def write_model(path: PathOrFile, cls: type, attributes: dict[str, Any], **contents: Any) -> None:
    """``contents`` are the arguments of :func:`pack`. A model in ``prior`` leaves a note, and is a file of its own."""
    prior = None
    if isinstance(model := attributes.get("prior"), BaseAlgorithm):
        model.save(file := io.BytesIO())
        keeps_its_own = hasattr(model, "has_normalizer")
        note = {
            "class": None if type(model).__module__.startswith("sb3_softrl.") else type(model),
            "normalizer": None if keeps_its_own else describe_normalizer(model.get_vec_normalize_env()),
        }
        attributes, prior = attributes | {"prior": note}, file.getvalue()
    content = pack(cls, attributes, prior=prior, **contents)
    with open_for_saving(path, ".zip") as file:
        file.write(content)
