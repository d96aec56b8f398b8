"""Reading a pickle of stock objects without running it.

A pickle is a program. Here each name in it stands for a class that only notes how it was called. The objects are then
built from those notes, so nothing that the file names is ever imported or called.
"""

import io
import pickle
from collections import OrderedDict, deque
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch as th
from gymnasium import Space
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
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
)
from sb3_softrl.storage.migrations import present_path

# Objects of these classes are nothing but their attributes.
_RECORDS = Space, BaseBuffer, ActionNoise, RunningMeanStd, VecNormalize, ConstantSchedule, FloatSchedule, LinearSchedule
# Calling one of these does no more than keep its arguments.
_VALUES = {path_of(cls): cls for cls in (TrainFreq, TrainFrequencyUnit, GoalSelectionStrategy, th.device, slice)}


class _Note:
    """What a pickle did to make one object."""

    path: str
    args: tuple[Any, ...]
    items: list[Any]
    state: Any = None

    def __new__(cls, *args: Any) -> "_Note":
        note = super().__new__(cls)
        note.args, note.items = args, []
        return note

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __call__(self, *args: Any) -> Any:
        """``object.__new__(cls)`` is written as a call of what ``getattr`` returns."""
        if self.path != "builtins:getattr" or self.args[1:] != ("__new__",):
            raise NeedsCodeError(f"names {self.path}, which is code")
        return args[0]()


class _Noting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Note", (_Note,), {"path": f"{module}:{name}"})


class _Running(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(present_path(module), name)


def unpickle(file: IO[bytes], safe: bool) -> Any:
    """The object in a pickle. With ``safe``, one that is not made of stock objects is a :class:`NeedsCodeError`."""
    if not safe:
        return _Running(file).load()
    stock_classes()  # This imports SB3's and sb3-contrib's.
    try:
        return _Builder().build(_Noting(file).load())
    except NeedsCodeError:
        raise
    except Exception as error:
        raise pickle.UnpicklingError(f"{type(error).__name__}: {error}") from None


class _Builder:
    def __init__(self) -> None:
        # By the id of what each was built from, which is kept alive here. None stands for one that is being built.
        self._built: dict[int, tuple[Any, Any] | None] = {}

    def build(self, noted: Any) -> Any:
        if not isinstance(noted, _Note | type | list | tuple | set | frozenset | dict):
            return noted
        if id(noted) not in self._built:
            self._built[id(noted)] = None
            self._built[id(noted)] = noted, self._first_time(noted)
        if (entry := self._built[id(noted)]) is None:
            raise NeedsCodeError("holds an object that contains itself")
        return entry[1]

    def _first_time(self, noted: Any) -> Any:
        if isinstance(noted, _Note):
            return self._object(noted)
        if isinstance(noted, dict):
            return check_roles({self.build(key): self.build(item) for key, item in noted.items()})
        if isinstance(noted, type):
            return find_class(noted.path, (*BASES, np.number))  # type: ignore[attr-defined]
        return type(noted)(map(self.build, noted))

    def _object(self, note: _Note) -> Any:
        module, _, name = note.path.partition(":")
        match module.partition(".")[0], name:
            case "numpy", "dtype" | "scalar" | "zeros" | "_frombuffer" | "_reconstruct":
                return self._numpy(name, note)
            case "numpy", "__generator_ctor":
                generator = np.random.default_rng()
                generator.bit_generator.state = self.build(note.state or note.args[0].state[0])  # NumPy 1, or 2
                return generator
            case "torch", "_rebuild_tensor_v2":
                place = None if th.cuda.is_available() else "cpu"
                storage = th.load(io.BytesIO(note.args[0].args[0]), map_location=place, weights_only=True)
                return th._utils._rebuild_tensor_v2(storage, *self.build(note.args[1:6]))
            case "collections", "OrderedDict":
                return check_roles(OrderedDict(self.build(note.items)))
            case "collections", "deque":
                return deque(self.build(note.items), *note.args[1:])
            case "pathlib", "PosixPath" | "WindowsPath":
                return Path(*note.args)
        if note.path in _VALUES:
            return _VALUES[note.path](*self.build(note.args))
        cls, attributes = find_class(note.path, _RECORDS), self.build(note.state or {})
        check_attributes(cls, attributes)
        return instance_of(cls, attributes)

    def _numpy(self, name: str, note: _Note) -> Any:
        if name == "dtype":
            dtype = np.dtype(str(note.args[0])).newbyteorder(note.state[1])
            if dtype.kind not in "biufcOSU":
                raise NeedsCodeError(f"holds an array of {dtype}")
            return dtype
        if name == "_reconstruct":
            if note.args[0].path != "numpy:ndarray":
                raise NeedsCodeError(f"names {note.args[0].path}, which is code")
            _, shape, dtype, by_columns, data = self.build(note.state)
            if isinstance(data, list):
                return np.fromiter(data, object, len(data)).reshape(shape)
            return np.frombuffer(bytearray(memoryview(data)), dtype).reshape(shape, order="F" if by_columns else "C")
        args = self.build(note.args)
        if name == "scalar":
            return np.frombuffer(args[1], args[0])[0]
        if name == "zeros":  # A buffer's array, of which only the rows in use follow.
            array = np.zeros(args[0], args[1].newbyteorder("="))
            for rows, values in self.build(note.items):
                array[rows] = values
            return array
        flat = np.frombuffer(args[0], args[1])
        return flat.reshape(args[2]).transpose(args[4]) if args[3] == "K" else flat.reshape(args[2], order=args[3])
