"""The model file: SB3's zip, with a JSON manifest of everything in it that is not a weight."""

import io
import json
import lzma
import os
import pickle
import platform
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import torch as th
from stable_baselines3.common.save_util import json_to_data, load_from_zip_file, save_to_zip_file

from sb3_softrl import __version__
from sb3_softrl.core.archive import refuse_other_class
from sb3_softrl.storage.codec import NotPlainError, array_bytes, decode, encode, path_of
from sb3_softrl.storage.limits import MAX_ARRAY_BYTES, LimitError, check_unpacked_size

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PRIOR = "prior.zip"
MAX_MANIFEST_BYTES = 2**28

PathOrFile = str | os.PathLike[str] | io.BufferedIOBase

#: What reading a damaged zip can raise: a flipped bit in its index may ask for a password or another compression.
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, OverflowError, RuntimeError, ValueError)

_SECTIONS = ("spaces", "arguments", "state")
_LIBRARIES = ("stable_baselines3", "torch", "gymnasium", "numpy")


def pack(
    cls: type,
    attributes: Mapping[str, Any],
    arguments: Collection[str],
    params: dict[str, Any],
    tensors: dict[str, Any],
    prior: bytes | None,
) -> bytes:
    """The bytes of a model file. ``arguments`` names the attributes that the constructor was given."""
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "algorithm": cls.__name__,
        "class": path_of(cls),
        "bases": [base.__name__ for base in cls.__mro__[1:]],
        "versions": {
            "sb3_softrl": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        **{section: {} for section in (*_SECTIONS, "pickled")},
    }
    for name, value in attributes.items():
        section = "arguments" if name in arguments else "state"
        try:
            manifest["spaces" if name in ("observation_space", "action_space") else section][name] = encode(value, name)
        except (NotPlainError, RecursionError) as error:
            manifest["pickled"][name] = str(error)
            _require_picklable(name, value)
            with suppress(
                NotPlainError, RecursionError
            ):  # If only classes stand in the way, a safe load may know them.
                manifest.setdefault("with_classes", {})[name] = encode(value, name, any_class=True)
    text = json.dumps(manifest, indent=1, allow_nan=False)
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"The model's attributes take over {MAX_MANIFEST_BYTES >> 20} MiB as JSON; exclude= some")
    file = io.BytesIO()
    save_to_zip_file(file, {**attributes, "_setup_model": partial(refuse_other_class, cls.__name__)}, params, tensors)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED)
        if prior is not None:
            archive.writestr(PRIOR, prior)
    return file.getvalue()


def _require_picklable(name: str, value: Any) -> None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(
            f"The model's attribute {name!r} cannot be pickled ({error}); pass exclude=[{name!r}] to save the rest"
        ) from error


