"""The steps that a loss is given, and those that ``rewards`` is given."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_softrl.agent.priors import BoxDensity
from sb3_softrl.agent.sequences import Sequences
from sb3_softrl.common.observations import select_rows


class Steps(NamedTuple):
    """Steps as NumPy arrays, one per row."""

    observations: Any
    """As ``predict`` takes them."""
    actions: Any
    """As the env took them."""
    rewards: Any
    """As the env gave them."""
    next_observations: Any
    """The final observation where the episode has ended."""
    terminated: Any
    """True where the episode has ended, and not by a time limit."""
    info: dict[str, Any]
    """For each of the class's ``info_keys``, that number of each step's info."""


class RolloutBatch(NamedTuple):
    """On-policy steps, one per row. A loss gets them as tensors. ``old_*`` describe the policy that collected them."""

    observations: Any
    """As ``model.policy`` takes them: in the env's units, with choices counted from 0."""
    actions: Any
    """As the policy drew them: counted from 0, and neither clipped nor squashed."""
    masks: Any
    """True where both the env and the prior allow an action; ``None`` if they allow all."""
    old_params: Any
    """Logits, or the mean followed by log σ."""
    old_log_probs: Any
    """What ``now.log_probs`` was."""
    old_values: Any
    """What ``now.values`` was."""
    advantages: Any
    """Not normalised, and of the reward ``r − τ·log(π/prior)``."""
    returns: Any
    """The critic's targets."""
    info: Any = {}  # noqa: RUF012
    """For each of the class's ``info_keys``, that number of each step's info."""

    @property
    def size(self) -> int:
        return len(self.actions)

    def rows(self, index: np.ndarray | slice) -> "RolloutBatch":
        return RolloutBatch._make([None if field is None else select_rows(field, index) for field in self])

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["RolloutBatch"]:
        """One epoch, in random order. For a recurrent policy, each minibatch holds consecutive steps."""
        if type(self.observations) is Sequences:
            yield from map(self.rows, self.observations.stretches(size, rng))
            return
        order = rng.permutation(self.size)
        for start in range(0, self.size, size):
            yield self.rows(order[start : start + size])

    def normalized(self) -> "RolloutBatch":
        """The batch with advantages of mean 0 and deviation 1. A batch of one is left as it is."""
        if self.size == 1:
            return self
        centred = self.advantages - np.add.reduce(self.advantages) / self.size
        deviation = math.sqrt(centred.dot(centred) / (self.size - 1))
        return self._replace(advantages=centred / (deviation + 1e-8))


class ReplayBatch(NamedTuple):
    """Replayed steps as tensors, one per row."""

    observations: Any
    """As ``model.policy`` takes them: in the env's units, with choices counted from 0."""
    actions: Any
    """Each one's column in ``now.q_values``: (n,), or (n, components) where Q is a sum over components.

    SoftAC's are flat, and in [−1, 1].
    """
    rewards: Any
    """What ``rewards`` gave, which by default is the env's."""
    discounts: Any
    """γ, or 0 where the episode has terminated."""
    next_observations: Any
    """The final observation where the episode has ended."""
    targets: Any
    """``r + discount·V(s')``, with the soft value of the target network."""
    masks: Any = None
    """True where the env allowed an action; ``None`` if it has no masks."""
    next_masks: Any = None
    """The same for the next observation."""
    info: Any = {}  # noqa: RUF012
    """For each of the class's ``info_keys``, that number of each step's info."""


class Draws(NamedTuple):
    """States, with what makes the actor's draw in each and judges it."""

    observations: Any
    noise: np.ndarray  # standard normal, (n, d)
    prior: BoxDensity

    def rows(self, index: slice) -> "Draws":
        prior = self.prior
        if prior.gain is not None:
            prior = BoxDensity(prior.offset[index], prior.gain[index], prior.shift[index], prior.squashed)
        return Draws(select_rows(self.observations, index), self.noise[index], prior)


class SoftSteps(NamedTuple):
    """Replayed steps for soft actor-critic."""

    here: Draws
    there: Draws
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    weights: np.ndarray  # each row's share of the loss
    trains_actor: bool = True
    lowest_critic: bool = True  # Otherwise Q is the critics' mean.


class SoftFigures(NamedTuple):
    """Means over such steps, before the networks learned from them."""

    critic_loss: float
    actor_loss: float
    log_ratio: float  # log(π/prior)
    log_prob: float
