"""The seam between algorithms and engines. NumPy arrays cross it, and tensors only for a loss that autograd needs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.outputs import PolicyOutputs
from sb3_softrl.agent.torch_distributions import log_tanh_slope
from sb3_softrl.common.observations import Observations, map_arrays, select_rows
from sb3_softrl.engines.coordinates import Coordinates
from sb3_softrl.engines.sequences import Sequences
from sb3_softrl.estimators.soft_maximum import soft_maximum
from sb3_softrl.objectives import sampled_kl
from sb3_softrl.objectives.policy_gradient import Surrogate

# The parts of a loss before its step, under the names that they are logged by.
Losses = dict[str, float]
PolicyLoss = Callable[[PolicyOutputs, "RolloutBatch"], th.Tensor]
# Is given a function from observations to their (n, A) Q-values, with gradients.
QLoss = Callable[[Callable[[Observations], th.Tensor]], th.Tensor]


class RolloutBatch(NamedTuple):
    """On-policy steps, one per row. A loss gets them as tensors. ``old_*`` describe the policy that collected them."""

    observations: Any
    """As the env gave them."""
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


def checked(loss: Any, n_rows: int, weights: th.Tensor | None = None) -> th.Tensor:
    """What a subclass's ``loss`` returned, as one number."""
    if not isinstance(loss, th.Tensor) or loss.shape not in ((), (n_rows,)):
        found = f"the shape {tuple(loss.shape)}" if isinstance(loss, th.Tensor) else repr(loss)
        raise ValueError(f"loss must return a tensor with one number, or one for each of {n_rows} rows, got {found}")
    if not loss.requires_grad:
        raise ValueError("loss has no gradient: compute it from the tensors in `now`, without detach() or item()")
    if not loss.ndim and weights is not None and (weights != 1).any():
        raise ValueError("With prioritized_replay=True, loss must return a number for each row, which is then weighted")
    return loss if not loss.ndim else loss.mean() if weights is None else (weights * loss).mean()


class Engine(ABC):
    """Evaluates and updates one policy. The policy's modules and optimizer hold all the state."""

    name: ClassVar[str]
    #: What the optimizer's steps are taken in. ``None`` is the weights as they are.
    coordinates: Coordinates | None = None

    @abstractmethod
    def serves(self, policy: object, acting: bool = False) -> bool:
        """Whether this engine still computes what ``policy`` would. If not, it must be replaced.

        :param acting: No gradient step will be taken before the next call, so a quicker check will do.
        """

    @abstractmethod
    def tensor(self, array: np.ndarray) -> th.Tensor:
        """A copy of the array on the policy's device."""


