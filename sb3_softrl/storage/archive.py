"""The model file: SB3's zip, with a JSON manifest of everything in it that is not a weight."""

import base64
import io
import json
import lzma
import os
import pickle
import platform
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

from sb3_softrl import __version__
from sb3_softrl.storage.classes import NeedsCodeError, path_of
from sb3_softrl.storage.codec import NotPlainError, array_bytes, encode
from sb3_softrl.storage.limits import MAX_ARRAY_BYTES, UnsafeError, check_unpacked_size
from sb3_softrl.storage.migrations import upgrade_manifest
from sb3_softrl.storage.missing import values_of
from sb3_softrl.storage.networks import is_trained, states_of
from sb3_softrl.storage.pickles import unpickle

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
PRIOR = "prior.zip"
# The networks of a subclass's own: the name of their states among the tensors, and of their pickle in `data`.
NETWORKS = "_own_networks"
# The manifest's sections that hold attributes.
SECTIONS = ("spaces", "arguments", "state")
MAX_MANIFEST_BYTES = 2**28

PathOrFile = str | os.PathLike[str] | io.BufferedIOBase

#: What reading a damaged zip can raise: a flipped bit in its index may ask for a password or another compression.
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, OverflowError, RuntimeError, ValueError)

_LIBRARIES = ("stable_baselines3", "torch", "gymnasium", "numpy")


def refuse_other_class(algorithm: str) -> NoReturn:
    """Saved files name this function. SB3's ``load`` calls it in place of ``_setup_model``; ours never reads it."""
    raise ValueError(
        f"This file holds sb3_softrl's {algorithm}: open it with sb3_softrl.load(path). "
        "To give another algorithm its weights, use model.set_parameters(path)."
    )


def pack(
    cls: type,
    attributes: Mapping[str, Any],
    *,
    arguments: Collection[str],
    schedules: Collection[str],
    parts: dict[str, Any],
    params: dict[str, Any],
    tensors: dict[str, Any],
    prior: bytes | None,
) -> bytes:
    """The bytes of a model file.

    :param arguments: The names of the attributes that the constructor was given.
    :param schedules: The names of those that, if they are functions, take the remaining progress.
    :param parts: The state of each of the model's parts.
    :param params: The state dicts.
    :param prior: The file of the model in ``prior``.
    """
    networks = {name: value for name, value in attributes.items() if name not in arguments and is_trained(value)}
    others = {name: value for name, value in attributes.items() if name not in networks}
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
        **{section: {} for section in (*SECTIONS, "pickled", "functions")},
        "networks": list(networks),
        "parts": encode(parts, "parts"),
    }
    for name, value in attributes.items():
        section = "arguments" if name in arguments else "state"
        try:
            manifest["spaces" if name in ("observation_space", "action_space") else section][name] = encode(value, name)
        except (NotPlainError, RecursionError) as error:
            _require_picklable(name, value)
            if name in networks:
                continue
            manifest["pickled"][name] = str(error)
            if callable(value) and not isinstance(value, type) and not is_trained(value):
                progress = attributes.get("_current_progress_remaining", 1.0)
                manifest["functions"][name] = encode(values_of(value, progress) if name in schedules else [], name)
    text = json.dumps(manifest, indent=1, allow_nan=False)
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"The model's attributes take over {MAX_MANIFEST_BYTES >> 20} MiB as JSON; exclude= some")
    if networks:  # In one pickle, an optimizer keeps hold of its network.
        others, tensors = others | {NETWORKS: networks}, tensors | {NETWORKS: states_of(networks)}
    file = io.BytesIO()
    save_to_zip_file(file, others | {"_setup_model": partial(refuse_other_class, cls.__name__)}, params, tensors)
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


