"""From a model's file to its data."""

import io
import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

import sb3_softrl
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.vec_normalize import detached_normalizer
from sb3_softrl.storage.archive import MANIFEST, NETWORKS, PRIOR, SECTIONS, Archive
from sb3_softrl.storage.classes import NeedsCodeError, check_attributes, check_roles
from sb3_softrl.storage.codec import decode
from sb3_softrl.storage.migrations import upgrade_buffer, upgrade_parts
from sb3_softrl.storage.missing import MissingFunction
from sb3_softrl.storage.stock_file import load_any

# These only feed the logs, so a safe load does without them when they hold something unusual.
_LOG_STATE = ("ep_info_buffer", "ep_success_buffer")


@dataclass
class Contents:
    """What a model's file holds, in the present layout. All tensors are on the CPU."""

    attributes: dict[str, Any]
    parts: dict[str, Any]
    params: dict[str, Any]
    tensors: dict[str, Any]
    #: The states of a subclass's own networks, by their paths.
    networks: dict[str, Any]
    #: Whether the manifest was enough, with its stock classes.
    is_stock: bool = True


def stock_class(archive: Archive) -> Any:
    """The class of this package that saved a file; ``None`` if a subclass from elsewhere did."""
    name = archive.manifest["algorithm"]
    ours = archive.manifest["class"].startswith("sb3_softrl.") and name in sb3_softrl.__all__
    cls = getattr(sb3_softrl, name) if ours else None
    return cls if isinstance(cls, type) and issubclass(cls, BaseAlgorithm) else None


def read_model(archive: Archive, cls: type, replaced: Collection[str], changed: Collection[str]) -> Contents:
    """Read a file for ``cls``.

    :param replaced: Attributes that are not to be read. They are ``None``.
    :param changed: Attributes that are not needed. They are left out, unless the manifest is enough to read them.
    """
    manifest = archive.manifest
    params, tensors = archive.weights()
    with archive.reading(KeyError, TypeError, AttributeError):
        states = dict(tensors.pop(NETWORKS, {}))
        contents = Contents({}, decode(manifest["parts"]), params, tensors, states)
    encoded = {name: data for section in SECTIONS for name, data in manifest[section].items()}
    attributes, reasons = contents.attributes, []
    if manifest["networks"] and not archive.safe:  # A safe load has the class build them.
        try:
            attributes |= archive.attribute(NETWORKS)
        except NeedsCodeError as error:
            reasons += [f"{name} {error}" for name in manifest["networks"] if name not in (*replaced, *changed)]
    attributes |= {name: None for name in (*encoded, *manifest["pickled"], *manifest["networks"]) if name in replaced}
    for name in [name for name in (*encoded, *manifest["pickled"]) if name not in replaced]:
        try:
            value = _read_attribute(archive, contents, name, encoded, needed=name not in changed)
            if archive.safe:
                check_attributes(cls, check_roles({name: value}))
            attributes[name] = value
        except NeedsCodeError as error:
            if name in changed or name in _LOG_STATE:
                continue
            if name == "env":
                warnings.warn(f"The env in {archive.label} is code, and was not loaded. Pass env=.", stacklevel=4)
            elif archive.safe and name in manifest["functions"] and name != "prior":
                with archive.reading(KeyError, TypeError):
                    attributes[name] = MissingFunction(name, decode(manifest["functions"][name]))
                warnings.warn(
                    f"The function in {name} is code, and was not loaded. Before the model learns, pass it again, to "
                    "load or in custom_objects.",
                    stacklevel=4,
                )
            else:
                pickled = manifest["pickled"].get(name) if archive.safe else None
                reasons.append(str(pickled or f"{name} {error}"))
    if reasons:
        raise archive.refusal(reasons)
    with archive.reading(KeyError, TypeError, IndexError):
        upgrade_parts(contents.parts, attributes.get("observation_space"))
    if isinstance(attributes.get("replay_buffer"), ReplayBuffer):
        upgrade_buffer(attributes["replay_buffer"])
    return contents


def _read_attribute(archive: Archive, contents: Contents, name: str, encoded: dict[str, Any], needed: bool) -> Any:
    def decoded(imported: bool) -> Any:
        try:
            return decode(encoded[name], imported)
        except NeedsCodeError:
            raise
        except Exception as error:
            raise ValueError(f"{archive.label}: {name} in {MANIFEST} is not a stock value ({error!r})") from None

    if name == "env" and archive.safe and encoded.get(name, ...) is not None:  # An env's id would be imported.
        raise NeedsCodeError("is an env")
    if name in encoded:
        with suppress(NeedsCodeError):
            return decoded(imported=False)
    contents.is_stock = False
    if name in encoded and archive.safe:
        return decoded(imported=True)
    if not needed:
        raise NeedsCodeError("is not needed")
    return archive.attribute(name)


def read_prior(archive: Archive, note: dict[str, Any], device: th.device | str) -> BaseAlgorithm:
    """The model that left ``note`` in the attribute ``prior``."""
    content = archive.read(PRIOR)
    if content is None:
        raise ValueError(f"{archive.label} has lost its {PRIOR}")
    file = io.BytesIO(content)
    try:
        cls = note.get("class") or stock_class(Archive(file, archive.safe))
        if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
            raise ValueError("its class is not known")
        with preserved_globals(th.device("cpu" if device == "auto" else device)):
            model = load_any(cls, file, archive.safe, device=device)
    except ValueError as error:
        raise ValueError(f"{archive.label}: in prior: {error}") from error
    if note.get("normalizer") is not None:
        model._vec_normalize_env = detached_normalizer(note["normalizer"])
    return model
