"""Stock values as plain JSON, and back, without pickle.

A value that JSON has no form for becomes an object whose ``"$"`` entry names its kind. The kinds are part of the
file format: they can be added to, but never changed.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.her import GoalSelectionStrategy

from sb3_softrl.storage.classes import (
    BASES,
    NeedsCodeError,
    check_attributes,
    check_roles,
    find_class,
    instance_of,
    path_of,
    stock_classes,
    stock_name,
)

# The instances of these are nothing but their attributes.
_RECORDS = ("schedules.", "noise.")


class NotPlainError(TypeError):
    """A value is not one of the stock kinds. The message names the part of it that is not."""


def encode(value: Any, field: str) -> Any:
    """``value`` as JSON data. ``field`` names it in a :class:`NotPlainError`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "value": str(value)}
    if kind in (list, tuple, deque):
        items = [encode(item, f"{field}[{index}]") for index, item in enumerate(value)]
        if kind is deque:
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return items if kind is list else {"$": "tuple", "items": items}
    if kind in (dict, OrderedDict):
        entries = {key: encode(item, f"{field}[{key!r}]") for key, item in value.items()}
        if all(type(key) is str and key != "$" for key in entries):
            return entries
        return {"$": "dict", "items": [[encode(key, f"a key of {field}"), item] for key, item in entries.items()]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and _is_numeric(value.dtype):
        return _encode_array(value)
    if isinstance(value, type) and (stock_name(value) or issubclass(value, BASES)):
        return {"$": "class", "name": stock_name(value) or path_of(value)}
    if stock_name(kind).startswith(_RECORDS):
        return {"$": "record", "class": stock_name(kind), "attributes": encode(vars(value), field)}
    if (kind.__module__, kind.__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
        return encode(LinearSchedule(value.initial_value, 0.0, 1.0), field)
    if kind is TrainFreq:
        return {"$": "TrainFreq", "frequency": value.frequency, "unit": value.unit.value}
    if kind is GoalSelectionStrategy:
        return {"$": "GoalSelectionStrategy", "name": value.name}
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


def decode(data: Any, imported: bool = True) -> Any:
    """Undo :func:`encode`. Data that it did not write raises.

    :param imported: Take the program's own classes too, and not only the stock ones.
    """
    if isinstance(data, list):
        return [decode(item, imported) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("$") == "class":
        if not imported and data["name"] not in stock_classes():
            raise NeedsCodeError(f"names {data['name']}")
        return stock_classes().get(data["name"]) or find_class(data["name"])
    entries = check_roles({key: decode(item, imported) for key, item in data.items() if key != "$"})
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
    cls = stock_classes()[entries["class"]]
    check_attributes(cls, entries["attributes"])
    return instance_of(cls, entries["attributes"])


_DECODERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "float": lambda entries: float(entries["value"]),
    "tuple": lambda entries: tuple(entries["items"]),
    "deque": lambda entries: deque(entries["items"], entries["maxlen"]),
    "dict": lambda entries: check_roles(dict(entries["items"])),
    "array": _decode_array,
    "scalar": lambda entries: _decode_array(entries)[()],
    "record": _decode_record,
    "TrainFreq": lambda entries: TrainFreq(entries["frequency"], TrainFrequencyUnit(entries["unit"])),
    "GoalSelectionStrategy": lambda entries: GoalSelectionStrategy[entries["name"]],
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
