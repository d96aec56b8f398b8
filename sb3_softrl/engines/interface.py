"""The seam between algorithms and engines. An engine runs an agent's networks by name, whatever they stand for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th

from sb3_softrl.agent.batches import RolloutBatch, SoftFigures, SoftSteps
from sb3_softrl.agent.mixture import LogisticMixture
from sb3_softrl.agent.outputs import PolicyOutputs
from sb3_softrl.agent.sequences import observations_in
from sb3_softrl.common.arrays import Array
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, for_network, map_arrays
from sb3_softrl.objectives import sampled_kl
from sb3_softrl.objectives.policy_gradient import Surrogate

# The parts of a loss before its step, under the names that they are logged by.
Losses = dict[str, float]
PolicyLoss = Callable[[PolicyOutputs, RolloutBatch], th.Tensor]

#: How much of a parameter's past gradients' size is remembered at each step.
MEMORY = 0.999


class Linearized(NamedTuple):
    """A network near its present weights, on some observations. J is the Jacobian of its outputs in its weights."""

    outputs: np.ndarray
    pull_back: Callable[[np.ndarray], np.ndarray]  # Jᵀ·g, laid out like the weights
    push_forward: Callable[[np.ndarray], np.ndarray]  # J·v, laid out like the outputs


def refuse_bad_step(optimizer: th.optim.Optimizer, *_: Any) -> None:
    """A hook for an optimizer that a subclass steps by itself, past the engine's checks."""
    gradients = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
    require_finite("gradient", th.nn.utils.get_total_norm(gradients).item())