class ModelZip:
    """A model's file, ours or SB3's, that has been read and found whole. With ``safe``, nothing here runs its code."""

    def __init__(self, source: PathOrFile, safe: bool) -> None:
        self.safe = safe
        if isinstance(source, str | os.PathLike):
            path = existing_file(source, ".zip")
            self.label, self.content = str(path), path.read_bytes()
        else:
            source.seek(0)
            self.label, self.content = "The file", source.read()
        with self.reading():
            self._zip = zipfile.ZipFile(io.BytesIO(self.content))
            # The weights and the prior are zips themselves, and in a truncated file one of them passes for the whole.
            if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
                raise zipfile.BadZipFile("its index is missing")
        if MANIFEST in self._zip.namelist() and self._zip.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{self.label} has a {MANIFEST} of over {MAX_MANIFEST_BYTES >> 20} MiB")
        with self.reading():
            if safe:
                check_unpacked_size(self.label, self._zip, len(self.content))
            if (member := self._zip.testzip()) is not None:
                raise zipfile.BadZipFile(f"{member} fails its checksum")

    @contextmanager
    def reading(self, *also: type[Exception]) -> Iterator[None]:
        damage: tuple[type[Exception], ...] = (*DAMAGE, *also)
        try:
            yield
        except (UnsafeError, NeedsCodeError):
            raise
        except damage as error:
            raise ValueError(f"{self.label} is truncated or damaged, or wasn't a zip-file at all ({error})") from None

    def read(self, member: str) -> bytes | None:
        return self._zip.read(member) if member in self._zip.namelist() else None

    @cached_property
    def data(self) -> dict[str, Any]:
        """SB3's member ``data``: each attribute as JSON, or as a pickle."""
        with self.reading(KeyError, TypeError):
            return dict(json.loads(self._zip.read("data")))

    def attribute(self, name: str) -> Any:
        """From ``data``. One that cannot be read without code, or whose code is not here, is a ``NeedsCodeError``."""
        with self.reading(KeyError, AttributeError):
            if not (isinstance(entry := self.data[name], dict) and ":serialized:" in entry):
                return entry
            content = base64.b64decode(entry[":serialized:"].encode())
        try:
            return unpickle(io.BytesIO(content), self.safe)
        except (pickle.UnpicklingError, ImportError, AttributeError, RuntimeError, TypeError) as error:
            raise NeedsCodeError(f"cannot be unpickled ({error})") from error

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dicts and the loose tensors, on the CPU, through PyTorch's ``weights_only`` reader."""
        with self.reading(pickle.UnpicklingError, KeyError, IndexError, TypeError):
            _, params, tensors = load_from_zip_file(io.BytesIO(self.content), load_data=False, device="cpu")
        return params, tensors or {}

    def refusal(self, reasons: Collection[str]) -> ValueError:
        """The error for attributes that could not be read."""
        text = "; ".join(reasons) + ". Import your own classes before you load, or pass a value in its place"
        return UnsafeError(self.label, text) if self.safe else ValueError(f"{self.label}: {text}.")


class Archive(ModelZip):
    """The file of one of this package's models. Its ``manifest`` has the present layout, however old the file is."""

    def __init__(self, source: PathOrFile, safe: bool = True) -> None:
        super().__init__(source, safe)
        if (text := self.read(MANIFEST)) is None:
            raise ValueError(
                f"{self.label} was not saved by sb3_softrl: it has no {MANIFEST}. Load it with the class that saved "
                "it, or take its weights with model.set_parameters(path)."
            )
        with self.reading(KeyError, TypeError, AttributeError):
            self.manifest = manifest = json.loads(text)
            if not (newer := manifest["format_version"] > FORMAT_VERSION):
                upgrade_manifest(manifest)
        if newer:
            raise ValueError(
                f"{self.label} has format version {manifest['format_version']}, and sb3_softrl {__version__} reads up "
                f"to {FORMAT_VERSION}. Upgrade sb3_softrl."
            )
        layout = {"algorithm": str, "class": str, "bases": list, "networks": list}
        for key, kind in (layout | dict.fromkeys([*SECTIONS, "parts", "pickled", "functions"], dict)).items():
            if not isinstance(manifest.get(key), kind):
                raise ValueError(f"{self.label} is truncated or damaged: {MANIFEST} has no valid {key!r}")
        with self.reading(KeyError, TypeError):
            if safe and array_bytes(manifest) > MAX_ARRAY_BYTES:
                raise UnsafeError(self.label, f"the arrays in its {MANIFEST} take over {MAX_ARRAY_BYTES >> 20} MiB")


def saved_state(source: PathOrFile) -> dict[str, Any]:
    """The section ``state`` of a model's manifest, as JSON data. SB3's own files have none."""
    return Archive(source, safe=False).manifest["state"] if ModelZip(source, safe=False).read(MANIFEST) else {}
