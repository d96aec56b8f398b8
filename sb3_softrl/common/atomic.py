"""Replacing a file so that a failure leaves the old one whole."""

import io
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of ``path`` once the block has ended without an error."""
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if target.exists() and not target.is_file():  # A pipe or a device is written to, never replaced.
            with target.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def open_for_saving(target: str | os.PathLike[str] | io.BufferedIOBase, suffix: str) -> Iterator[Any]:
    """The caller's own file, or an atomic one at the path that SB3 would choose."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(target)
    path = path if path.suffix else Path(f"{path}{suffix}")
    while path.is_dir():
        warnings.warn(f"Path '{path}' is a folder. Will save instead to {path}_2", stacklevel=4)
        path = Path(f"{path}_2")
    with atomic_write(path) as file:
        yield file
