"""Where the jobs of a sweep or a study run: on this machine's cores, or on the workers of a Dask scheduler."""

import io
import logging
import os
import shutil
import tempfile
import threading
import uuid
import zipfile
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import ExperimentError, blame, check_count, describe, require
from sb3_softrl.experiments.runs.folder import LOCK, SCORE, exclusive
from sb3_softrl.experiments.sweeps.jobs import Scoring, run_job
from sb3_softrl.experiments.termination import exit_on_termination

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 30
_STOP_SECONDS = 60
_STOPPING = "Stopping: the runs under way write a checkpoint. The same command goes on from there."


class Pool(Protocol):
    """Takes run folders at any time, and gives them back in the order in which their jobs end."""

    #: The folders that were submitted and have not been given back.
    pending: dict[Any, Path]

    def slots(self) -> int:
        """How many jobs can run at once."""

    def submit(self, folder: Path, scoring: Scoring) -> None: ...

    def wait(self) -> tuple[Path, str | None]:
        """The next folder whose job ends, and its error or None."""


def check_pool(jobs: int | None, scheduler: str | None) -> None:
    if jobs is not None:
        check_count("jobs", jobs)
    if scheduler is not None:
        require("distributed", "cluster")
        if jobs is not None:
            raise ExperimentError("--jobs is for this machine; on a cluster, each thread of a worker takes one run")


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None) -> Iterator[Pool]:
    """Whatever ends the block early, a termination signal too, makes the runs under way write a checkpoint."""
    with exit_on_termination():
        pool = _LocalPool(jobs) if scheduler is None else _ClusterPool(scheduler)
        try:
            yield pool
        except BaseException:
            if pool.pending:
                pool.stop.set()
                logger.info(_STOPPING)
            raise
        finally:
            pool.close()


def _attempt(job: Any, *arguments: Any) -> str | None:
    """A full disk, a lost worker or a locked folder is the failure of one run."""
    try:
        return job(*arguments)
    except Exception as error:
        return describe(error)


class _LocalPool:
    def __init__(self, processes: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._slots = processes or cores or 1
        self._threads = futures.ThreadPoolExecutor(self._slots)
        self.stop = threading.Event()
        self.pending: dict[Any, Path] = {}

    def slots(self) -> int:
        return self._slots

    def submit(self, folder: Path, scoring: Scoring) -> None:
        self.pending[self._threads.submit(_attempt, run_job, folder, scoring, self.stop.is_set)] = folder

    def wait(self) -> tuple[Path, str | None]:
        done, _ = futures.wait(self.pending, return_when=futures.FIRST_COMPLETED)
        future = next(one for one in self.pending if one in done)
        return self.pending.pop(future), future.result()

    def close(self) -> None:
        self.stop.set()
        self._threads.shutdown()


class _ClusterPool:
    """A folder travels to its worker and back as a zip. Dask gives the job of a lost worker to another one."""

    def __init__(self, address: str) -> None:
        import distributed

        with blame(f"can't reach a Dask scheduler at {address}", OSError, ValueError):
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        if not self._client.nthreads():
            logger.info("The scheduler has no workers yet: waiting for some")
        self._ended = distributed.as_completed(loop=self._client.loop)
        self.stop = distributed.Event(f"softrl-stop-{uuid.uuid4().hex}", self._client)
        self.pending: dict[Any, Path] = {}

    def slots(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def submit(self, folder: Path, scoring: Scoring) -> None:
        key = f"softrl-{uuid.uuid4().hex}"
        future = self._client.submit(_run_on_worker, _pack(folder), scoring, self.stop.name, key=key)
        self.pending[future] = folder
        self._ended.add(future)

    def wait(self) -> tuple[Path, str | None]:
        return self._collect(next(self._ended))

    def _collect(self, future: Any) -> tuple[Path, str | None]:
        error = _attempt(_receive, future, self.pending[future])
        folder = self.pending.pop(future)
        future.release()  # or the workers would hold every folder until the end
        return folder, error

    def close(self) -> None:
        import distributed

        with self._client as client:
            if not self.pending:
                return
            patience = _STOP_SECONDS if client.nthreads() else 0.1
            try:
                for future in distributed.as_completed(list(self.pending), loop=client.loop, timeout=patience):
                    self._collect(future)
            except distributed.TimeoutError:
                logger.warning("%d runs did not come back; their folders are as they were sent", len(self.pending))


def _run_on_worker(archive: bytes, scoring: Scoring, stop_name: str) -> tuple[bytes, str | None]:
    import distributed

    stop = distributed.Event(stop_name, distributed.get_client())
    with tempfile.TemporaryDirectory(prefix="softrl-", dir=distributed.get_worker().local_directory) as scratch:
        folder = Path(scratch)
        _unpack(archive, folder)
        error = run_job(folder, scoring, stop.is_set)
        return _pack(folder), error


def _receive(future: Any, folder: Path) -> str | None:
    archive, error = future.result()
    with exclusive(folder):
        _unpack(archive, folder)
    return error


def _files(folder: Path) -> dict[str, Path]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _pack(folder: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in _files(folder).items():
            archive.write(path, name)
    return content.getvalue()


def _unpack(content: bytes, folder: Path) -> None:
    """Mirror the archive in ``folder``. Models follow their logs and buffers, so a kill leaves a run that resumes."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        for name in sorted(names, key=lambda name: (name == SCORE, name.endswith(".zip"))):
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise ExperimentError(f"the worker sent {name!r}, which lies outside the run folder")
            with archive.open(name) as source, atomic_write(folder / name) as target:
                shutil.copyfileobj(source, target)
    for name, path in _files(folder).items():
        if name not in names and name.startswith("checkpoint"):
            path.unlink()
