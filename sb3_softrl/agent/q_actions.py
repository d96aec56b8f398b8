"""How a Q-network's outputs stand for actions, and the soft maximum over them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.distributions import Categorical, Categoricals, by_part, discrete_family
from sb3_softrl.common.arrays import Array, like, pick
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

    def to_env(self, actions: Array) -> Array:
        return like(actions, self.actions)[actions]

    def from_buffer(self, actions: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(actions.astype(np.int64).T), self.sizes)

    def spread(self, terms: Array) -> Array:
        """From a term for each component's choices, in a mask's layout, to their sum for each combination."""
        return sum(terms[:, like(terms, columns.copy())] for columns in self.mask_columns.T)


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

    def taken(self, outputs: Array, columns: Array) -> Array:
        """The sum of each row's outputs at its ``columns``."""
        return pick(outputs, like(outputs, columns).reshape(-1, len(self.parts))).sum(axis=1)

    def values(self, q: Array, temperature: float, log_prior: Array | None) -> Array:
        first, *others = (
            soft_maximum(q[:, part], temperature, None if log_prior is None else like(q, log_prior)[:, part])
            for part in self.parts
        )
        return sum(others, first)

    def logits(self, q: Array, temperature: float, log_prior: Array | None) -> Array:
        return by_part(lambda own, prior: soft_logits(own, temperature, prior), self.parts, q, like(q, log_prior))

    def policy(self, q: Array, temperature: float, log_prior: Array | None) -> Array:
        return by_part(lambda own, prior: soft_policy(own, temperature, prior), self.parts, q, like(q, log_prior))
