"""One process, or several under Hugging Face Accelerate, behind one interface."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_softrl.common.extras import import_extra
from sb3_softrl.finetune._samplers import log_probs_of


class _LogProb(nn.Module):
    """Gradients are averaged between processes only if they come from a ``forward``."""

    def __init__(self, sampler: nn.Module) -> None:
        super().__init__()
        self.sampler = sampler

    def forward(self, inputs: Any, outputs: Any) -> th.Tensor:
        return log_probs_of("sampler", self.sampler, inputs, outputs)


class OneProcess:
    rank, count = 0, 1

    def __init__(self, sampler: nn.Module) -> None:
        self.log_probs: nn.Module = _LogProb(sampler)

    def gather(self, items: list[Any]) -> list[Any]:
        """The items of all processes, once each has got here."""
        return items

    def pooled(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(self.gather(list(arrays)))

    def precision(self, cache: bool = True) -> AbstractContextManager[Any]:
        """:param cache: Whether weights that have been rounded once may be used again."""
        return nullcontext()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch's forward and backward pass."""
        return nullcontext()


class Accelerated(OneProcess):
    def __init__(self, sampler: nn.Module, accelerator: Any) -> None:
        self._accelerate, self._accelerator = import_extra("accelerate", "lm"), accelerator
        if not isinstance(accelerator, self._accelerate.Accelerator):
            raise TypeError(f"accelerator must be an accelerate.Accelerator, got {accelerator!r}")
        kind, precision = accelerator.distributed_type.value, accelerator.mixed_precision
        if not (kind == "NO" or kind.startswith("MULTI_")) or precision not in ("no", "bf16"):
            raise ValueError(
                "The accelerator must keep a whole model in each process, with mixed_precision 'no' or 'bf16', got "
                f"distributed_type {kind} and mixed_precision {precision!r}"
            )
        self.rank, self.count = accelerator.process_index, accelerator.num_processes
        self.log_probs = accelerator.prepare(_LogProb(sampler))

    def gather(self, items: list[Any]) -> list[Any]:
        return self._accelerate.utils.gather_object(items)

    def precision(self, cache: bool = True) -> AbstractContextManager[Any]:
        return self._accelerator.autocast(self._accelerate.AutocastKwargs(cache_enabled=cache))

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._accelerator.no_sync(self.log_probs)
