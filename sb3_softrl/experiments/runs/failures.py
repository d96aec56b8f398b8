"""Say what stopped training, and where the model is."""

import logging

import torch as th

from sb3_softrl.algorithms.reinforce import EndlessEpisodeError
from sb3_softrl.common.errors import InfoError, NonFiniteError
from sb3_softrl.experiments.config.environments import SETUP_ERRORS
from sb3_softrl.experiments.config.sizes import memory_advice
from sb3_softrl.experiments.errors import ExperimentError, is_from_users_code, one_line
from sb3_softrl.experiments.runs.checkpoints import NO_SPACE
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.trust import resume_command

logger = logging.getLogger(__name__)


def _plain_cause(error: BaseException, run: Run, before_start: str | None) -> str | None:
    """The cause of an error that needs no traceback."""
    if isinstance(error, EndlessEpisodeError | InfoError):
        return str(error)
    if is_from_users_code(error):
        return None
    if isinstance(error, MemoryError | th.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return f"out of memory ({one_line(error)}); {memory_advice(run.config)}"
    if isinstance(error, EOFError | ConnectionError) and run.options.vec_env == "subproc":
        return f"a process of {run.env_id} has died; if it raised an error, its traceback is above"
    if before_start and isinstance(error, SETUP_ERRORS):
        return f"{before_start}: {'' if run.options.data else 'at the first reset: '}{one_line(error)}"
    return None


def explain(error: BaseException, run: Run, kept: str, before_start: str | None) -> None:
    """
    Raise a plainer error in place of ``error``, or else return, so that ``error`` goes on with its traceback.

    :param kept: A sentence on where the model is, or nothing.
    :param before_start: What set up the env, if training had not begun.
    """
    ending = f". {kept}" if kept else ""
    if isinstance(error, NonFiniteError):
        raise NonFiniteError(str(error).rstrip(".") + ending) from error
    if cause := _plain_cause(error, run, before_start):
        raise ExperimentError(cause.rstrip(".") + ending) from error
    if isinstance(error, OSError) and error.errno in NO_SPACE and not (error.filename or is_from_users_code(error)):
        error.filename = str(run.path)  # one of its logs, which are written through open files
    if kept:
        command = "" if run.finished else f" To go on: {resume_command(run)}"
        logger.warning("%s%s", kept, command)
