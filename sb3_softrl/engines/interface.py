"""The seam between algorithms and engines. Everything that crosses it is a NumPy array or a number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from sb3_softrl.common.observations import Observations, select_rows
from sb3_softrl.policies.distributions import Family

# Importance ratios are capped at exp(30), whose square still fits in a float32.
MAX_LOG_RATIO = 30.0


class Batch(NamedTuple):
    """On-policy steps, one per row. ``old_*`` describe the policy that collected them."""

    observations: Observations
    actions: np.ndarray
    masks: np.ndarray | None
    old_params: np.ndarray
    old_log_probs: np.ndarray
    old_values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray

    @property
    def size(self) -> int:
        return len(self.actions)

    def rows(self, index: np.ndarray | slice) -> "Batch":
        return Batch._make([None if field is None else select_rows(field, index) for field in self])

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["Batch"]:
        """One epoch, in random order."""
        order = rng.permutation(self.size)
        for start in range(0, self.size, size):
            yield self.rows(order[start : start + size])

    def normalized(self) -> "Batch":
        """The batch with advantages of mean 0 and deviation 1. A batch of one is left as it is."""
        if self.size == 1:
            return self
        centred = self.advantages - np.add.reduce(self.advantages) / self.size
        deviation = math.sqrt(centred.dot(centred) / (self.size - 1))
        return self._replace(advantages=centred / (deviation + 1e-8))


class Surrogate(NamedTuple):
    """The loss ``Σ (−ρ·A + kl_weight·KL(π_old‖π) − entropy_weight·H + value_weight·(V − return)²) / divisor``.

    ``divisor`` is the batch's size by default. ``clip_range`` and ``value_clip_range`` are PPO's. The step is skipped
    when the sample estimate of the KL is already above ``max_kl``.
    """

    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    value_weight: float = 0.0
    clip_range: float | None = None
    value_clip_range: float | None = None
    divisor: int | None = None
    max_kl: float | None = None
    max_grad_norm: float = math.inf


class Losses(NamedTuple):
    """The unweighted policy and value terms of a :class:`Surrogate`, before the step."""

    policy: float
    value: float


class Engine(ABC):
    """Evaluates and updates one policy. The policy's modules and optimizer hold all the state."""

    name: ClassVar[str]

    @abstractmethod
    def serves(self, policy: object) -> bool:
        """Whether this engine still computes what ``policy`` would. If not, it must be replaced."""


class PolicyEngine(Engine):
    """An engine for an actor and a critic. ``params`` are those of ``family``, one row per observation."""

    family: Family

    @abstractmethod
    def params(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray: ...

    @abstractmethod
    def values(self, observations: Observations) -> np.ndarray: ...

    def evaluate(self, observations: Observations, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """``params`` and ``values`` together."""
        return self.params(observations, masks), self.values(observations)

    @abstractmethod
    def act(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Sample actions, as the buffer keeps them: counted from 0, and neither clipped nor squashed."""

    @abstractmethod
    def descend(self, objective: Surrogate, batch: Batch) -> Losses | None:
        """Take one optimizer step. ``None`` means that ``max_kl`` prevented it."""

    @abstractmethod
    def fit_values(self, batch: Batch) -> float:
        """Take one step on the critic's squared error, changing no weight that the actor uses."""

    @abstractmethod
    def actor_weights(self) -> np.ndarray:
        """A copy of the trainable weights that the action distribution depends on, as one vector."""

    @abstractmethod
    def set_actor_weights(self, weights: np.ndarray) -> None: ...

    @abstractmethod
    def actor_gradient(self, objective: Surrogate, batch: Batch) -> np.ndarray:
        """The gradient of a loss with no value term, laid out like :meth:`actor_weights`."""

    @abstractmethod
    def fisher(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        """``v ↦ F·v``, where F is the Hessian of the mean KL at the present weights."""


class QEngine(Engine):
    """An engine for a Q-network over Discrete actions, and its target network."""

    @abstractmethod
    def q_values(self, observations: Observations, target: bool = False) -> np.ndarray: ...

    @abstractmethod
    def regress(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        included: np.ndarray | None,
        max_grad_norm: float,
    ) -> float:
        """Take one step on the mean of ``included·(Q(s, a) − target)²``, and return that loss."""

    @abstractmethod
    def update_target(self, rate: float) -> None:
        """Polyak-average the network into the target network."""
