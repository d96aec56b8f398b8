"""SoftQL's agent: it samples and maximises ``π ∝ exp(Q/τ)``, where Q is the lowest of the critics."""

import math
from typing import Any, NoReturn

import numpy as np
import torch as th
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_softrl.agent.critics import CriticAgent
from sb3_softrl.agent.mixture import LogisticMixture, output_bounds
from sb3_softrl.agent.particles import Particles, spread_points
from sb3_softrl.common.arrays import Array, as_numpy, is_numpy, like
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, count_rows

# The search for a mode: how many points it starts from, its rounds, and the step lengths that each round tries.
_MODE_STARTS, _MODE_ROUNDS = 64, 10
_MODE_STEPS = np.float32([0.0, *(2.0**-power for power in range(11))])  # type: ignore[arg-type]


class MixtureAgent(CriticAgent):
    """Its actions are flat and in [−1, 1]ᵈ."""

    acting = "proposal"

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(policy, observation_space, action_space)
        self._bounds = output_bounds(policy.n_components, policy.action_dim)
        self._slope: nn.Module | None = None

    def proposal(self, outputs: Array) -> tuple[Array, Array]:
        """From that network's outputs: the mixture's params, and by how much they overshoot their bounds."""
        outputs = outputs.reshape(-1, *self._bounds[0].shape)
        params = outputs.clip(*(like(outputs, bound) for bound in self._bounds))
        return params, outputs - params

    def params(self, observations: Observations, masks: Array | None) -> NoReturn:
        raise TypeError("SoftQL's policy has no closed form; use predict(), q_values() and soft_value()")

    def to_env(self, actions: Array) -> Array:
        return self.family.rescaled(actions.astype(np.float64) if is_numpy(actions) else actions)

    # Particles.

    def draw(
        self, observations: Observations, count: int, rng: np.random.Generator | None, target: bool = False
    ) -> Particles:
        """Draw ``count`` actions in each state and score them, by the target critics if ``target``.

        They come from evenly spread points. ``rng`` shifts those at random, which makes each action an exact sample
        of the proposal. Without it, the result is the same at every call.
        """
        points, shape = spread_points(count, 1 + self.family.size), (count_rows(observations), 1, 1 + self.family.size)
        points = points + (np.zeros(shape) if rng is None else rng.random(shape))
        params, _ = self.proposal(as_numpy(self.outputs("proposal", observations)))
        mixture = LogisticMixture if self.engine is None else self.engine.mixture
        actions, log_probs = mixture.propose(params, (points - np.floor(points)).astype(np.float32))
        log_volumes = -math.log(count) - log_probs
        return Particles(actions, self.q_values(observations, actions, target).astype(np.float64), log_volumes)

    def sample(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Draw particles, and keep one of them by its weight."""
        return self.draw(observations, self.policy.n_particles, rng).resample(self.policy.temperature, rng)

    # The mode. It runs in PyTorch, so that an exported agent holds the same search.

    @th.no_grad()
    def mode(self, observations: Observations, masks: Array | None) -> Array:
        """A local maximum of Q in each state: climbs its gradient from the best of a fixed set of particles."""
        if is_numpy(arrays_of(observations)[0]):
            self.policy.set_training_mode(False)
            return as_numpy(self._search(self.engine.inputs(observations)))
        return self._search(self.inputs(observations))

    def _search(self, inputs: Any) -> th.Tensor:
        critic, (outputs,) = self.policy.critic, self.run(["proposal"], inputs)
        points = like(outputs, spread_points(_MODE_STARTS, 1 + self.family.size).astype(np.float32))
        starts, steps = (
            LogisticMixture(self.proposal(outputs)[0]).transform(points.expand(outputs.shape[0], -1, -1)),
            like(outputs, _MODE_STEPS),
        )

        def unfinished(done: th.Tensor, moved: th.Tensor, best: th.Tensor) -> th.Tensor:
            return moved & (done < _MODE_ROUNDS)

        def climb(done: th.Tensor, moved: th.Tensor, best: th.Tensor) -> tuple[th.Tensor, ...]:
            slope = (self._slope or self._slope_at)(features, best)
            slope = slope.masked_fill((best.abs() == 1) & (slope * best > 0), 0)
            direction = slope / slope.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)
            trials = (best + steps[:, None] * direction).clamp(-1, 1)
            return done + 1, *_best_of(trials, critic.lowest(features, trials))

        with self.normalizer.bypassing():
            features = critic.features(inputs)
            values = critic.lowest(features, starts)
            state = th.zeros((), dtype=th.int64), th.ones((), dtype=th.bool), _best_of(starts, values)[1]
            if th.compiler.is_exporting():
                return th.while_loop(unfinished, climb, state)[2][:, 0]
            require_finite("proposal's density", outputs.sum().item())
            require_finite("Q-value", values.sum().item())
            while unfinished(*state):
                state = climb(*state)  # type: ignore[assignment]
        return state[2][:, 0]

    def _slope_at(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Q's gradient at one action in each state, from (B, f) and (B, 1, d) to (B, 1, d)."""
        with th.inference_mode(False), th.enable_grad():
            leaf = actions.clone().requires_grad_()
            return th.autograd.grad(self.policy.critic.lowest(features, leaf).sum(), leaf)[0]

    def record_slope(self) -> None:
        """Replace autograd, which ``torch.export`` cannot follow, by the operations that it runs."""
        width, size = self.policy.critic.features_dim, self.family.size
        simple_operations: Any = th.export.default_decompositions().materialize()
        record = make_fx(
            lambda features, actions: self._slope_at(features, actions),
            simple_operations,
            tracing_mode="symbolic",
            _allow_non_fake_inputs=True,
        )
        # Equal sizes would be taken for one and the same, and a batch of one for a fixed size.
        with self.normalizer.bypassing():
            self._slope = slope = record(th.zeros(width + size + 1, width), th.zeros(width + size + 1, 1, size))
        slope.graph.eliminate_dead_code()
        slope.recompile()


def _best_of(actions: th.Tensor, values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """From (B, n, d) and (B, n): whether any state's best action is not the first, and those actions, (B, 1, d)."""
    winners = values.argmax(dim=1)
    return winners.sum() > 0, actions.gather(1, winners[:, None, None].expand(-1, 1, actions.shape[2]))