class PolicyEngine(Engine):
    """An engine for an actor and a critic. ``params`` are those of ``family``, one row per observation."""

    family: Family
    #: For a recurrent policy, that of one row of ``Sequences.memory``.
    memory_shape: Any = None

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

    def actor(self, n_rows: int, rng: np.random.Generator) -> Callable[[Observations], np.ndarray]:
        """:meth:`act` without masks, for many calls on ``n_rows`` observations."""
        return lambda observations: self.act(observations, None, rng)

    def decide(
        self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator, actions: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions, unless they are given, with the values and log-probabilities that a callback or buffer may read."""
        params, values = self.evaluate(observations, masks)
        actions = self.sample(params, rng) if actions is None else actions
        return actions, values, self.log_probs(params, actions)

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """``family.sample``, as quickly as this engine can."""
        return self.family.sample(params, rng)

    def log_probs(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The same for ``family.log_prob``."""
        return self.family.log_prob(params, actions)

    @abstractmethod
    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        """Take one step on the objective, or on ``loss`` in its place. ``None`` means that ``max_kl`` prevented it."""

    def run_epoch(
        self, objective: Surrogate, batch: RolloutBatch, size: int, normalize: bool, rng: np.random.Generator
    ) -> list[Losses]:
        """Step on each minibatch, with its advantages normalised if asked, until ``max_kl`` prevents a step."""
        steps = (
            self.descend(objective, rows.normalized() if normalize else rows) for rows in batch.minibatches(size, rng)
        )
        return list(takewhile(bool, steps))  # type: ignore[arg-type]

    def _loss_at(
        self, params: th.Tensor, values: Any, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None
    ) -> tuple[th.Tensor, Losses] | None:
        """From the networks' outputs to the loss, for autograd."""
        # The surrogate reads no observations, which may be large.
        fields = batch if loss else batch._replace(observations=None, masks=None)
        batch = RolloutBatch._make(None if field is None else map_arrays(self.tensor, field) for field in fields)
        now = PolicyOutputs(self.family, params, values, batch.actions, batch.old_params)
        if self.family.squashed:
            batch = batch._replace(
                old_log_probs=batch.old_log_probs
                - log_tanh_slope(batch.actions[:, len(self.family.parts) :]).sum(dim=1)
            )
        if objective.max_kl is not None and sampled_kl(now.log_probs, batch.old_log_probs).mean() > objective.max_kl:
            return None
        if loss is None:
            return objective.loss(now, batch)
        total = checked(loss(now, batch), batch.size)
        return total, {"loss": total.item()}

    @abstractmethod
    def fit_values(self, batch: RolloutBatch) -> float:
        """Take one step on the critic's squared error, changing no weight that the actor uses."""

    def fit_epoch(self, batch: RolloutBatch, size: int, rng: np.random.Generator) -> list[float]:
        """The same on each minibatch."""
        return [self.fit_values(rows) for rows in batch.minibatches(size, rng)]

    @abstractmethod
    def actor_parameters(self) -> Sequence[th.Tensor]:
        """The trainable parameters that the action distribution depends on."""

    @abstractmethod
    def actor_weights(self) -> np.ndarray:
        """A copy of them as one vector."""

    def in_coordinates(self, vector: np.ndarray, how: Callable[..., None]) -> np.ndarray:
        """Such a vector after ``Units.pull``, for a gradient, or ``Units.push``, for a step."""
        return vector if self.coordinates is None else self.coordinates.convert(vector, self.actor_parameters(), how)

    @abstractmethod
    def set_actor_weights(self, weights: np.ndarray) -> None: ...

    @abstractmethod
    def actor_gradient(self, objective: Surrogate, batch: RolloutBatch) -> np.ndarray:
        """The gradient of a loss with no value term, laid out like :meth:`actor_weights`."""

    @abstractmethod
    def fisher(self, batch: RolloutBatch) -> Callable[[np.ndarray], np.ndarray]:
        """``v ↦ F·v``, where F is the Hessian of the mean KL at the present weights."""


class QEngine(Engine):
    """An engine for a Q-network over Discrete actions, and its target network."""

    @abstractmethod
    def q_values(self, observations: Observations, target: bool = False) -> np.ndarray: ...

    def target_values(self, observations: Observations, temperature: float, log_prior: np.ndarray | None) -> np.ndarray:
        """The soft maximum of the target network's Q."""
        return soft_maximum(self.q_values(observations, target=True), temperature, log_prior)

    def sample(self, q: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
        """Draw from ``softmax(Q/τ)``, for τ > 0: take the largest Q after Gumbel noise."""
        return (q + rng.gumbel(scale=temperature, size=q.shape)).argmax(axis=1)

    @abstractmethod
    def regress(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        max_grad_norm: float,
        batch_size: int,
    ) -> tuple[float, np.ndarray]:
        """For each ``batch_size`` rows, take a step on the mean of ``weight·(Q(s, a) − target)²``.

        ``actions`` are columns of Q. Where there are several in a row, Q(s, a) is their sum.
        Returns the sum of those losses, and each row's ``Q − target`` before its step.
        """

    @abstractmethod
    def descend(self, loss: QLoss, max_grad_norm: float) -> float:
        """Take one step on any loss, and return it."""

    @abstractmethod
    def update_target(self, rate: float) -> None:
        """Polyak-average the network into the target network."""
