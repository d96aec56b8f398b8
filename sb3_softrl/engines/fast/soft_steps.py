"""A step of soft actor-critic with two critics, in one kernel."""

import numpy as np

from sb3_softrl.agent.batches import Draws, SoftFigures, SoftSteps
from sb3_softrl.agent.networks import TARGET
from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.columns import Columns, plain
from sb3_softrl.engines.fast.flat_optimizer import FlatOptimizer
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.engines.fast.kernels.actor_critic import Settings, States
from sb3_softrl.engines.fast.network import NO_ROWS, CompiledNetwork


class SoftStepper:
    def __init__(self, networks: dict[str, CompiledNetwork], columns: Columns, optimizer: FlatOptimizer) -> None:
        actor, one, other = (networks[name] for name in ("actor", "q0", "q1"))
        self._nets = [net.mlp for net in (actor, one, other, networks["q0" + TARGET], networks["q1" + TARGET])]
        self._kernel, self._columns, self._optimizer = compiling.load().add_soft_actor_critic, columns, optimizer
        self._tensors = one.tensors | other.tensors, actor.tensors | one.tensors | other.tensors
        self._piece = min(actor.piece, one.piece)
        chunk = min(net.width for net in self._nets)
        joined = np.zeros((chunk, len(one.mlp.categories)), np.float32)
        self._room = joined, np.zeros((3 + one.n_actions, chunk), np.float32)

    def _states(self, draws: Draws) -> States:
        prior = draws.prior
        gain, shift = (NO_ROWS, NO_ROWS) if prior.gain is None else (plain(prior.gain, 2), plain(prior.shift, 2))
        return States(self._columns.of(draws.observations), plain(draws.noise, 2), gain, shift, plain(prior.offset))

    def step(self, steps: SoftSteps, temperature: float, bounds: tuple[float, float]) -> SoftFigures:
        size, optimizer = len(steps.rewards), self._optimizer
        arrays = plain(steps.actions, 2), plain(steps.rewards), plain(steps.discounts), plain(steps.weights)
        settings = Settings(
            float(temperature), steps.here.prior.squashed, *bounds, steps.trains_actor, steps.lowest_critic
        )
        inputs = *self._nets, self._states(steps.here), self._states(steps.there), *arrays, settings
        optimizer.gradient.fill(0)
        sums = [
            self._kernel(*inputs, start, min(start + self._piece, size), *self._room)
            for start in range(0, size, self._piece)
        ]
        figures = SoftFigures(*(sums[0] if len(sums) == 1 else map(sum, zip(*sums, strict=True))))
        require_finite("loss", figures.critic_loss + figures.actor_loss)
        optimizer.step(optimizer.rule(np.inf), self._tensors[steps.trains_actor])
        return figures
