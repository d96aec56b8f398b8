"""Signs that a tuner cannot learn."""

import warnings

import numpy as np

from sb3_softrl.common.errors import LearningWarning

_PATIENCE = 20
# If π drew the outputs, Σ log(π/prior) is below −t with a probability of at most exp(−t). Rounding gets its own margin.
_IMPOSSIBLE, _ROUNDING_PER_TOKEN = 20.0, 0.05


class Symptoms:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._steps, self._differed, self._mismatched = 0, False, False

    def check(self, groups: np.ndarray, prior_kls: np.ndarray, lengths: np.ndarray) -> None:
        """:param groups: A step's scores, with a row for each input."""
        self._steps += 1
        self._differed |= bool(np.ptp(groups, axis=1).any())
        if self._steps == _PATIENCE and not self._differed:
            message = (
                f"In {_PATIENCE} steps, no two outputs of one input have differed in score, so there is nothing to "
                "learn from. Check that sample draws at random, raise group_size, or give partial credit."
            )
            warnings.warn(message, LearningWarning, stacklevel=4)
        if not self._mismatched and prior_kls.sum() < -_IMPOSSIBLE - _ROUNDING_PER_TOKEN * lengths.sum():
            self._mismatched = True
            message = (
                f"The KL from the prior comes out at {prior_kls.mean():.3g} nats, which is too far below 0 for chance. "
                "Check that log_prob gives the log-probability of what sample draws, and not a loss."
            )
            warnings.warn(message, LearningWarning, stacklevel=4)
