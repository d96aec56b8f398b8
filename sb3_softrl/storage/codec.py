"""Stock values as plain JSON, and back, without pickle.

A value that JSON has no form for becomes an object whose ``"$"`` entry names its kind. The kinds, and the names in
``_CLASSES``, are part of the file format: they can be added to, but never changed.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

_SB3 = "stable_baselines3"
# Every class that a file may name, as prefix: (module, names). Calling one of them runs no code from elsewhere.
_CLASSES = {
    "policies": (f"{_SB3}.common.policies", "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy"),
    "recurrent": (
        "sb3_contrib.common.recurrent.policies",
        "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy RecurrentMultiInputActorCriticPolicy",
    ),
    "dqn": (f"{_SB3}.dqn.policies", "DQNPolicy CnnPolicy MultiInputPolicy"),
    "mixture": ("sb3_softrl.core.mixture_policy", "MixturePolicy MixtureCnnPolicy MixtureMultiInputPolicy"),
    "layers": (f"{_SB3}.common.torch_layers", "FlattenExtractor NatureCNN CombinedExtractor"),
    "buffers": (f"{_SB3}.common.buffers", "RolloutBuffer DictRolloutBuffer ReplayBuffer DictReplayBuffer"),
    "her": (_SB3, "HerReplayBuffer"),
    "schedules": (f"{_SB3}.common.utils", "ConstantSchedule FloatSchedule LinearSchedule"),
    "noise": (f"{_SB3}.common.noise", "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise"),
    "tf_like": (f"{_SB3}.common.sb2_compat.rmsprop_tf_like", "RMSpropTFLike"),
    "optim": ("torch.optim", "Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop SGD"),
    "nn": (
        "torch.nn",
        "CELU ELU GELU Hardswish Hardtanh Identity LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus "
        "Softsign Tanh",
    ),
    "numpy": ("numpy", "float32 float64"),
}
# The instances of these are nothing but their attributes.
_RECORDS = ("schedules.", "noise.")


class NotPlainError(TypeError):
    """A value is not one of the stock kinds. The message names the part of it that is not."""


@cache
def _classes() -> dict[str, type]:
    return {
        f"{prefix}.{name}": getattr(import_module(module), name)
        for prefix, (module, names) in _CLASSES.items()
        for name in names.split()
    }


def _name_of(kind: type) -> str:
    return next((name for name, stock in _classes().items() if stock is kind), "")


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def encode(value: Any, field: str, any_class: bool = False) -> Any:
    """``value`` as JSON data. ``field`` names it in a :class:`NotPlainError`.

    :param any_class: Write a class that is not stock as its path, for a reader that has been told to trust it.
    """
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "value": str(value)}
    if kind in (list, tuple, deque):
        items = [encode(item, f"{field}[{index}]", any_class) for index, item in enumerate(value)]
        if kind is deque:
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return items if kind is list else {"$": "tuple", "items": items}
    if kind in (dict, OrderedDict):
        entries = {key: encode(item, f"{field}[{key!r}]", any_class) for key, item in value.items()}
        if all(type(key) is str and key != "$" for key in entries):
            return entries
        return {"$": "dict", "items": [[encode(key, f"a key of {field}"), item] for key, item in entries.items()]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and _is_numeric(value.dtype):
        return _encode_array(value)
    if isinstance(value, type) and (_name_of(value) or any_class):
        return {"$": "class", "name": _name_of(value) or path_of(value)}
    if _name_of(kind).startswith(_RECORDS):
        return {"$": "record", "class": _name_of(kind), "attributes": encode(vars(value), field)}
    if (kind.__module__, kind.__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
        return encode(LinearSchedule(value.initial_value, 0.0, 1.0), field)
    if kind is TrainFreq:
        return {"$": "TrainFreq", "frequency": value.frequency, "unit": value.unit.value}
    if isinstance(value, PurePath):
        return {"$": "path", "value": value.as_posix()}
    return _encode_space(value, field)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _encode_array(value: Any) -> dict[str, Any]:
    flat = np.ravel(value)
    if flat.size and flat.tobytes() == flat[:1].tobytes() * flat.size:  # as the bounds of an image are
        flat = flat[:1]
    items = flat.tolist()
    if not np.isfinite(flat).all():
        items = [item if math.isfinite(item) else str(item) for item in items]
    kind = "array" if isinstance(value, np.ndarray) else "scalar"
    return {"$": kind, "dtype": value.dtype.name, "shape": list(value.shape), "items": items}


def _encode_space(space: Any, field: str) -> dict[str, Any]:
    arguments: dict[type, Callable[[], dict[str, Any]]] = {
        spaces.Box: lambda: {"low": space.low, "high": space.high, "dtype": space.dtype.name},
        spaces.Discrete: lambda: {"n": int(space.n), "start": int(space.start), "dtype": space.dtype.name},
        spaces.MultiDiscrete: lambda: {"nvec": space.nvec, "start": space.start, "dtype": space.dtype.name},
        spaces.MultiBinary: lambda: {"n": space.n},
        spaces.Dict: lambda: {"spaces": dict(space.spaces)},
        spaces.Tuple: lambda: {"spaces": list(space.spaces)},
    }
    if type(space) not in arguments:
        named = space if hasattr(space, "__qualname__") else type(space)
        what = "the class" if isinstance(space, type) else "the function" if named is space else "an instance of"
        raise NotPlainError(f"{field} is {what} {getattr(named, '__module__', None)}.{named.__qualname__}")
    return {"$": type(space).__name__, **encode(arguments[type(space)](), field)}


def decode(data: Any, trusted: Sequence[type] = ()) -> Any:
    """Undo :func:`encode`. Data that it did not write, and a class that is neither stock nor ``trusted``, raise."""
    if isinstance(data, list):
        return [decode(item, trusted) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("$") == "class":
        return ({path_of(cls): cls for cls in trusted} | _classes())[data["name"]]
    entries = {key: decode(item, trusted) for key, item in data.items() if key != "$"}
    return _DECODERS[data["$"]](entries) if "$" in data else entries


def array_bytes(data: Any) -> int:
    """The memory that the arrays in JSON data will take. An array of equal items is written as one of them."""
    if isinstance(data, dict) and data.get("$") in ("array", "scalar"):
        if not all(type(side) is int for side in data["shape"]) or len(data["shape"]) > 64:
            raise TypeError("an array without a shape")
        return abs(math.prod(data["shape"])) * np.dtype(data["dtype"]).itemsize + array_bytes(data["items"])
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return sum(array_bytes(item) for item in items if isinstance(item, dict | list))


def _decode_array(entries: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(entries["dtype"])
    if not _is_numeric(dtype):
        raise TypeError(f"an array of {dtype}")
    flat = np.array(entries["items"], dtype)
    return np.full(entries["shape"], flat[0]) if len(flat) == 1 else flat.reshape(entries["shape"])


def _decode_box(entries: dict[str, Any]) -> spaces.Box:
    low, high = entries["low"], entries["high"]
    if not low.dtype == high.dtype == entries["dtype"]:
        raise TypeError(f"a Box of {entries['dtype']} with bounds of {low.dtype} and {high.dtype}")
    return spaces.Box(low, high, dtype=low.dtype)


def _decode_record(entries: dict[str, Any]) -> Any:
    if not entries["class"].startswith(_RECORDS):
        raise KeyError(entries["class"])
    record: Any = object.__new__(_classes()[entries["class"]])
    vars(record).update(entries["attributes"])
    return record


_DECODERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "float": lambda entries: float(entries["value"]),
    "tuple": lambda entries: tuple(entries["items"]),
    "deque": lambda entries: deque(entries["items"], entries["maxlen"]),
    "dict": lambda entries: dict(entries["items"]),
    "array": _decode_array,
    "scalar": lambda entries: _decode_array(entries)[()],
    "record": _decode_record,
    "TrainFreq": lambda entries: TrainFreq(entries["frequency"], TrainFrequencyUnit(entries["unit"])),
    "path": lambda entries: Path(entries["value"]),
    "Box": _decode_box,
    # Gymnasium takes a dtype here only from 1.2.2 on.
    "Discrete": lambda entries: spaces.Discrete(**{key: item for key, item in entries.items() if item != "int64"}),
    "MultiDiscrete": lambda entries: spaces.MultiDiscrete(**entries),
    "MultiBinary": lambda entries: spaces.MultiBinary(**entries),
    # A list of pairs keeps the order of the keys, and with it the order of the network's inputs.
    "Dict": lambda entries: spaces.Dict(list(entries["spaces"].items())),
    "Tuple": lambda entries: spaces.Tuple(entries["spaces"]),
}
