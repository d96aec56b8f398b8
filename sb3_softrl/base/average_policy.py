"""The mean of a learner's policies. In a game with secrets they circle round the equilibrium, which it nears."""

import numpy as np

from sb3_softrl.agent.batches import RolloutBatch
from sb3_softrl.engines.interface import Engine
from sb3_softrl.objectives.policy_gradient import Surrogate

# The mean is over this last share of the steps, of which about so many are kept.
_SHARE, _KEPT = 0.8, 50_000
# It is fitted in at most so many gradient steps, or so many for each rollout, at a rate that falls from this one to 0.
_STEPS, _PASSES, _RATE = 3000, 30, 2e-3


class AveragePolicy:
    """In each state, a policy counts by how often it got there, as in fictitious self-play (Heinrich et al. 2015)."""

    def __init__(self, n_steps: float, rng: np.random.Generator) -> None:
        self._window, self._rng, self._kept = _SHARE * n_steps, rng, list[RolloutBatch]()

    def add(self, batch: RolloutBatch, steps_left: float) -> None:
        if steps_left < self._window < np.inf:
            rows = next(batch.minibatches(max(int(batch.size * _KEPT / self._window), 1), self._rng))
            self._kept.append(rows._replace(advantages=np.zeros_like(rows.advantages)))

    def teach(self, engine: Engine, optimizer_groups: list[dict[str, float]]) -> None:
        """Minimise the KL from the policies that played."""
        n_steps = min(_STEPS, _PASSES * (len(self._kept) - 1))
        for step in range(n_steps):
            for group in optimizer_groups:
                group["lr"] = _RATE * (1 - step / n_steps)
            engine.descend(Surrogate(kl_weight=1.0), self._kept[self._rng.integers(len(self._kept))])
