"""From a model to its file."""

import io
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_softrl.common.arguments import arguments_of, attribute_of
from sb3_softrl.common.atomic import open_for_saving
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.vec_normalize import describe_normalizer
from sb3_softrl.storage.archive import PathOrFile, pack


def save_model(
    model: BaseAlgorithm, path: PathOrFile, exclude: Iterable[str], include: Iterable[str], state: dict[str, Any]
) -> None:
    """Write the model's attributes and weights. ``state`` is what its components add to the former."""
    for name, weights in model.policy.named_parameters():
        if not weights.isfinite().all():
            raise NonFiniteError(f"The weights {name} are not finite, so the model was not saved")
    state_dicts, tensor_names = model._get_torch_save_params()
    left_out = {*exclude, *model._excluded_save_params()} - set(include)
    left_out |= {name.split(".")[0] for name in (*state_dicts, *tensor_names)}
    attributes = {name: value for name, value in (vars(model) | state).items() if name not in left_out}
    prior = _pack_prior(attributes) if isinstance(attributes.get("prior"), BaseAlgorithm) else None
    tensors = {name: recursive_getattr(model, name) for name in tensor_names}
    arguments = set(map(attribute_of, arguments_of(type(model)))) - {"env"}
    content = pack(type(model), attributes, arguments, model.get_parameters(), tensors, prior)
    with open_for_saving(path, ".zip") as file:
        file.write(content)


def _pack_prior(attributes: dict[str, Any]) -> bytes:
    """A model in ``prior`` is saved as a file of its own, and leaves a note in its place."""
    model, file = attributes["prior"], io.BytesIO()
    model.save(file)
    keeps_its_own = hasattr(model, "has_normalizer")
    attributes["prior"] = {
        "class": None if type(model).__module__.startswith("sb3_softrl.") else type(model),
        "normalizer": None if keeps_its_own else describe_normalizer(model.get_vec_normalize_env()),
    }
    return file.getvalue()
