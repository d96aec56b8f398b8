"""
Finish and score one run of a sweep or a study, in a process of its own.

So a crash takes down one run only, and no run sees another's threads or random generators, on a Dask worker as on this
machine.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sb3_softrl.experiments.errors import ExperimentError, describe
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.logs import evaluation_means
from sb3_softrl.experiments.runs.scores import measure_score
from sb3_softrl.experiments.runs.supervision import Dismissed, Referee
from sb3_softrl.experiments.runs.training import continue_run

LOG = "sweep.log"
#: The error of a job that fell below one of its bars.
PRUNED = "pruned"

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_POLL_SECONDS = 1.0
_CHECKPOINT_SECONDS = 300
_MAX_ERROR_LENGTH = 500


@dataclass(frozen=True)
class Scoring:
    """
    How the final model is evaluated.

    :param bars: For a trial: what its best evaluation so far must reach at each evaluation in training, or None there.
    :param trusted: The modules that the command names, and that the run's files may therefore name too.
    """

    episodes: int
    deterministic: bool
    bars: Sequence[float | None] | None = None
    trusted: Sequence[str] = ()
    safe: bool = True


def do_job(folder: Path, scoring: Scoring) -> None:
    """Train the run in ``folder`` to its end and score it, in this process."""

    def judge() -> None:
        means = evaluation_means(folder)
        bar = dict(enumerate(scoring.bars or (), start=1)).get(len(means))
        if bar is not None and max(means) < bar:
            raise Dismissed(PRUNED)

    referee = None if scoring.bars is None else Referee(scoring.deterministic, judge)
    # If the folder holds no model yet, the one that is scored is this process's own.
    safe = scoring.safe and any(folder.glob("*.zip"))
    continue_run(Run.open(folder), {"num_threads": 1}, scoring.safe, scoring.trusted, referee=referee)
    measure_score(Run.open(folder), scoring.episodes, scoring.deterministic, safe=safe, gym_packages=scoring.trusted)


def run_job(folder: Path, scoring: Scoring, should_stop: Callable[[], bool]) -> str | None:
    """Return None if the run in ``folder`` now has its score, and otherwise why not."""
    if should_stop():
        return "not started"
    command = [sys.executable, "-u", "-m", __name__, str(folder.resolve()), json.dumps(asdict(scoring))]
    variables = {**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
    with (folder / LOG).open("a+b") as log:
        start = log.tell()
        # Closing stdin asks the process to stop. The system does that too, however this process ends.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
        ) as process:
            while process.returncode is None and not should_stop():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        if process.returncode == 0:
            return None
        if process.returncode < 0:
            return f"killed by signal {-process.returncode} ({signal.strsignal(-process.returncode)})"
        log.seek(start)
        lines = log.read().decode(errors="replace").split("\n")
    reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return reasons[-1][:_MAX_ERROR_LENGTH] if reasons else f"exit status {process.returncode}"


def learning_warnings(folder: Path) -> list[str]:
    """Those that the run's jobs have printed to its log."""
    log = (folder / LOG).read_text(encoding="utf-8", errors="replace") if (folder / LOG).exists() else ""
    return list(dict.fromkeys(re.findall(r": LearningWarning: (.*)", log)))


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_CHECKPOINT_SECONDS)
    os._exit(1)  # an env that hangs must not outlive its sweep


def _main(folder: str, scoring: str) -> int:
    # On Windows, loading a DLL hangs while a thread reads from stdin. So the pipe moves, and stdin is left empty.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_stop_when_closed, args=(pipe,), daemon=True).start()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        do_job(Path(folder), Scoring(**json.loads(scoring)))
    except BaseException as error:
        print("\nerror:", describe(error))
        if not isinstance(error, ExperimentError | KeyboardInterrupt | SystemExit):
            raise
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
