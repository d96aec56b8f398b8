"""Where a sweep's jobs run: on this machine's cores, or on the workers of a Dask scheduler."""

import io
import logging
import os
import shutil
import tempfile
import threading
import uuid
import zipfile
from collections.abc import Generator
from concurrent import futures
from pathlib import Path
from typing import Any

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import ExperimentError, blame, describe
from sb3_softrl.experiments.runs.folder import LOCK, exclusive
from sb3_softrl.experiments.runs.scores import SCORE
from sb3_softrl.experiments.sweeps.jobs import Scoring, run_job

logger = logging.getLogger(__name__)

#: Each run's folder and its error or None, in the order in which the runs end.
Results = Generator[tuple[Path, str | None], None, None]

_CONNECT_SECONDS = 30
_STOP_SECONDS = 60
_STOPPING = "Stopping: the runs under way write a checkpoint. The same command goes on from there."


def _attempt(job: Any, *arguments: Any) -> str | None:
    """A full disk, a lost worker or a locked folder is the failure of one run."""
    try:
        return job(*arguments)
    except Exception as error:
        return describe(error)


def run_locally(jobs: dict[Path, Scoring], processes: int | None) -> Results:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    stop = threading.Event()
    with futures.ThreadPoolExecutor(processes or cores) as pool:
        try:
            pending = {pool.submit(_attempt, run_job, folder, jobs[folder], stop.is_set): folder for folder in jobs}
            for future in futures.as_completed(pending):
                yield pending[future], future.result()
        except BaseException:
            stop.set()
            logger.info(_STOPPING)
            raise


def run_on_cluster(jobs: dict[Path, Scoring], address: str) -> Results:
    """A folder travels to its worker and back as a zip. Dask gives the job of a lost worker to another one."""
    import distributed

    with blame(f"can't reach a Dask scheduler at {address}", OSError, ValueError):
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    with client:
        if not client.nthreads():
            logger.info("The scheduler has no workers yet: waiting for some")
        stop = distributed.Event(f"softrl-stop-{uuid.uuid4().hex}", client)
        pending: dict[Any, Path] = {}

        def collect(future: Any) -> tuple[Path, str | None]:
            folder = pending[future]
            error = _attempt(_receive, future, folder)
            del pending[future]
            future.release()  # or the workers would hold every folder until the end
            return folder, error

        try:
            for folder, scoring in jobs.items():
                key = f"softrl-{uuid.uuid4().hex}"
                pending[client.submit(_run_on_worker, _pack(folder), scoring, stop.name, key=key)] = folder
            yield from map(collect, distributed.as_completed(list(pending), loop=client.loop))
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            stop.set()
            logger.info(_STOPPING)
            patience = _STOP_SECONDS if client.nthreads() else 0.1
            try:
                for future in distributed.as_completed(list(pending), loop=client.loop, timeout=patience):
                    collect(future)
            except distributed.TimeoutError:
                logger.warning("%d runs did not come back; their folders are as they were sent", len(pending))
            raise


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
