"""The engine that runs stacks of layers through compiled kernels."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.agent.batches import RolloutBatch, SoftFigures, SoftSteps
from sb3_softrl.agent.networks import TARGET
from sb3_softrl.common.arrays import Array, as_numpy
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations
from sb3_softrl.engines.coverage import Fingerprint, weights_of
from sb3_softrl.engines.fast import proposals
from sb3_softrl.engines.fast.columns import Columns, plain
from sb3_softrl.engines.fast.flat import FlatWeights
from sb3_softrl.engines.fast.flat_optimizer import FlatOptimizer
from sb3_softrl.engines.fast.kernels import compiling, descent, heads, losses, mlp, optimizer  # noqa: F401
from sb3_softrl.engines.fast.kernels.losses import Targets
from sb3_softrl.engines.fast.network import NO_INDICES, NO_NUMBERS, NO_ROWS, CompiledNetwork, Traces
from sb3_softrl.engines.fast.sampling import Sampler
from sb3_softrl.engines.fast.soft_steps import SoftStepper
from sb3_softrl.engines.fast.surrogate import SurrogateSteps
from sb3_softrl.engines.interface import Engine, Linearized, Losses, PolicyLoss
from sb3_softrl.objectives.policy_gradient import Surrogate

_TINY = float(np.finfo(np.float32).tiny)


class FastEngine(Engine):
    name, mixture = "numpy", proposals

    def __init__(self, agent: Any, balanced: bool) -> None:
        super().__init__(agent, balanced)
        self._kernels, stacks = compiling.load(), agent.stacks()
        self._columns = Columns(self._policy, agent.observation_space, self._normalizer.spans)
        own = {name: weights_of(stack) for name, stack in stacks.items()}
        self._weights, self._target_weights = (
            FlatWeights(list(chain(*(own[name] for name in own if name.endswith(TARGET) == is_target))))
            for is_target in (False, True)
        )
        sizes = self._gradient_sizes(len(self._trained())) if balanced else np.zeros((0, 2))
        self._optimizer = FlatOptimizer(self._weights, self._policy.optimizer, sizes)
        self._networks: dict[str, CompiledNetwork] = {}
        for name, stack in stacks.items():
            vectors = (
                (self._target_weights, NO_NUMBERS)
                if name.endswith(TARGET)
                else (self._weights, self._optimizer.gradient)
            )
            self._networks[name] = CompiledNetwork(stack, self._columns, *vectors)
        # Each call of `forward` since the last step. Its outputs are leaves of autograd's graph.
        self._cuts: list[tuple[CompiledNetwork, Traces, th.Tensor, bool, th.Tensor | None]] = []
        self._soft_stepper: SoftStepper | None = None
        self._sampler, self._frame = Sampler(agent.family), None
        self._fingerprint = Fingerprint(self._policy)
        self._take_units()

    def serves(self, acting: bool = False) -> bool:
        if self._normalizer.frame is not self._frame:
            self._take_units()
        return self._fingerprint.matches(acting)

    def _take_units(self) -> None:
        self._frame = frame = self._normalizer.frame
        self._columns.take_units(frame)
        for network in self._networks.values():
            network.take_units(self._normalizer.edges, frame)

    def tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array.copy())

    # Any network.

    def outputs(self, name: str, observations: Observations) -> np.ndarray:
        return self._networks[name].outputs(self._columns.of(observations))

    def evaluate(self, names: Sequence[str], observations: Observations, actions: Any = None) -> list[Array]:
        columns = self._columns.of(observations)
        if actions is None:
            return [self._networks[name].outputs(columns) for name in names]
        joined = self._columns.joined(columns, actions)
        return [self._networks[name].outputs(joined).reshape(*actions.shape[:-1], -1) for name in names]

    def forward(
        self, names: Sequence[str], observations: Observations, actions: Any = None, frozen: bool = False
    ) -> list[th.Tensor]:
        columns, results = self._columns.of(observations), []
        for name in names:
            network, traces = self._networks[name], Traces()
            taken = actions if network.n_actions else None
            rows = network.outputs(columns if taken is None else self._columns.joined(columns, as_numpy(taken)), traces)
            results.append(outputs := th.from_numpy(rows if taken is None else rows.reshape(*taken.shape[:-1], -1)))
            if th.is_grad_enabled() and not name.endswith(TARGET):
                followed = taken if getattr(taken, "requires_grad", False) else None
                self._cuts.append((network, traces, outputs.requires_grad_(), frozen, followed))
        return results

    def step(self, loss: th.Tensor, max_grad_norm: float) -> None:
        """Autograd differentiates the loss as far as the networks' outputs, and the kernels go on from there."""
        cuts, self._cuts = self._cuts, []
        require_finite("loss", loss.item())
        with self._optimizer.gathering() as reached:
            loss.backward(retain_graph=any(actions is not None for *_, actions in cuts))
            for network, traces, outputs, frozen, actions in reversed(cuts):  # An action may be an earlier output.
                if outputs.grad is not None:
                    reached |= network.tensors & (not frozen)
                    slopes = network.pull_back(traces, outputs.grad.numpy(), actions is not None, not frozen)
                    if actions is not None:
                        actions.backward(th.from_numpy(slopes).view(actions.shape), retain_graph=True)
        self._optimizer.step(self._optimizer.rule(max_grad_norm), reached)

    def step_along(self, slopes: Sequence[np.ndarray], outputs: Sequence[th.Tensor]) -> None:
        cuts, self._cuts = self._cuts[-len(outputs) :], []
        self._optimizer.gradient.fill(0)
        for (network, traces, *_), own in zip(cuts, slopes, strict=True):
            network.pull_back(traces, own)
        self._optimizer.step(self._optimizer.rule(np.inf), np.logical_or.reduce([cut[0].tensors for cut in cuts]))

    def update_targets(self, rate: float) -> None:
        for name, target in self._networks.items():
            if name.endswith(TARGET):
                self._kernels.follow(
                    target.mlp.weights, self._networks[name.removesuffix(TARGET)].mlp.weights, float(rate)
                )
        self._target_weights.mark_changed()

    def weights(self, name: str) -> np.ndarray:
        return self._networks[name].mlp.weights.copy()

    def set_weights(self, name: str, weights: np.ndarray) -> None:
        self._networks[name].mlp.weights[:] = weights
        self._weights.mark_changed()

    def linearize(self, name: str, observations: Observations) -> Linearized:
        network, traces = self._networks[name], Traces()

        def pull_back(slopes: np.ndarray) -> np.ndarray:
            network.mlp.gradient.fill(0)
            network.pull_back(traces, slopes)
            return network.mlp.gradient.copy()

        outputs = network.outputs(self._columns.of(observations), traces)
        return Linearized(outputs, pull_back, lambda direction: network.push_forward(traces, direction))

    # The losses whose gradients the kernels know.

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
        network, errors, results = self._networks[name], np.empty(len(targets), np.float32), []
        picks = NO_INDICES if picks is None else plain(picks.reshape(len(picks), -1), 2, np.int64)
        shares, rule = NO_NUMBERS if weights is None else plain(weights), self._optimizer.rule(max_grad_norm)
        steps = Targets(self._columns.of(observations), picks, plain(targets), shares, NO_NUMBERS, errors, np.inf)
        for start in range(0, len(targets), size):
            scale = 1 / (count := min(size, len(targets) - start))
            network.mlp.gradient.fill(0)
            results.append(loss := scale * network.add_squared_error(steps, start, start + count, scale))
            require_finite("loss", loss)
            self._optimizer.step(rule, network.tensors)
        return results, errors

    def _surrogate(self, objective: Surrogate) -> SurrogateSteps:
        both = self._networks["actor"], self._networks["critic"]
        return SurrogateSteps(objective, *both, self._sampler.heads, self._columns, self._optimizer)

    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        if loss is not None:
            return super().descend(objective, batch, loss)
        return next(iter(self._surrogate(objective).in_turn(batch, batch.size)), None)

    def run_epoch(
        self, objective: Surrogate, batch: RolloutBatch, size: int, normalize: bool, rng: np.random.Generator
    ) -> list[Losses]:
        return self._surrogate(objective).epoch(batch, size, normalize, rng)

    def soft_step(self, steps: SoftSteps, temperature: float, bounds: tuple[float, float]) -> SoftFigures | None:
        if len(self.agent.critics) != 2:
            return None
        self._soft_stepper = self._soft_stepper or SoftStepper(self._networks, self._columns, self._optimizer)
        return self._soft_stepper.step(steps, temperature, bounds)

    # The agent's formulas.

    def sample(self, params: np.ndarray, rng: np.random.Generator, scale: float = 1.0) -> np.ndarray:
        return self._sampler.draw(plain(params, 2), None, rng, scale)

    def sampler(self, n_rows: int, rng: np.random.Generator) -> Callable[[Observations, Any], np.ndarray]:
        network = self._networks[self.agent.acting]
        if n_rows > network.piece:
            return super().sampler(n_rows, rng)
        return self._sampler.bound(network, self._columns.of, n_rows, rng)

    def log_probs(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        work, taken = np.empty(3 * len(params), np.float32), plain(actions.reshape(len(params), -1).T, 2)
        self._kernels.score(self._sampler.heads, plain(params.T.copy(), 2), taken, work)
        return work[: len(params)]

    def soft_values(self, q: Array, temperature: float, log_prior: np.ndarray | None) -> Array:
        if temperature < _TINY or len(self._sampler.heads) > 1:
            return super().soft_values(q, temperature, log_prior)
        values = np.empty(len(q), np.float32)
        self._kernels.soft_maxima(
            plain(q, 2), NO_ROWS if log_prior is None else plain(log_prior, 2), temperature, values
        )
        return values
