"""Limit the threads of PyTorch and of NumPy's BLAS together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from threadpoolctl import threadpool_limits


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Use ``count`` threads inside the block. A count below 1 changes nothing, as in the zoo."""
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
