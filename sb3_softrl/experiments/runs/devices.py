"""Check ``--device``."""

import torch as th
from stable_baselines3.common.utils import get_device

from sb3_softrl.experiments.errors import ExperimentError


def check_device(device: str) -> None:
    """PyTorch accepts the name of a device that it was not built for, and fails at the first tensor."""
    try:
        th.zeros(1, device=get_device(device)).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ExperimentError(f"--device {device} can't be used here ({reason}); try --device cpu") from error
