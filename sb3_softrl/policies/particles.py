"""The engine for a critic of Box actions and the proposal that samples them. Actions are flat and in [−1, 1]ᵈ."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch as th
from scipy.special import xlogy

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, select_rows
from sb3_softrl.engines.autograd.actor_critic import AutogradEngine
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy

# A long batch is evaluated in pieces of about this many actions, to bound the memory that activations take.
_PIECE = 2**15
# The search for a mode: how many points it starts from, its rounds, and the step lengths that each round tries.
_MODE_STARTS = 64
_MODE_ROUNDS = 10
_MODE_STEPS = (0.0, *(2.0**-power for power in range(11)))


class Particles(NamedTuple):
    """n actions from the proposal q in each of B states: an importance sample of ``π ∝ exp(Q/τ)``."""

    actions: np.ndarray  # (B, n, d)
    q_values: np.ndarray  # (B, n)
    log_volumes: np.ndarray  # (B, n): −log(n·q(a)), how much of the box each particle stands for

    def value(self, temperature: float) -> np.ndarray:
        """``V = τ·log ∫ exp(Q/τ) da``, (B,). At τ = 0, the best particle's Q."""
        return soft_maximum(self.q_values, temperature, self.log_volumes)

    def weights(self, temperature: float) -> np.ndarray:
        """``exp(Q/τ)/q``, normalised in each state, (B, n)."""
        return soft_policy(self.q_values, temperature, self.log_volumes)

    def entropy(self, temperature: float) -> np.ndarray:
        """``−∫ π·log π da``, (B,). At a particle, π is its weight over its volume."""
        weights = self.weights(temperature)
        return (weights * self.log_volumes - xlogy(weights, weights)).sum(axis=1)

    def effective_sample_size(self, temperature: float) -> np.ndarray:
        """``1/Σw²``, (B,): n if q is π, and 1 if one particle has all the weight."""
        return 1 / np.square(self.weights(temperature)).sum(axis=1)

    def check(self) -> None:
        """Raise if a network gave a NaN or an infinity. Picking a particle would hide it."""
        require_finite("proposal's density", float(self.log_volumes.sum()))
        require_finite("Q-value", float(self.q_values.sum()))

    def resample(self, temperature: float, rng: np.random.Generator) -> np.ndarray:
        """One particle per state, drawn by weight, (B, d)."""
        self.check()
        cumulative = self.weights(temperature).cumsum(axis=1)
        picks = (cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:]).argmax(axis=1)
        return self.actions[np.arange(len(picks)), picks]


