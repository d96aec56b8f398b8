"""Opening a model of SB3 or sb3-contrib without running its file's code."""

import io
from typing import Any

from sb3_softrl.storage.archive import ModelZip, PathOrFile
from sb3_softrl.storage.classes import NeedsCodeError, check_attributes, check_roles
from sb3_softrl.storage.limits import UnsafeError, check_sizes
from sb3_softrl.storage.missing import MissingFunction

# Acting needs none of these. Building an optimizer asks for the first learning rate.
_SCHEDULES = (
    *("learning_rate", "lr_schedule", "clip_range", "clip_range_vf"),
    *("exploration_schedule", "delta_std", "delta_std_schedule"),
)
_LIMITS = {"n_envs": 10**5, "n_steps": 10**7, "buffer_size": 10**8}


def load_any(cls: Any, source: PathOrFile, safe: bool, **kwargs: Any) -> Any:
    """``cls.load(source, **kwargs)``, for one of this package's classes or any other of SB3's kind."""
    if any(base.__module__.startswith("sb3_softrl.") for base in cls.__mro__):
        return cls.load(source, **kwargs, **({} if safe else {"safe": False}))
    if not safe:
        return cls.load(source, **kwargs)
    file = ModelZip(source, safe)
    if not cls.load.__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
        raise UnsafeError(file.label, f"{cls.__name__} has a load of its own, which may run code from the file")
    given = kwargs.pop("custom_objects", None) or {}
    # SB3 unpickles no attribute that it is given a value for.
    return cls.load(io.BytesIO(file.content), custom_objects=_attributes(cls, file, given) | given, **kwargs)


def _attributes(cls: type, file: ModelZip, given: dict[str, Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"env": None}  # An env's id would be imported.
    reasons = []
    for name in sorted(file.data.keys() - given.keys() - {"env"}):
        try:
            check_attributes(cls, [name])
            attributes |= check_roles({name: file.attribute(name)})
        except NeedsCodeError as error:
            if name in _SCHEDULES:
                attributes[name] = MissingFunction(name, [(1.0, 0.0)])
            else:
                reasons.append(f"{name} {error}")
    if reasons:
        raise file.refusal(reasons)
    check_sizes(file.label, attributes, _LIMITS)
    return attributes
