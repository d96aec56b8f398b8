"""Compiling the kernels once for each machine, and loading them in every later process."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from filelock import FileLock
from llvmlite import binding
from numba.extending import register_jitable
from platformdirs import user_cache_dir

# No reference counts, and no exceptions from arithmetic. No flag here lets LLVM assume that a number is finite.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": {"contract"}}
_KERNELS: list[tuple[Any, tuple[Any, ...]]] = []

#: For a function that only other compiled code calls.
inner = register_jitable(**_OPTIONS)
#: The same, for one whose sums may be taken in any order, and so in vector registers.
summing = register_jitable(**_OPTIONS | {"fastmath": {"contract", "reassoc"}})


def array(dtype: Any, n_axes: int = 1) -> Any:
    """The type of a C-contiguous array."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), n_axes, "C")


def _numba_type(kind: Any) -> Any:
    return kind if isinstance(kind, numba.types.Type) else numba.from_dtype(np.dtype(kind))


def record(cls: type, *fields: Any) -> Any:
    """The type of a named tuple."""
    return numba.types.NamedTuple(list(map(_numba_type, fields)), cls)


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """For a function that Python calls, through what :func:`load` returns. It is compiled for these types alone."""

    def register(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**_OPTIONS)(function)  # type: ignore[call-overload]
        _KERNELS.append((dispatcher, tuple(map(_numba_type, signature))))
        return dispatcher

    return register


def _cache_folder() -> Path:
    """Numba would not notice a change to a function in another file, so the name covers all of them."""
    here = Path(__file__).resolve().parent
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    digest = hashlib.sha256(repr((here, cpu, numba.__version__, sys.version)).encode())
    for source in sorted(here.glob("*.py")):
        digest.update(source.read_bytes())
    return Path(numba.config.CACHE_DIR or user_cache_dir(), "sb3_softrl", digest.hexdigest()[:16])  # type: ignore[attr-defined]


@cache
def load(checked: bool = False) -> Any:
    """The kernels, by name.

    Numba takes longer to check a call's types than a small network takes to run, so by default nothing does. Every
    array from outside the engine must come through ``plain``.
    """
    _prepare()
    return SimpleNamespace(**{one.__name__: one if checked else one.get_overload(types) for one, types in _KERNELS})


def _prepare() -> None:
    """Of processes that start together, one compiles and the others wait for it."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("The fast engine is compiled: unset NUMBA_DISABLE_JIT, or use engine='autograd'")
    folder, notice = _cache_folder(), "sb3_softrl is compiling its fast engine, which takes up to half a minute"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with nullcontext() if _is_whole(folder) else FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                print(f"{notice}, once. The result is kept in {folder}.", file=sys.stderr)
            # Where Numba cannot write, it turns to another folder, in which stale code would go unnoticed.
            for inside, _, _ in os.walk(folder):
                tempfile.TemporaryFile(dir=inside).close()
            _compile(folder)
            if not _is_whole(folder):
                (folder / "checksum").write_bytes(_checksum(folder))
    except OSError as error:
        advice = "To keep the result, set NUMBA_CACHE_DIR to a writable folder with free space"
        print(f"{notice}. {advice}: {error}", file=sys.stderr)
        _compile(None)


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*/*.nb[ic]")))).digest()


def _is_whole(folder: Path) -> bool:
    """Numba checks nothing that it reads, and damaged machine code can crash the process or give wrong numbers."""
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


def _compile(folder: Path | None) -> None:
    config: Any = numba.config
    for dispatcher, signature in _KERNELS:
        if dispatcher.signatures:  # An earlier call got this far, before Ctrl-C or a failed write.
            dispatcher.disable_compile()
            continue
        if folder is None:
            dispatcher._cache.disable()
        else:
            others, config.CACHE_DIR = config.CACHE_DIR, str(folder)
            try:
                dispatcher.enable_caching()
            finally:
                config.CACHE_DIR = others
        # Before it even looks in the cache, Numba loads all that compiling needs: 30 MB. Skip that one call. If the
        # kernel is not there, the compiler makes another.
        own = vars(dispatcher.targetctx)
        own.update({} if folder is None else {"refresh": partial(own.pop, "refresh")})
        try:
            dispatcher.compile(signature)
        finally:
            own.pop("refresh", None)
        dispatcher.disable_compile()
