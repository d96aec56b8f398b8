"""What a file may ask of the memory under ``safe=True``. Each limit is far above real use, and is checked unread."""

import io
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch as th
from torch.nn.modules.module import register_module_parameter_registration_hook

# A file may unpack to this many bytes, plus this many times its own size. `save` compresses only the manifest.
UNPACKED_BYTES, UNPACKED_FACTOR = 2**24, 20
MAX_ARRAY_BYTES = 2**27
MAX_NESTED_PRIORS = 50


class UnsafeError(ValueError):
    """Only ``safe=False`` opens the file."""

    def __init__(self, label: object, reason: str) -> None:
        super().__init__(
            f"{label} cannot be opened safely: {reason}. "
            "If you trust the file, pass safe=False, or --no-safe to softrl."
        )


def check_unpacked_size(label: str, archive: zipfile.ZipFile, size: int) -> None:
    """The weights and the prior are zips within the zip, and all draw on one allowance."""
    allowed = UNPACKED_BYTES + UNPACKED_FACTOR * size
    pending, unpacked = [(archive, 0)], 0
    while pending:
        archive, depth = pending.pop()
        members = archive.infolist()
        # What a zip within holds uncompressed has been counted already, as the size of that zip.
        unpacked += max(0, sum(member.file_size for member in members) - (archive.start_dir if depth else 0))
        if unpacked > allowed:
            raise UnsafeError(label, f"it unpacks to over {allowed >> 20} MiB, the limit for a file of its size")
        if depth > MAX_NESTED_PRIORS + 1:
            raise UnsafeError(label, f"its priors are nested over {MAX_NESTED_PRIORS} deep")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise zipfile.BadZipFile("a member is neither stored nor deflated")
        inner = (member for member in members if member.filename.endswith((".pth", ".zip")))
        pending += [(zipfile.ZipFile(io.BytesIO(archive.read(member))), depth + 1) for member in inner]


def check_sizes(label: str, attributes: Mapping[str, Any], limits: Mapping[str, int]) -> None:
    for name, limit in limits.items():
        if isinstance(size := attributes.get(name), int | float) and size > limit:
            raise UnsafeError(label, f"it asks for {name}={size}, and the limit is {limit:,}; pass a lower {name}=")


def _tensors(value: Any) -> Iterator[th.Tensor]:
    if isinstance(value, th.Tensor):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _tensors(item)


@contextmanager
def networks_within(label: str, weights: Any) -> Iterator[None]:
    """Stop the block as soon as it makes clearly more parameters than the file holds ``weights`` for.

    A layer registers its weight before it fills it in, so the memory of one that is too large is never touched.
    """
    tensors = list(_tensors(weights))
    if any(one.layout != th.strided or one.is_meta or one.nbytes > one.untyped_storage().nbytes() for one in tensors):
        raise UnsafeError(label, "it holds a tensor without the numbers to fill it")
    held = sum({one.untyped_storage().data_ptr(): one.numel() for one in tensors}.values())
    thread, asked = threading.get_ident(), []

    def count(module: Any, name: str, parameter: th.Tensor) -> None:
        if threading.get_ident() == thread:
            asked.append(parameter.numel())
            if sum(asked) > 2 * held + 10_000 or len(asked) > min(2 * len(tensors) + 100, 10_000):
                raise UnsafeError(label, f"it asks for larger networks than its {held:,} saved numbers can fill")

    with register_module_parameter_registration_hook(count):
        yield
