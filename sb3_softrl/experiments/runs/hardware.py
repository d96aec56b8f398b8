"""The device and the threads that a run uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.utils import get_device
from threadpoolctl import threadpool_limits

from sb3_softrl.experiments.errors import ExperimentError


def check_device(device: str) -> None:
    """PyTorch accepts the name of a device that it was not built for, and fails at the first tensor."""
    try:
        th.zeros(1, device=get_device(device)).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ExperimentError(f"--device {device} can't be used here ({reason}); try --device cpu") from error


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Give PyTorch and BLAS ``count`` threads in the block. A count below 1 changes nothing, as in the zoo."""
    if count < 1:
        yield
        return
    previous = th.get_num_threads()
    try:
        with threadpool_limits(limits=count):
            th.set_num_threads(count)
            yield
    finally:
        th.set_num_threads(previous)
