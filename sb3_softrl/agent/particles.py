"""Sampling and maximising ``π ∝ exp(Q/τ)`` for a ``MixturePolicy``. Actions are flat and in [−1, 1]ᵈ.

``inputs`` are observations as tensors, and Q is the lowest of the policy's critics.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import arrays_of, select_rows
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy

# A long batch is evaluated in pieces of about this many actions, to bound the memory that activations take.
_PIECE = 2**15
# The search for a mode: how many points it starts from, its rounds, and the step lengths that each round tries.
_MODE_STARTS = 64
MODE_ROUNDS = 10
MODE_STEPS = (0.0, *(2.0**-power for power in range(11)))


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
        return (weights * self.log_volumes - scipy.special.xlogy(weights, weights)).sum(axis=1)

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


@th.no_grad()
def q_values(policy: Any, inputs: PyTorchObs, actions: np.ndarray) -> np.ndarray:
    """Q for n actions in each state, (B, n, d) to (B, n)."""
    critic, pieces = policy.critic, []
    for rows in _pieces(*actions.shape[:2]):
        features = critic.features(select_rows(inputs, rows))
        pieces.append(critic.lowest(features, th.tensor(actions[rows], device=features.device)))
    return th.cat(pieces).cpu().numpy()


@th.no_grad()
def draw(
    policy: Any, inputs: PyTorchObs, count: int, rng: np.random.Generator | None, target: bool = False
) -> Particles:
    """Draw ``count`` actions in each state and score them, by the target critics if ``target``.

    They come from evenly spread points. ``rng`` shifts those at random, which makes each action an exact sample
    of the proposal. Without it, the result is the same at every call.
    """
    size = len(arrays_of(inputs)[0])
    critic = policy.critic_target if target else policy.critic
    points = _spread_points(count, 1 + policy.action_dim)
    shifts = np.zeros((size, 1, 1)) if rng is None else rng.random((size, 1, points.shape[1]))
    pieces = []
    for rows in _pieces(size, count):
        piece = select_rows(inputs, rows)
        features = critic.features(piece)
        proposal, _ = policy.propose(piece, None if target else features)
        shifted = points + shifts[rows]
        actions = proposal.transform(
            th.tensor((shifted - np.floor(shifted)).astype(np.float32), device=features.device)
        )
        pieces.append((actions, critic.lowest(features, actions), proposal.log_prob(actions)))
    drawn, q_values, log_probs = (th.cat(parts).cpu().numpy() for parts in zip(*pieces, strict=True))
    return Particles(drawn, q_values.astype(np.float64), -math.log(count) - log_probs.astype(np.float64))


@th.no_grad()
def mode(policy: Any, inputs: PyTorchObs) -> np.ndarray:
    """A local maximum of Q in each state, (B, d): climbs its gradient from the best of a fixed set of particles."""
    starts = draw(policy, inputs, _MODE_STARTS, None)
    starts.check()
    critic, features = policy.critic, policy.critic.features(inputs)
    best, _ = best_of(features.new_tensor(starts.actions), features.new_tensor(starts.q_values))
    steps = best.new_tensor(MODE_STEPS)
    for _ in range(MODE_ROUNDS):
        best, moved = climb(critic, features, best, slope_of(critic, features, best), steps)
        if not moved:
            break
    return best[:, 0].cpu().numpy()


# The parts of `mode`, which an exported agent runs too.


def mode_points(action_dim: int) -> th.Tensor:
    """The points that the proposal turns into the particles from which :func:`mode` starts, (n, 1 + d)."""
    return th.tensor(_spread_points(_MODE_STARTS, 1 + action_dim), dtype=th.float32)


def best_of(actions: th.Tensor, values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """From (B, n, d) and (B, n): each state's best action, (B, 1, d), and whether any is not the first."""
    winners = values.argmax(dim=1)
    return actions.gather(1, winners[:, None, None].expand(-1, 1, actions.shape[2])), winners.sum() > 0


def slope_of(critic: Any, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Q's gradient at one action in each state, from (B, f) and (B, 1, d) to (B, 1, d)."""
    with th.inference_mode(False), th.enable_grad():
        leaf = actions.clone().requires_grad_()
        return th.autograd.grad(critic.lowest(features, leaf).sum(), leaf)[0]


def climb(
    critic: Any, features: th.Tensor, actions: th.Tensor, slope: th.Tensor, steps: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Take the best of these step lengths up the slope. Gives the new actions, and whether any has moved."""
    slope = slope.masked_fill((actions.abs() == 1) & (slope * actions > 0), 0)
    direction = slope / slope.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)
    trials = (actions + steps[:, None] * direction).clamp(-1, 1)
    return best_of(trials, critic.lowest(features, trials))


def _pieces(n_states: int, n_actions: int) -> list[slice]:
    rows = max(1, _PIECE // n_actions)
    return [slice(start, start + rows) for start in range(0, n_states, rows)]


@lru_cache(maxsize=16)
def _spread_points(count: int, dimensions: int) -> np.ndarray:
    """Sobol points in the unit cube, each moved from the corner of its cell to the centre, (count, dimensions)."""
    corners = th.quasirandom.SobolEngine(dimensions).draw(count, dtype=th.float64).numpy()
    return corners + 0.5 / 2 ** math.ceil(math.log2(count))