def existing_file(path: str | os.PathLike[str], suffix: str) -> Path:
    """``path``, or else ``path`` with the suffix that saving adds."""
    for candidate in (Path(path), Path(f"{os.fspath(path)}{suffix}")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no file {os.fspath(path)!r}, with or without {suffix!r}")


def was_squashed(source: PathOrFile) -> bool:
    """Whether a model file, ours or SB3's, holds a Gaussian policy that was squashed for the sake of its entropy."""
    with zipfile.ZipFile(existing_file(source, ".zip") if isinstance(source, str | os.PathLike) else source) as archive:
        return MANIFEST in archive.namelist() and bool(json.loads(archive.read(MANIFEST))["state"].get("_squashed"))


class Archive:
    """A model file that has been read and found whole. Only :meth:`unpickle` runs code from it."""

    def __init__(self, source: PathOrFile, safe: bool = False) -> None:
        if isinstance(source, str | os.PathLike):
            path = existing_file(source, ".zip")
            self.label, self.content = str(path), path.read_bytes()
        else:
            source.seek(0)
            self.label, self.content = "The file", source.read()
        with self._reading():
            self._zip = zipfile.ZipFile(io.BytesIO(self.content))
            # The weights and the prior are zips themselves, and in a truncated file one of them passes for the whole.
            if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
                raise zipfile.BadZipFile("its index is missing")
        ours = MANIFEST in self._zip.namelist()
        if ours and self._zip.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{self.label} has a {MANIFEST} of over {MAX_MANIFEST_BYTES >> 20} MiB")
        with self._reading():
            if safe:
                check_unpacked_size(self.label, self._zip, len(self.content))
            if (member := self._zip.testzip()) is not None:
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        if not ours:
            raise ValueError(
                f"{self.label} was not saved by sb3_softrl: it has no {MANIFEST}. Load it with the class that saved "
                "it, or take its weights with model.set_parameters(path)."
            )
        self.manifest = self._read_manifest()
        with self._reading(KeyError, TypeError):
            if safe and array_bytes(self.manifest) > MAX_ARRAY_BYTES:
                raise LimitError(self.label, f"the arrays in its {MANIFEST} take over {MAX_ARRAY_BYTES >> 20} MiB")

    @contextmanager
    def _reading(self, *also: type[Exception]) -> Iterator[None]:
        damage: tuple[type[Exception], ...] = (*DAMAGE, *also)
        try:
            yield
        except LimitError:
            raise
        except damage as error:
            raise ValueError(f"{self.label} is truncated or damaged, or wasn't a zip-file at all ({error})") from None

    def _read_manifest(self) -> dict[str, Any]:
        with self._reading():
            manifest = json.loads(self._zip.read(MANIFEST))
        found = manifest.get("format_version") if isinstance(manifest, dict) else None
        if isinstance(found, int) and found > FORMAT_VERSION:
            raise ValueError(
                f"{self.label} has format version {found}, and sb3_softrl {__version__} reads up to "
                f"{FORMAT_VERSION}. Upgrade sb3_softrl."
            )
        layout = {"format_version": int, "algorithm": str, "class": str, "bases": list, "pickled": dict}
        for key, kind in {**layout, **dict.fromkeys(_SECTIONS, dict)}.items():
            if found is None or not isinstance(manifest.get(key), kind):
                raise ValueError(f"{self.label} is truncated or damaged: {MANIFEST} has no valid {key!r}")
        return manifest

    def read(self, member: str) -> bytes | None:
        return self._zip.read(member) if member in self._zip.namelist() else None

    def attributes(self, replaced: Collection[str]) -> dict[str, Any]:
        """The attributes that the manifest holds in full, with ``None`` for those that the caller will replace."""
        attributes = {}
        for section in _SECTIONS:
            for name, data in self.manifest[section].items():
                try:
                    attributes[name] = None if name in replaced else decode(data)
                except Exception as error:
                    raise ValueError(f"{self.label}: {name} in {MANIFEST} is not a stock value ({error!r})") from None
        return attributes

    def with_classes(self, trusted: Sequence[type]) -> dict[str, Any]:
        """Those of the pickled attributes that are plain but for ``trusted`` classes."""
        attributes = {}
        for name in self.manifest["pickled"]:
            with suppress(Exception):  # It then stays among those that only a pickle holds, and is refused by name.
                attributes[name] = decode(self.manifest["with_classes"][name], trusted)
        return attributes

    def unpickle(self, names: Collection[str]) -> dict[str, Any]:
        """The named attributes, from SB3's ``data`` member."""
        if not names:
            return {}
        stored = json.loads(self._zip.read("data"))
        try:
            return json_to_data(json.dumps({name: stored[name] for name in names}))
        except ImportError as error:
            raise ValueError(
                f"{self.label} needs code that is missing here ({error}): "
                f"{'; '.join(self.manifest['pickled'][name] for name in names)}. Replace it through custom_objects."
            ) from error

    def weights(self, device: th.device) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dicts and the loose tensors, through PyTorch's ``weights_only`` reader."""
        with self._reading(pickle.UnpicklingError, KeyError, IndexError, TypeError):
            _, params, tensors = load_from_zip_file(io.BytesIO(self.content), load_data=False, device=device)
        return params, tensors or {}