class Engine(ABC):
    """Evaluates and updates one agent. The policy's modules and optimizer hold all the state.

    :param balanced: Divide each parameter's gradient by its root mean square so far, so that all of them together have
        a norm near 1. The terms of a loss grow with the reward by different powers. Undivided, one of them takes up
        all of ``max_grad_norm``, or falls below Adam's ε.
    """

    name: ClassVar[str]

    #: Has ``propose`` and ``cross_entropy``, for SoftQL.
    mixture: Any = LogisticMixture

    def __init__(self, agent: Any, balanced: bool) -> None:
        self.agent, self._balanced = agent, balanced
        self._policy, self._normalizer, self._device = agent.policy, agent.normalizer, agent.policy.device

    def _trained(self) -> list[th.Tensor]:
        return [parameter for group in self._policy.optimizer.param_groups for parameter in group["params"]]

    def _gradient_sizes(self, count: int) -> np.ndarray:
        if len(self._normalizer.gradient_sizes) != count:
            self._normalizer.gradient_sizes = np.zeros((count, 2))
        return self._normalizer.gradient_sizes

    @abstractmethod
    def serves(self, acting: bool = False) -> bool:
        """Take up the normaliser's present units. ``False`` if the policy has changed, and needs a new engine.

        :param acting: No gradient step will be taken before the next call, so a quicker check will do.
        """

    def tensor(self, array: np.ndarray) -> th.Tensor:
        """A copy on the policy's device. A view would make runs irreproducible, since BLAS rounds by alignment."""
        if self._device.type == "cpu":
            return th.from_numpy(array.copy()).clone()
        narrowed = array.dtype == np.float64 and self._device.type == "mps"  # It has no float64.
        return th.tensor(np.ascontiguousarray(array, np.float32 if narrowed else None), device=self._device)

    def inputs(self, observations: Observations) -> Any:
        """What the agent's ``run`` takes."""
        return map_arrays(self.tensor, self.agent.inputs(observations))

    def shown(self, observations: Observations) -> Any:
        """Observations as a loss gets them: tensors that ``model.policy`` takes."""
        return map_arrays(self.tensor, for_network(self.agent.observation_space, observations_in(observations)))

    # Any network.

    @abstractmethod
    def outputs(self, name: str, observations: Observations) -> np.ndarray:
        """(n, outputs)."""

    @abstractmethod
    def evaluate(self, names: Sequence[str], observations: Observations, actions: Any = None) -> list[Array]:
        """The outputs of several networks, as arrays or as tensors that stay on their device.

        :param actions: For the networks that take them: (n, d), or (n, k, d) for outputs of (n, k, outputs).
        """

    @abstractmethod
    def forward(
        self, names: Sequence[str], observations: Observations, actions: Any = None, frozen: bool = False
    ) -> list[th.Tensor]:
        """The same with gradients, in the weights and in ``actions``, for the next :meth:`step`.

        :param frozen: Only ``actions`` get a gradient.
        """

    @abstractmethod
    def step(self, loss: th.Tensor, max_grad_norm: float) -> None:
        """Update the weights that the loss depends on, unless it or its gradient is not finite."""

    def step_along(self, slopes: Sequence[np.ndarray], outputs: Sequence[th.Tensor]) -> None:
        """:meth:`step` on a loss whose gradients in the outputs of the last :meth:`forward` are known."""
        terms = [(self.tensor(own.astype(np.float32)) * one).sum() for own, one in zip(slopes, outputs, strict=True)]
        self.step(th.stack(terms).sum(), np.inf)

    @abstractmethod
    def update_targets(self, rate: float) -> None:
        """``target ← (1 − rate)·target + rate·network``, for each network that has one."""

    @abstractmethod
    def weights(self, name: str) -> np.ndarray:
        """A copy of a network's trainable weights, as one vector."""

    @abstractmethod
    def set_weights(self, name: str, weights: np.ndarray) -> None: ...

    @abstractmethod
    def linearize(self, name: str, observations: Observations) -> Linearized: ...

    # Losses which an engine may know in closed form.

    @abstractmethod
    def regress(
        self,
        name: str,
        observations: Observations,
        targets: Array,
        size: int,
        max_grad_norm: float = np.inf,
        picks: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        spared: str | None = None,
    ) -> tuple[list[float], Array]:
        """For each ``size`` rows, take a step on the mean of ``weight·(value − target)²``.

        :param picks: For each row, the output or the outputs whose sum is its value. By default it is the first.
        :param spared: A network that is to stay as it is, even where it shares layers with this one.
        :return: Each step's loss, and each row's ``value − target`` before its step.
        """

    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        """Take one step on the objective, or on ``loss`` in its place. ``None`` means that ``max_kl`` prevented it."""
        fields = batch._replace(
            observations=None, old_log_probs=batch.old_log_probs - self.agent.family.squashing(batch.actions)
        )
        tensors = RolloutBatch._make(None if field is None else map_arrays(self.tensor, field) for field in fields)
        now = PolicyOutputs(self.agent, self.forward, batch.observations, tensors, bool(loss or objective.value_weight))
        if objective.max_kl is not None and sampled_kl(now.log_probs, tensors.old_log_probs).mean() > objective.max_kl:
            return None
        if loss is None:
            total, parts = objective.loss(now, tensors)
        else:
            total = checked(loss(now, tensors._replace(observations=self.shown(batch.observations))), batch.size)
            parts = {"loss": total.item()}
        self.step(total, objective.max_grad_norm)
        return parts

    def run_epoch(
        self, objective: Surrogate, batch: RolloutBatch, size: int, normalize: bool, rng: np.random.Generator
    ) -> list[Losses]:
        """Step on each minibatch, with its advantages normalised if asked, until ``max_kl`` prevents a step."""
        steps = (
            self.descend(objective, rows.normalized() if normalize else rows) for rows in batch.minibatches(size, rng)
        )
        return list(takewhile(bool, steps))  # type: ignore[arg-type]

    def soft_step(self, steps: SoftSteps, temperature: float, bounds: tuple[float, float]) -> SoftFigures | None:
        """Take one step on SoftAC's loss, with next values within ``bounds``. ``None`` if it has no closed form."""
        return None

    # What the agent's own formulas give, as quickly as this engine can.

    def sample(self, params: np.ndarray, rng: np.random.Generator, scale: float = 1.0) -> np.ndarray:
        """``family.sample``. Logits are taken over ``scale``."""
        family = self.agent.family
        return family.sample(params, rng) if scale == 1 else family.mode(params + rng.gumbel(0, scale, params.shape))

    def sampler(self, n_rows: int, rng: np.random.Generator) -> Callable[[Observations, Any], np.ndarray]:
        """An actor-critic agent's ``draw``, for many calls on ``n_rows`` observations."""
        return lambda observations, allowed: self.agent.draw(observations, allowed, rng)

    def log_probs(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.agent.family.log_prob(params, actions)

    def soft_values(self, q: Array, temperature: float, log_prior: np.ndarray | None) -> Array:
        """``layout.values``."""
        return self.agent.layout.values(q, temperature, log_prior)


def checked(loss: Any, n_rows: int, weights: th.Tensor | None = None) -> th.Tensor:
    """What a subclass's ``loss`` returned, as one number."""
    if not isinstance(loss, th.Tensor) or loss.shape not in ((), (n_rows,)):
        found = f"the shape {tuple(loss.shape)}" if isinstance(loss, th.Tensor) else repr(loss)
        raise ValueError(f"loss must return a tensor with one number, or one for each of {n_rows} rows, got {found}")
    if not loss.requires_grad:
        raise ValueError("loss has no gradient: compute it from the tensors in `now`, without detach() or item()")
    if not loss.ndim and weights is not None and (weights != 1).any():
        raise ValueError("loss must return a number for each row, since they are weighted, as with prioritized_replay")
    return loss if not loss.ndim else loss.mean() if weights is None else (weights * loss).mean()
