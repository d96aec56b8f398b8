import json
import subprocess
import sys

import pytest

from sb3_softrl.experiments.sweeps import jobs, pools
from tests.experiments.toys import ROOT, Spy, wait_for


@pytest.fixture
def notes():
    """What the `Spy` callback has seen in this test."""
    Spy.notes.clear()
    return Spy.notes


@pytest.fixture
def started(monkeypatch):
    """Do the jobs in this process, which is quicker, and list their folders."""
    folders = []

    def run_job(folder, scoring, should_stop):
        folders.append(folder)
        jobs.do_job(folder, scoring)

    monkeypatch.setattr(pools, "run_job", run_job)
    return folders


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A scheduler's address and its two workers, each a process that listens on 127.0.0.1 only."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    processes, record = [], tmp_path / "scheduler.json"

    def start(name, *arguments):
        (tmp_path / name).mkdir()
        local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        processes.append(subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local], cwd=tmp_path / name))

    try:
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", record)
        wait_for(lambda: record.exists() and record.read_text().endswith("}"))
        address = json.loads(record.read_text())["address"]
        for name in ("worker1", "worker2"):
            start(name, "worker", address, "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path / name)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
