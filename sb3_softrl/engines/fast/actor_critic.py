"""An actor and a critic through the kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.agent.distributions import FORBIDDEN, Family
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations
from sb3_softrl.engines.fast.columns import plain
from sb3_softrl.engines.fast.coverage import Fingerprint, stacks, trained_networks
from sb3_softrl.engines.fast.engine import Cut, FastEngine
from sb3_softrl.engines.fast.kernels.descent import Plan
from sb3_softrl.engines.fast.kernels.losses import Decisions, Targets
from sb3_softrl.engines.fast.kernels.mlp import CONSTANT
from sb3_softrl.engines.fast.network import NO_INDICES, NO_MASKS, NO_NUMBERS, Network, Traces
from sb3_softrl.engines.fast.sampling import Sampler
from sb3_softrl.engines.interface import Losses, PolicyEngine, PolicyLoss, RolloutBatch
from sb3_softrl.objectives.policy_gradient import Surrogate

_ACTOR, _CRITIC = 0, 1
# Padding and the optimizer cost each step about as much as this many more rows would.
_ROWS_PER_STEP = 32
_VALUES_ALONE = Surrogate(value_weight=1.0)


def _sources(family: Family, binary: bool) -> list[int]:
    """Where each param comes from. The weights' vector begins with log σ."""
    if binary:
        return [index // 2 if index % 2 else CONSTANT for index in range(family.n_logits)]
    n_normals = family.box.size if family.box else 0
    return [*range(family.n_logits + n_normals), *(CONSTANT - 1 - index for index in range(n_normals))]


class FastPolicyEngine(FastEngine, PolicyEngine):
    def __init__(self, policy: Any, observation_space: spaces.Space, family: Family) -> None:
        super().__init__(policy, observation_space)
        self.family, gradient = family, self._optimizer.gradient
        self._sampler, sources = Sampler(family), _sources(family, isinstance(policy.action_space, spaces.MultiBinary))
        self._heads = self._sampler.heads
        actor, critic = stacks(policy)
        self._actor = Network(actor, self._columns, self._weights, gradient, sources)
        self._critic = Network(critic, self._columns, self._weights, gradient)
        self._piece = min(self._actor.piece, self._critic.piece)
        self._actor_parameters = trained_networks(policy)[_ACTOR]
        split = self._weights.ends[len(self._actor_parameters)]
        self._actor_weights = self._weights.data[:split]
        self._actor_gradient, self._critic_gradient = gradient[:split], gradient[split:]
        self._fingerprint = Fingerprint(policy)

    def _masked(self, params: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return params if masks is None else np.where(self.family.covering(masks), params, np.float32(FORBIDDEN))

    def params(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return (
            self._actor.params(observations) if masks is None else self._masked(self._actor.params(observations), masks)
        )

    def values(self, observations: Observations) -> np.ndarray:
        return self._critic.params(observations)[:, 0]

    def act(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        return self._sampler.draw(self._actor.params(observations), masks, rng)

    def actor(self, n_rows: int, rng: np.random.Generator) -> Callable[[Observations], np.ndarray]:
        if n_rows > self._actor.piece:
            return super().actor(n_rows, rng)
        evaluate, net, columns, draw = self._kernels.evaluate, self._actor.mlp, self._columns.of, self._sampler.draw
        params = np.empty((n_rows, self._actor.n_params), np.float32)

        def act(observations: Observations) -> np.ndarray:
            evaluate(net, columns(observations), params, NO_NUMBERS)
            return draw(params, None, rng)

        return act

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._sampler.draw(plain(params, 2), None, rng)

    def log_probs(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        work, taken = np.empty(3 * len(params), np.float32), plain(actions.reshape(len(params), -1).T, 2)
        self._kernels.score(self._heads, plain(params.T.copy(), 2), taken, work)
        return work[: len(params)]

    # Steps on the losses that the kernels know.

    def _decisions(self, objective: Surrogate, batch: RolloutBatch, columns: np.ndarray) -> Decisions:
        masks = NO_MASKS if batch.masks is None else plain(self.family.covering(batch.masks), 2, bool)
        rows = plain(batch.actions.reshape(batch.size, -1), 2), plain(batch.old_params, 2)
        numbers = plain(batch.old_log_probs), plain(batch.advantages)
        weights = float(objective.kl_weight), float(objective.entropy_weight)
        clip_range = np.inf if objective.clip_range is None else float(objective.clip_range)
        return Decisions(columns, masks, *rows, *numbers, *weights, clip_range)

    def _targets(self, objective: Surrogate, batch: RolloutBatch, columns: np.ndarray) -> Targets:
        limit, errors = objective.value_clip_range, np.empty(batch.size, np.float32)
        old_values = NO_NUMBERS if limit is None else plain(batch.old_values)
        return Targets(columns, NO_INDICES, plain(batch.returns), NO_NUMBERS, old_values, errors, float(limit or 0))

    def _differentiate_actor(self, steps: Decisions, scale: float) -> tuple[float, float]:
        """Clear the gradient, and write the actor's. Returns the policy loss and the sampled KL."""
        self._optimizer.gradient.fill(0)
        pieces = self._actor.pieces(0, n_rows := len(steps.actions))
        sums = [self._kernels.add_surrogate(self._actor.mlp, self._heads, steps, *piece, scale) for piece in pieces]
        return -scale * sum(gains for gains, _ in sums), sum(divergence for _, divergence in sums) / n_rows

    def _descend_in_turn(self, objective: Surrogate, batch: RolloutBatch, size: int) -> list[Losses]:
        """A step on each ``size`` rows, until ``max_kl`` forbids one. A batch of several pieces is one step."""
        columns, weight, optimizer = self._columns.of(batch.observations), objective.value_weight, self._optimizer
        decisions, targets = self._decisions(objective, batch, columns), self._targets(objective, batch, columns)
        last, max_kl = _CRITIC if weight else _ACTOR, np.inf if objective.max_kl is None else float(objective.max_kl)
        with optimizer.stepping(objective.max_grad_norm, self.coordinates) as step:
            if batch.size > self._piece:
                loss, divergence = self._differentiate_actor(decisions, scale := 1 / (objective.divisor or batch.size))
                if divergence > max_kl:
                    return []
                errors = self._critic.add_squared_error(targets, 0, batch.size, scale * weight) if weight else 0.0
                require_finite("loss", loss + errors)
                step(_ACTOR, last)
                return [{"policy_loss": loss, "value_loss": scale * errors}]
            plan = Plan(size, objective.divisor or 0, float(weight), max_kl, optimizer.boundaries[last + 1])
            inputs = self._actor.mlp, self._critic.mlp, self._heads, decisions, targets, *optimizer.arguments, plan
            figures = np.empty((-(-batch.size // size), 3))
            steps = figures[: self._kernels.descend(*inputs, figures)].tolist()
        for policy_loss, value_loss, norm in steps[-1:]:
            require_finite("loss", policy_loss + value_loss)
            require_finite("gradient", norm)
        return [{"policy_loss": policy_loss, "value_loss": value_loss} for policy_loss, value_loss, _ in steps]

    def _fit_in_turn(self, batch: RolloutBatch, size: int) -> list[float]:
        targets, losses = self._targets(_VALUES_ALONE, batch, self._columns.of(batch.observations)), []
        with self._optimizer.stepping(np.inf, self.coordinates) as step:
            for start in range(0, batch.size, size):
                scale = 1 / (count := min(size, batch.size - start))
                self._critic_gradient.fill(0)
                losses.append(loss := scale * self._critic.add_squared_error(targets, start, start + count, scale))
                require_finite("loss", loss)
                step(_CRITIC, _CRITIC)
        return losses

    def _blocks(self, batch: RolloutBatch, size: int, rng: np.random.Generator) -> Iterator[RolloutBatch]:
        """One epoch in random order, in as many whole minibatches at a time as one call of a kernel may take."""
        return batch.minibatches(max(1, self._piece // (size + _ROWS_PER_STEP)) * size, rng)

    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        if loss is None:
            return next(iter(self._descend_in_turn(objective, batch, batch.size)), None)
        actor, critic = Traces(), Traces()
        params = th.from_numpy(self._masked(self._actor.params(batch.observations, actor), batch.masks))
        values = th.from_numpy(self._critic.params(batch.observations, critic)[:, 0])
        result = self._loss_at(params.requires_grad_(), values.requires_grad_(), objective, batch, loss)
        if result is None:
            return None
        cuts: list[Cut] = [(_ACTOR, self._actor, actor, params), (_CRITIC, self._critic, critic, values)]
        self._step_through(result[0], cuts, objective.max_grad_norm)
        return result[1]

    def run_epoch(
        self, objective: Surrogate, batch: RolloutBatch, size: int, normalize: bool, rng: np.random.Generator
    ) -> list[Losses]:
        losses: list[Losses] = []
        for block in self._blocks(batch._replace(advantages=plain(batch.advantages)), size, rng):
            if normalize:
                self._kernels.standardize(block.advantages, size)
            losses += (taken := self._descend_in_turn(objective, block, size))
            if len(taken) * size < block.size:
                break
        return losses

    def fit_values(self, batch: RolloutBatch) -> float:
        return self._fit_in_turn(batch, batch.size)[0]

    def fit_epoch(self, batch: RolloutBatch, size: int, rng: np.random.Generator) -> list[float]:
        needed = batch._replace(masks=None, old_params=None, old_log_probs=None, old_values=None, advantages=None)
        return [loss for block in self._blocks(needed, size, rng) for loss in self._fit_in_turn(block, size)]

    # The trust region.

    def actor_parameters(self) -> list[th.Tensor]:
        return self._actor_parameters

    def actor_weights(self) -> np.ndarray:
        return self._actor_weights.copy()

    def set_actor_weights(self, weights: np.ndarray) -> None:
        self._actor_weights[:] = weights
        self._weights.mark_changed()

    def actor_gradient(self, objective: Surrogate, batch: RolloutBatch) -> np.ndarray:
        decisions = self._decisions(objective, batch, self._columns.of(batch.observations))
        require_finite("loss", self._differentiate_actor(decisions, 1 / (objective.divisor or batch.size))[0])
        return self._actor_gradient.copy()

    def fisher(self, batch: RolloutBatch) -> Callable[[np.ndarray], np.ndarray]:
        # The Gauss-Newton form, Jᵀ·M·J·v, with J the network's Jacobian and M the distribution's Fisher matrix.
        traces: Traces = []
        metric = self.family.fisher(self._masked(self._actor.params(batch.observations, traces), batch.masks))

        def product(vector: np.ndarray) -> np.ndarray:
            self._actor_gradient.fill(0)
            self._actor.pull_back(traces, metric(self._actor.push_forward(traces, vector)))
            return self._actor_gradient / batch.size

        return product
