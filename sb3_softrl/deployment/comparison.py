"""Making sure that a module or a file acts as its model does."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.masks import with_observed
from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.product import Leaf, Product
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.agent.sequences import Sequences, from_state
from sb3_softrl.common.observations import map_arrays, select_rows
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.structures import leaf_at
from sb3_softrl.common.vec_normalize import normalized
from sb3_softrl.datasets.members import codes_of
from sb3_softrl.deployment.samples import ROWS, sample_masks, sample_observations, sample_state

# A model's deterministic `predict`, on observations that have passed any VecNormalize.
Predict = Callable[..., tuple[Any, Any]]

# A difference is put down to rounding if it is below this share of how much the quantity varies.
_ROUNDING = 0.01
# Rounding can send SoftQL's search along another path. It may end lower on this share of the rows.
_STRAY_SEARCHES = 0.05


class Comparison:
    """Sampled raw observations and masks, on which a stand-in for the model is held against ``predict``."""

    def __init__(self, agent: Any, needs_masks: bool, predict: Predict) -> None:
        self._agent, self._predict, family = agent, predict, agent.family
        self._raw, self._state = sample_observations(agent), sample_state(agent)
        self._seen = normalized(agent.vec_normalizer, self._raw)
        self._masks = sample_masks(agent, self._seen) if needs_masks else None
        self._allowed = with_observed(self._masks, self._seen, agent.parts)
        whole = Leaf((), agent.action_space, family, list(range(family.n_logits)), slice(None))
        self._leaves = family.leaves if isinstance(family, Product) else [whole]

    def _params(self) -> np.ndarray:
        shape = self._agent.memory_shape
        inputs = Sequences(self._seen, from_state(self._state, None, ROWS, *shape[1:])) if shape else self._seen
        return self._agent.params(inputs, self._allowed)

    def inputs(self, rows: int = ROWS) -> tuple[Any, ...]:
        """The observations, then the state and the masks if the model takes any, as tensors."""
        batches = [select_rows(self._raw, slice(rows)), *(part[:, :rows].copy() for part in self._state)]
        batches += [] if self._masks is None else [self._masks[:rows]]
        return tuple(map_arrays(th.tensor, batch) for batch in batches)

    def _fault(self, run: Callable[..., Sequence[Any]]) -> str | None:
        # The first row also runs alone, which shows that the batch size is free.
        alone, found = run(*self.inputs(1)), list(map(np.asarray, run(*self.inputs())))
        options = ({} if self._masks is None else {"action_masks": self._masks}) | (
            {"state": self._state} if self._state else {}
        )
        predicted, state = self._predict(self._seen, **options)
        for leaf, first, actions in zip(self._leaves, alone, found, strict=False):
            expected = np.stack([leaf_at(action, leaf.path) for action in predicted])
            if (actions.shape, first.shape) != (expected.shape, (1, *expected.shape[1:])):
                return f"actions of the shape {actions.shape} in place of {expected.shape}"
            if wrong := self._count_wrong(leaf, actions, expected):
                return f"other actions than predict for {wrong} of {ROWS} sampled observations"
        if self._state and not np.allclose(found[-2:], state, atol=_ROUNDING):
            return "another state than predict"
        others = found[len(self._leaves) : len(found) - len(self._state)]
        if others and not _near(others[0], np.exp(self._agent.family.normalized(self._params()))):
            return "other probabilities than action_probabilities"
        return None

    def check(self, run: Callable[..., Sequence[Any]], name: str) -> None:
        """Raise unless ``run`` gives the parts of the model's actions, any probabilities, and any state."""
        with preserved_globals(self._agent.policy.device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (fault := self._fault(run)) is None:
                return
        raise ValueError(
            f"Cannot export this model: {name} gives {fault}. Only model.policy, the prior and the normaliser are "
            "exported, so the action must follow from these alone, by PyTorch operations and without chance."
        )

    def _count_wrong(self, leaf: Leaf, actions: np.ndarray, expected: np.ndarray) -> int:
        agent = self._agent
        if not leaf.family.box:
            return int((~self._equally_good(leaf, actions, expected)).sum())
        exact = expected.astype(np.float64)
        tolerance = _ROUNDING * exact.std(axis=0) + max(
            1e-5, np.finfo(np.result_type(expected, np.float16)).eps
        ) * np.abs(exact)
        tolerance = np.maximum(tolerance, leaf.family.whole)
        wrong = ~(np.abs(actions - exact) <= tolerance + 1e-7).reshape(ROWS, -1).all(axis=1)
        if not (isinstance(agent, MixtureAgent) and wrong.any() and np.isfinite(actions).all()):
            return int(wrong.sum())
        low, high = (np.broadcast_to(bound, exact.shape) for bound in (agent.action_space.low, agent.action_space.high))
        tried = np.stack([actions, expected, low, high], axis=1).reshape(ROWS, 4, -1)
        q = agent.q_values(self._seen, agent.family.unit(tried).astype(np.float32))
        wrong &= np.abs(q[:, 0] - q[:, 1]) > _ROUNDING * np.ptp(q, axis=1).mean() + 1e-6 * np.abs(q[:, 1])
        return int(wrong.sum()) if wrong.mean() > _STRAY_SEARCHES else 0

    def _equally_good(self, leaf: Leaf, actions: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each row, whether the two discrete actions are the same, or tied but for rounding."""
        agent, scores = self._agent, self._params()[:, leaf.params]
        if isinstance(agent, QAgent) and agent.temperature == 0:  # Its logits say only which actions are best.
            log_prior = agent.log_prior(self._seen, self._allowed)
            scores = np.where(log_prior is None or log_prior > -np.inf, agent.outputs("q", self._seen), FORBIDDEN)
        allowed = np.ma.masked_less(scores, FORBIDDEN / 2)
        ours, theirs = (
            np.take_along_axis(scores, leaf.family.columns(leaf.family.from_buffer(codes_of(leaf.space, one))), axis=1)
            for one in (actions, expected)
        )
        return (np.abs(ours - theirs) <= _ROUNDING * allowed.std(axis=1).mean()).all(axis=1)


def _near(probabilities: np.ndarray, expected: np.ndarray) -> bool:
    """On average, since at a low temperature rounding moves a row with a tie a long way."""
    return bool(np.abs(probabilities - expected).max(axis=1).mean() <= _ROUNDING)
