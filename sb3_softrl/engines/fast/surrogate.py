"""Steps on the policy-gradient objective, many to a call of a kernel."""

import numpy as np

from sb3_softrl.agent.batches import RolloutBatch
from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.columns import Columns, plain
from sb3_softrl.engines.fast.flat_optimizer import FlatOptimizer
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.descent import Plan
from sb3_softrl.engines.fast.kernels.losses import Decisions, Targets
from sb3_softrl.engines.fast.network import NO_INDICES, NO_MASKS, NO_NUMBERS, CompiledNetwork
from sb3_softrl.engines.interface import Losses
from sb3_softrl.objectives.policy_gradient import Surrogate

# Padding and the optimizer cost each step about as much as this many more rows would.
_ROWS_PER_STEP = 32


class SurrogateSteps:
    def __init__(
        self,
        objective: Surrogate,
        actor: CompiledNetwork,
        critic: CompiledNetwork,
        heads: np.ndarray,
        columns: Columns,
        optimizer: FlatOptimizer,
    ) -> None:
        self._objective, self._actor, self._critic, self._heads = objective, actor, critic, heads
        self._kernels, self._columns, self._optimizer = compiling.load(), columns, optimizer
        self._piece, self._rule = min(actor.piece, critic.piece), optimizer.rule(objective.max_grad_norm)
        self._tensors = actor.tensors | critic.tensors if objective.value_weight else actor.tensors
        self._max_kl = np.inf if objective.max_kl is None else float(objective.max_kl)

    def epoch(self, batch: RolloutBatch, size: int, normalize: bool, rng: np.random.Generator) -> list[Losses]:
        """In random order, and in as many whole minibatches at a time as one call of a kernel may take."""
        losses: list[Losses] = []
        rows = max(1, self._piece // (size + _ROWS_PER_STEP)) * size
        for block in batch._replace(advantages=plain(batch.advantages)).minibatches(rows, rng):
            if normalize:
                self._kernels.standardize(block.advantages, size)
            losses += (taken := self.in_turn(block, size))
            if len(taken) * size < block.size:
                break
        return losses

    def in_turn(self, batch: RolloutBatch, size: int) -> list[Losses]:
        """A step on each ``size`` rows, until ``max_kl`` forbids one."""
        objective, (decisions, targets) = self._objective, self._arrays(batch)
        if batch.size > self._piece:
            return self._in_pieces(decisions, targets)
        plan = Plan(size, objective.divisor or 0, float(objective.value_weight), self._max_kl)
        inputs = self._actor.mlp, self._critic.mlp, self._heads, decisions, targets, self._optimizer.state, self._rule
        figures = np.empty((-(-batch.size // size), 3))
        steps = figures[: self._kernels.descend(*inputs, self._tensors, plan, figures)].tolist()
        self._optimizer.mark_changed()
        for policy_loss, value_loss, norm in steps[-1:]:
            require_finite("loss", policy_loss + value_loss)
            require_finite("gradient", norm)
        return [{"policy_loss": policy_loss, "value_loss": value_loss} for policy_loss, value_loss, _ in steps]

    def _arrays(self, batch: RolloutBatch) -> tuple[Decisions, Targets]:
        objective, columns = self._objective, self._columns.of(batch.observations)
        masks = NO_MASKS if batch.masks is None else plain(batch.masks, 2, bool)
        rows = plain(batch.actions.reshape(batch.size, -1), 2), plain(batch.old_params, 2)
        numbers = plain(batch.old_log_probs), plain(batch.advantages)
        weights = float(objective.kl_weight), float(objective.entropy_weight)
        clip_range = np.inf if objective.clip_range is None else float(objective.clip_range)
        limit, errors = objective.value_clip_range, np.empty(batch.size, np.float32)
        old_values = NO_NUMBERS if limit is None else plain(batch.old_values)
        return Decisions(columns, masks, *rows, *numbers, *weights, clip_range), Targets(
            columns, NO_INDICES, plain(batch.returns), NO_NUMBERS, old_values, errors, float(limit or 0)
        )

    def _in_pieces(self, decisions: Decisions, targets: Targets) -> list[Losses]:
        """One step on a batch that is too long for one call."""
        weight, n_rows = self._objective.value_weight, len(decisions.actions)
        scale, inputs = 1 / (self._objective.divisor or n_rows), (self._actor.mlp, self._heads, decisions)
        self._optimizer.gradient.fill(0)
        sums = [self._kernels.add_surrogate(*inputs, *piece, scale) for piece in self._actor.pieces(0, n_rows)]
        gains, divergence = map(sum, zip(*sums, strict=True))
        if divergence / n_rows > self._max_kl:
            return []
        errors = self._critic.add_squared_error(targets, 0, n_rows, scale * weight) if weight else 0.0
        require_finite("loss", errors - gains)
        self._optimizer.step(self._rule, self._tensors)
        return [{"policy_loss": -scale * gains, "value_loss": scale * errors}]
