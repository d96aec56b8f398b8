"""How a Q-network's outputs stand for actions, and the soft maximum over them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.distributions import Categorical, Categoricals, discrete_family
from sb3_softrl.estimators.soft_maximum import soft_logits, soft_maximum, soft_policy

#: A MultiDiscrete action with more combinations has a Q that is a sum of one term for each component.
MOST_COMBINATIONS = 1024


class Combinations(Categorical):
    """One choice among all the combinations of a MultiDiscrete action, in C order."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self.sizes = tuple(space.nvec.tolist())
        super().__init__(math.prod(self.sizes))
        #: Each combination's components: counted from 0, as the env takes them, and as columns of a mask.
        self.codes = np.indices(self.sizes).reshape(len(self.sizes), -1).T
        self.actions = (self.codes + space.start).astype(space.dtype)
        self.mask_columns = self.codes + [part.start for part in Categoricals(space).parts]

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.actions[actions]

    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(actions.astype(np.int64).T), self.sizes)

    def spread(self, terms: np.ndarray) -> np.ndarray:
        """From a term for each component's choices, in a mask's layout, to their sum for each combination."""
        return sum(terms[:, columns] for columns in self.mask_columns.T)  # type: ignore[return-value]


class QActions:
    """Q(s, a) is the sum of one output from each of ``parts``. Mostly there is a single part, with all the actions.

    With several, the soft maximum is the sum of theirs, and the policy is a product of theirs.
    """

    def __init__(self, space: Any) -> None:
        enumerable = isinstance(space, spaces.MultiDiscrete) and (
            math.prod(space.nvec.tolist()) <= MOST_COMBINATIONS or len(space.nvec) == 1
        )
        self.joint = Combinations(space) if enumerable else None
        self.family = self.joint or discrete_family(space)
        self.parts = self.family.parts
        self.width, self.factored = self.parts[-1].stop, len(self.parts) > 1

    def columns(self, codes: np.ndarray) -> np.ndarray:
        """From actions as a buffer holds them to their outputs: (n,), or (n, parts) if there are several."""
        return self.family.columns(codes) if self.factored else self.family.from_buffer(codes)

    def taken(self, outputs: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The sum of each row's outputs at its ``columns``."""
        return np.take_along_axis(outputs, columns.reshape(len(columns), len(self.parts)), axis=1).sum(axis=1)

    def _each(self, function: Callable[..., Any], q: np.ndarray, temperature: float, log_prior: Any) -> list[Any]:
        return [
            function(q[:, part], temperature, None if log_prior is None else log_prior[:, part]) for part in self.parts
        ]

    def values(self, q: np.ndarray, temperature: float, log_prior: np.ndarray | None) -> np.ndarray:
        return np.sum(self._each(soft_maximum, q, temperature, log_prior), axis=0)

    def logits(self, q: np.ndarray, temperature: float, log_prior: np.ndarray | None) -> np.ndarray:
        return np.concatenate(self._each(soft_logits, q, temperature, log_prior), axis=1)

    def policy(self, q: np.ndarray, temperature: float, log_prior: np.ndarray | None) -> np.ndarray:
        return np.concatenate(self._each(soft_policy, q, temperature, log_prior), axis=1)
