"""A replay buffer's file: a NumPy ``.npz`` of the rows in use, with a JSON manifest of all else."""

import io
import json
import math
import os
import pickle
import zipfile
from contextlib import nullcontext
from typing import IO, Any

import cloudpickle
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_softrl.common.atomic import open_for_saving
from sb3_softrl.storage.archive import DAMAGE, FORMAT_VERSION, MANIFEST, PathOrFile, existing_file
from sb3_softrl.storage.classes import NeedsCodeError, check_attributes, find_class, instance_of, path_of
from sb3_softrl.storage.codec import NotPlainError, array_bytes, decode, encode
from sb3_softrl.storage.limits import MAX_ARRAY_BYTES, UnsafeError, check_unpacked_size
from sb3_softrl.storage.migrations import upgrade_buffer
from sb3_softrl.storage.pickles import unpickle

# HER makes a dict for each step, filled or not.
_MAX_INFOS = 10**7


def write_buffer(buffer: Any, path: PathOrFile) -> None:
    """Write any of SB3's replay buffers, or a subclass of one. A path with no suffix gets SB3's, ``.pkl``."""
    cls = getattr(type(buffer), "plain", type(buffer))
    state = buffer.__getstate__() if hasattr(cls, "__getstate__") else vars(buffer)
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "class": path_of(cls), "pickled": []}
    manifest |= {"attributes": {}, "arrays": {}, "infos": {}}
    # With optimize_memory_usage, the row after the last holds its next observation.
    used, stock = buffer.size() + 1, cls in (ReplayBuffer, DictReplayBuffer)

    def in_use(array: np.ndarray) -> np.ndarray:
        """A subclass may keep something of its own in the later rows."""
        if len(array) != buffer.buffer_size:
            return array
        rest = array[used:].ravel()
        if array.dtype.hasobject:
            return array[:used] if all(type(item) is dict and not item for item in rest) else array
        return array[:used] if stock or not rest.view(np.uint8).any() else array

    with open_for_saving(path, ".pkl") as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in state.items():
            if arrays := _numeric_arrays(name, value):
                for member, array in arrays.items():
                    manifest["arrays"][member] = len(array)
                    with archive.open(f"{member}.npy", "w", force_zip64=True) as target:
                        np.lib.format.write_array(target, in_use(array), allow_pickle=False)
            elif name != "device":
                try:
                    if type(value) is np.ndarray and value.ndim and value.dtype == object:
                        items = encode(in_use(value).ravel().tolist(), name)
                        manifest["infos"][name] = {"shape": value.shape, "items": items}
                    else:
                        manifest["attributes"][name] = encode(value, name)
                except (NotPlainError, RecursionError):
                    archive.writestr(f"{name}.pickle", cloudpickle.dumps(value))
                    manifest["pickled"].append(name)
        archive.writestr(MANIFEST, json.dumps(manifest, allow_nan=False))


def _numeric_arrays(name: str, value: Any) -> dict[str, np.ndarray]:
    """An array or a dict of them, by the names of their members in the file. Nothing for any other value."""
    is_dict = type(value) is dict and all(type(key) is str for key in value)
    arrays = {f"{name}/{key}": item for key, item in value.items()} if is_dict else {name: value}
    numeric = all(type(array) is np.ndarray and array.ndim and not array.dtype.hasobject for array in arrays.values())
    return arrays if numeric else {}


def read_buffer(path: PathOrFile, model: OffPolicyAlgorithm, truncate_last_traj: bool, safe: bool) -> ReplayBuffer:
    """A buffer that is ready for ``model``, from a file of ours or a pickle, as SB3 and earlier releases write.

    :param truncate_last_traj: With HER, take the episodes in progress as ended.
    """
    is_path = isinstance(path, str | os.PathLike)
    source: Any = existing_file(path, ".pkl") if isinstance(path, str | os.PathLike) else path
    label = str(source) if is_path else "The file"
    with source.open("rb") if is_path else nullcontext(source) as file:
        try:
            buffer = _read(file, label, safe)
        except NeedsCodeError as error:
            raise (UnsafeError(label, f"it {error}") if safe else ValueError(f"{label} {error}")) from None
        except UnsafeError:
            raise
        except (*DAMAGE, pickle.UnpicklingError, LookupError, TypeError, AttributeError, MemoryError) as error:
            raise ValueError(f"{label} is truncated, or is not a replay buffer for this release ({error})") from None
    for name in ("observation_space", "action_space", "n_envs"):
        if (found := getattr(buffer, name, None)) != getattr(model, name):
            raise ValueError(f"{label} has {name}={found}, but the model has {getattr(model, name)}")
    buffer.device = model.device
    if isinstance(buffer, HerReplayBuffer):
        if model.env is None:
            raise ValueError("You must pass an environment at load time when using `HerReplayBuffer`")
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    return buffer


def _read(file: IO[bytes], label: str, safe: bool) -> ReplayBuffer:
    file.seek(0)
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            if safe:
                check_unpacked_size(label, archive, file.seek(0, os.SEEK_END))
            return _from_arrays(archive, label, safe)
    file.seek(0)
    if not isinstance(buffer := unpickle(file, safe), ReplayBuffer):
        raise TypeError(f"it holds a {type(buffer).__name__}")
    upgrade_buffer(buffer)
    return buffer


def _from_arrays(archive: zipfile.ZipFile, label: str, safe: bool) -> ReplayBuffer:
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {manifest['format_version']}; upgrade sb3_softrl")
    n_infos = sum(abs(math.prod(infos["shape"])) for infos in manifest["infos"].values())
    if safe and (n_infos > _MAX_INFOS or array_bytes(manifest) > MAX_ARRAY_BYTES + archive.getinfo(MANIFEST).file_size):
        raise UnsafeError(label, f"its {MANIFEST} asks for too much memory")
    cls, state = find_class(manifest["class"], (ReplayBuffer,), safe), decode(manifest["attributes"])
    for member, length in manifest["arrays"].items():
        with archive.open(f"{member}.npy") as file:
            array = rows = np.lib.format.read_array(file, allow_pickle=False)
        if len(rows) < length:
            array = np.zeros((length, *rows.shape[1:]), rows.dtype)  # This touches no memory until it is filled.
            array[: len(rows)] = rows
        name, in_dict, key = member.partition("/")
        state[name] = state.get(name, {}) | {key: array} if in_dict else array
    for name, infos in manifest["infos"].items():
        items = decode(infos["items"])
        items += [{} for _ in range(math.prod(infos["shape"]) - len(items))]
        state[name] = np.fromiter(items, object, len(items)).reshape(infos["shape"])
    state |= {name: unpickle(io.BytesIO(archive.read(f"{name}.pickle")), safe) for name in manifest["pickled"]}
    if safe:
        check_attributes(cls, state)
    return instance_of(cls, state)
