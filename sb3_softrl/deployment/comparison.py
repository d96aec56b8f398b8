"""Making sure that a module or a file acts as its model does."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.mixture_policy import MixturePolicy
from sb3_softrl.agent.product import Leaf
from sb3_softrl.common.observations import map_arrays, select_rows
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.structures import leaf_at
from sb3_softrl.datasets.members import codes_of
from sb3_softrl.deployment.actions import leaves_in
from sb3_softrl.deployment.samples import ROWS, sample_masks, sample_observations, sample_state

# A difference is put down to rounding if it is below this share of how much the quantity varies.
_ROUNDING = 0.01
# Rounding can send SoftQL's search along another path. It may end lower on this share of the rows.
_STRAY_SEARCHES = 0.05


class Comparison:
    """Sampled raw observations and masks, on which a stand-in for the model is held against ``predict``."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._raw, self._seen = sample_observations(model)
        self._masks = sample_masks(model, self._seen) if model._trained_with_masks else None
        self._state = sample_state(model)
        self._leaves = leaves_in(
            model._family if hasattr(model, "_family") else model._engine.family, model.action_space
        )

    def inputs(self, rows: int = ROWS) -> tuple[Any, ...]:
        """The observations, then the state and the masks if the model takes any, as tensors."""
        batches = [select_rows(self._raw, slice(rows)), *(part[:, :rows].copy() for part in self._state)]
        batches += [] if self._masks is None else [self._masks[:rows]]
        return tuple(map_arrays(th.tensor, batch) for batch in batches)

    def _fault(self, run: Callable[..., Sequence[Any]]) -> str | None:
        # The first row also runs alone, which shows that the batch size is free.
        model, alone, found = self._model, run(*self.inputs(1)), list(map(np.asarray, run(*self.inputs())))
        options = ({} if self._masks is None else {"action_masks": self._masks}) | (
            {"state": self._state} if self._state else {}
        )
        predicted, state = model.predict(self._seen, deterministic=True, **options)
        for leaf, first, actions in zip(self._leaves, alone, found, strict=False):
            expected = np.stack([leaf_at(action, leaf.path) for action in predicted])
            if (actions.shape, first.shape) != (expected.shape, (1, *expected.shape[1:])):
                return f"actions of the shape {actions.shape} in place of {expected.shape}"
            if wrong := self._count_wrong(leaf, actions, expected):
                return f"other actions than predict for {wrong} of {ROWS} sampled observations"
        if self._state and not np.allclose(found[-2:], state, atol=_ROUNDING):
            return "another state than predict"
        others = found[len(self._leaves) : len(found) - len(self._state)]
        if others and not _near(others[0], model.action_probabilities(self._seen, **options)):
            return "other probabilities than action_probabilities"
        return None

    def check(self, run: Callable[..., Sequence[Any]], name: str) -> None:
        """Raise unless ``run`` gives the parts of the model's actions, any probabilities, and any state."""
        model, warned = self._model, set(self._model._warned)
        try:
            with preserved_globals(model.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if (fault := self._fault(run)) is None:
                    return
        finally:
            model._warned = warned  # A warning that was hidden here is still due.
        raise ValueError(
            f"Cannot export this model: {name} gives {fault}. Only model.policy, the prior and the normaliser are "
            "exported, so the action must follow from these alone, by PyTorch operations and without chance."
        )

    def _count_wrong(self, leaf: Leaf, actions: np.ndarray, expected: np.ndarray) -> int:
        model = self._model
        if not leaf.family.box:
            return int((~self._equally_good(leaf, actions, expected)).sum())
        exact = expected.astype(np.float64)
        tolerance = _ROUNDING * exact.std(axis=0) + max(1e-5, np.finfo(expected.dtype).eps) * np.abs(exact)
        wrong = ~(np.abs(actions - exact) <= tolerance + 1e-7).reshape(ROWS, -1).all(axis=1)
        if not (isinstance(model.policy, MixturePolicy) and wrong.any() and np.isfinite(actions).all()):
            return int(wrong.sum())
        low, high = (np.broadcast_to(bound, exact.shape) for bound in (model.action_space.low, model.action_space.high))
        q = model.q_values(self._seen, np.stack([actions, expected, low, high], axis=1))
        wrong &= np.abs(q[:, 0] - q[:, 1]) > _ROUNDING * np.ptp(q, axis=1).mean() + 1e-6 * np.abs(q[:, 1])
        return int(wrong.sum()) if wrong.mean() > _STRAY_SEARCHES else 0

    def _equally_good(self, leaf: Leaf, actions: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each row, whether the two discrete actions are the same, or tied but for rounding."""
        model = self._model
        scores = model._action_params(model._recall(self._seen, self._state), self._masks)[1][:, leaf.params]
        if getattr(model, "_network_temperature", None) == 0:  # Its logits say only which actions are best.
            scores = model.q_values(self._seen, self._masks)
        allowed = np.ma.masked_less(scores, FORBIDDEN / 2)
        ours, theirs = (
            np.take_along_axis(scores, leaf.family.columns(codes_of(leaf.space, one)), axis=1)
            for one in (actions, expected)
        )
        return (np.abs(ours - theirs) <= _ROUNDING * allowed.std(axis=1).mean()).all(axis=1)


def _near(probabilities: np.ndarray, expected: np.ndarray) -> bool:
    """On average, since at a low temperature rounding moves a row with a tie a long way."""
    return bool(np.abs(probabilities - expected).max(axis=1).mean() <= _ROUNDING)
