"""A dataset's file: NumPy's ``.npz`` of plain arrays, with a description in JSON."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.atomic import open_for_saving

PathOrFile = str | os.PathLike[str] | io.BufferedIOBase

FORMAT_VERSION = 2
_DESCRIPTION = "description"
_SPACES = {
    "Box": ("low", "high", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}


def write_fields(path: PathOrFile, fields: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := f"array_{len(arrays)}"] = value
            return ["array", name]
        if isinstance(value, spaces.Dict | dict):
            return ["Dict" if isinstance(value, spaces.Dict) else "dict", {k: plain(v) for k, v in value.items()}]
        if isinstance(value, spaces.Space):
            kind = next(kind for kind in _SPACES if isinstance(value, getattr(spaces, kind)))
            return [kind, {name: plain(getattr(value, name)) for name in _SPACES[kind]}]
        return ["value", value.name if isinstance(value, np.dtype) else value]

    description = json.dumps({"format_version": FORMAT_VERSION, "fields": plain(fields)}, default=int)
    arrays[_DESCRIPTION] = np.array(description)
    with open_for_saving(path, ".npz") as file:
        np.savez(file, **arrays)


def read_fields(path: PathOrFile) -> dict[str, Any]:
    if isinstance(path, str | os.PathLike) and not Path(path).suffix and not Path(path).is_file():
        path = f"{os.fspath(path)}.npz"

    def built(kind: str, content: Any) -> Any:
        if kind in ("array", "value"):
            return arrays[content] if kind == "array" else content
        parts = {key: built(*part) for key, part in content.items()}
        if kind in ("dict", "Dict"):
            return parts if kind == "dict" else spaces.Dict(list(parts.items()))
        return getattr(spaces, kind)(**{name: parts[name] for name in _SPACES[kind]})

    try:
        with np.load(path) as arrays:
            description = json.loads(arrays[_DESCRIPTION].item())
            if (version := description["format_version"]) <= FORMAT_VERSION:
                return built(*description["fields"])
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a whole file from Dataset.save. For a CSV or Parquet file, use Dataset.from_table."
        ) from error
    raise ValueError(
        f"{path} has dataset format {version}, and this sb3_softrl reads up to {FORMAT_VERSION}; upgrade it"
    )