class ParticleEngine(AutogradEngine):
    """Evaluates and updates a ``MixturePolicy``. Q is the lowest of its critics."""

    @th.no_grad()
    def q_values(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """Q for n actions in each state, (B, n, d) to (B, n)."""
        critic, pieces = self._policy.critic, []
        for rows in _pieces(*actions.shape[:2]):
            features = critic.features(self._inputs(select_rows(observations, rows), training=False))
            pieces.append(critic.lowest(features, self._tensor(actions[rows])))
        return th.cat(pieces).cpu().numpy()

    @th.no_grad()
    def particles(
        self, observations: Observations, count: int, rng: np.random.Generator | None, target: bool = False
    ) -> Particles:
        """Draw ``count`` actions in each state and score them, by the target critics if ``target``.

        They come from evenly spread points. ``rng`` shifts those at random, which makes each action an exact sample
        of the proposal. Without it, the result is the same at every call.
        """
        policy, size = self._policy, len(arrays_of(observations)[0])
        critic = policy.critic_target if target else policy.critic
        points = _spread_points(count, 1 + policy.action_dim)
        shifts = np.zeros((size, 1, 1)) if rng is None else rng.random((size, 1, points.shape[1]))
        pieces = []
        for rows in _pieces(size, count):
            inputs = self._inputs(select_rows(observations, rows), training=False)
            features = critic.features(inputs)
            proposal, _ = policy.propose(inputs, None if target else features)
            shifted = points + shifts[rows]
            actions = proposal.transform(self._tensor((shifted - np.floor(shifted)).astype(np.float32)))
            pieces.append((actions, critic.lowest(features, actions), proposal.log_prob(actions)))
        drawn, q_values, log_probs = (th.cat(parts).cpu().numpy() for parts in zip(*pieces, strict=True))
        return Particles(drawn, q_values.astype(np.float64), -math.log(count) - log_probs.astype(np.float64))

    @th.inference_mode(False)
    def mode(self, observations: Observations) -> np.ndarray:
        """A local maximum of Q in each state, (B, d): climbs its gradient from the best of a fixed set of particles."""
        starts = self.particles(observations, _MODE_STARTS, None)
        starts.check()
        critic, rows = self._policy.critic, np.arange(len(starts.actions))
        with th.no_grad():
            features = critic.features(self._inputs(observations, training=False))
        best = self._tensor(starts.actions[rows, starts.q_values.argmax(axis=1), None])
        steps = best.new_tensor(_MODE_STEPS)[:, None]
        for _ in range(_MODE_ROUNDS):
            with th.enable_grad():
                (slope,) = th.autograd.grad(critic.lowest(features, best.requires_grad_()).sum(), best)
            with th.no_grad():
                slope = slope.masked_fill((best.abs() == 1) & (slope * best > 0), 0)
                direction = slope / slope.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)
                trials = (best + steps * direction).clamp(-1, 1)
                winners = critic.lowest(features, trials).argmax(dim=1)
                best = trials.take_along_dim(winners[:, None, None], dim=1)
            if not winners.any():
                break
        return best[:, 0].cpu().numpy()

    def descend(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        particles: np.ndarray,
        weights: np.ndarray,
    ) -> tuple[float, float]:
        """Take one step on the critics' ``(Q(s, a) − target)²`` and the proposal's ``−Σ weight·log q(particle)``.

        It is one step of one optimizer, so a bad number in either loss leaves both networks as they were.

        :return: The two losses, as means over the batch.
        """
        policy, inputs = self._policy, self._inputs(observations, training=True)
        features = policy.critic.features(inputs)
        errors = policy.critic(features, self._tensor(actions)) - self._tensor(targets.astype(np.float32))
        critic_loss = errors.square().mean()
        proposal, penalty = policy.propose(inputs, features)
        log_probs = proposal.log_prob(self._tensor(particles))
        # Weights too small to matter would become denormal numbers, which slow every later operation.
        weights = np.where(weights < 1e-8, 0, weights / len(weights)).astype(np.float32)
        proposal_loss = -(self._tensor(weights) * log_probs).sum()
        self._step(critic_loss + proposal_loss + penalty, math.inf)
        return critic_loss.item(), proposal_loss.item()

    @th.no_grad()
    def update_target(self, rate: float) -> None:
        """Polyak-average the critics into the target critics, and copy their running statistics."""
        critic, target = self._policy.critic, self._policy.critic_target
        for source, follower in zip(critic.parameters(), target.parameters(), strict=True):
            follower.lerp_(source, rate)
        for source, follower in zip(critic.buffers(), target.buffers(), strict=True):
            follower.copy_(source)


def _pieces(n_states: int, n_actions: int) -> list[slice]:
    rows = max(1, _PIECE // n_actions)
    return [slice(start, start + rows) for start in range(0, n_states, rows)]


@lru_cache(maxsize=16)
def _spread_points(count: int, dimensions: int) -> np.ndarray:
    """Sobol points in the unit cube, each moved from the corner of its cell to the centre, (count, dimensions)."""
    corners = th.quasirandom.SobolEngine(dimensions).draw(count, dtype=th.float64).numpy()
    return corners + 0.5 / 2 ** math.ceil(math.log2(count))
