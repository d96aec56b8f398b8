"""Warnings that say why a run is unlikely to learn. Each comes once, with its figure and what to change."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.statistics import RewardMoments
from sb3_softrl.common.errors import LearningWarning

# Adam moves a weight by about the learning rate per step, so a network cannot follow targets far above this.
_LARGE_RETURN = 1e4
# Fewer steps are too small a sample of the rewards.
_ENOUGH_STEPS = 2000
_STALLED_UPDATES = 3
_ENOUGH_EPISODES = 10


class Progress(NamedTuple):
    """Where a run stands."""

    step: int
    budget: int
    returns: list[float]  # of the latest episodes
    rewards: RewardMoments
    family: Family
    temperature: float
    has_prior: bool
    has_epsilon: bool


class Exploration(NamedTuple):
    """Means over recent steps."""

    bonus: float  # −τ·log(π/prior)
    entropy: float | None  # None if something else than the policy's own randomness explores
    initial_entropy: float | None = None  # None if it is the first one seen
    pinned: float | None = None  # see pinned_share


def pinned_share(family: Family, params: np.ndarray) -> float | None:
    """Of the means, the share that lie over 3σ outside the box. ``None`` unless actions are clipped to one."""
    if not (box := family.box) or box.squashed:
        return None
    mean, log_std = box.split(params[:, family.n_logits :])
    return float(np.mean(np.maximum(mean - box.high, box.low - mean) > 3 * np.exp(log_std)))


class Symptoms:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._initial_entropy: float | None = None
        self._narrow = False
        self._worst, self._best = math.inf, -math.inf
        self._stalled = 0
        self._was_free = False
        self._worst_mean, self._best_mean = math.inf, -math.inf

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, LearningWarning, stacklevel=2)

    def check_rewards(self, run: Progress, gamma: float, scaled: bool) -> None:
        statistics = run.rewards
        size = statistics.typical * statistics.horizon(gamma)
        if size > _LARGE_RETURN and not scaled:
            self._warn(
                "scale",
                f"Returns exceed {_LARGE_RETURN:g}: they are about {size:.3g}. A network cannot fit values this large, "
                "and their gradient takes up all of max_grad_norm, so little may be learned. Scale the rewards down, "
                "or pass autoscale=True.",
            )
        # Under a constant cost, a long search for the end of the episode is the usual start.
        least, share, most = (10_000, 0.5, 500_000) if statistics.largest else (4000, 0.1, 100_000)
        if not statistics.has_signal and run.step >= min(max(least, share * run.budget), most):
            self._warn(
                "signal",
                f"No reward has differed from another in {run.step} steps: each was {statistics.mean[0]:g}"
                f"{', and no episode has terminated' if statistics.largest else ''}. So nothing tells good "
                "actions from bad ones. Check the env's reward; if it is just rare, raise total_timesteps, shape it, "
                "or pass a prior that reaches it.",
            )

    def check_exploration(self, run: Progress, now: Exploration) -> None:
        temperature, size, largest = run.temperature, run.rewards.typical, run.rewards.largest
        sure = largest > 0 and run.step >= _ENOUGH_STEPS
        if sure and (abs(now.bonus) > size or temperature > 10 * largest):
            survival = ", and prior='uniform' so that a longer episode earns no bonus" * (not run.has_prior)
            figure = (
                f"at temperature={temperature:.3g} it is {now.bonus:.3g} a step, where the absolute reward is "
                f"{size:.3g} on average"
                if abs(now.bonus) > size
                else f"temperature={temperature:.3g}, where the absolute reward is {largest:.3g} at most"
            )
            self._warn(
                "temperature",
                f"The entropy term outweighs the reward: {figure}. The policy may stay random"
                f"{', or avoid a goal that ends the episode' if survival else ''}. Pass a temperature below "
                f"{min(temperature / 10, largest / 30):.1g}{survival if run.family.parts else ''}.",
            )
        if now.entropy is not None:
            self._check_entropy(run, now.entropy, now.initial_entropy)
        if now.pinned is not None:
            self._check_bounds(run.returns, now.pinned)

    def _check_bounds(self, returns: list[float], pinned: float) -> None:
        """The best action may well be at a bound, so the return must have fallen too."""
        self._was_free |= pinned <= 0.5  # A model that was loaded with its means outside has no return to fall from.
        if len(returns) < _ENOUGH_EPISODES:
            return
        mean = float(np.mean(returns))
        self._worst_mean, self._best_mean = min(self._worst_mean, mean), max(self._best_mean, mean)
        middle = (self._worst_mean + self._best_mean) / 2
        if pinned > 0.5 and self._was_free and mean + 2 * np.std(returns) / math.sqrt(len(returns)) < middle:
            self._warn(
                "bounds",
                f"The policy has drifted out of the action bounds: {pinned:.0%} of its means lie over 3σ outside, "
                "where every sample is clipped to the same action, so no gradient leads back. The mean return has "
                f"fallen from {self._best_mean:.4g} to {mean:.4g}. Train again with a lower learning_rate or KL "
                "target, or with a temperature above 0, which squashes the actions.",
            )

    def _check_entropy(self, run: Progress, entropy: float, initial: float | None) -> None:
        returns, family = run.returns, run.family
        if initial is None:
            initial = self._initial_entropy = entropy if self._initial_entropy is None else self._initial_entropy
        if not (box := family.box):
            self._narrow, collapsed = entropy < 0.2 * initial, entropy < 0.01 * initial
        else:  # The spread has shrunk fiftyfold, and any choices are certain.
            choices = sum(math.log(part.stop - part.start) for part in family.parts)
            collapsed = initial - entropy > math.log(50) * box.size + choices
        self._worst, self._best = min([self._worst, *returns]), max([self._best, *returns])
        recent = sum(returns[-10:]) / len(returns[-10:]) if returns else -math.inf
        # A policy that earns nearly the most that any episode has may simply be done.
        content = bool(returns) and recent >= self._best - 0.2 * (self._best - self._worst)
        if collapsed and not content and run.step <= max(run.budget / 4, 10_000):
            earned = f" Recent episodes earn {recent:.4g}, and the best earned {self._best:.4g}." if returns else ""
            other = "exploration_final_eps" if run.has_epsilon else "a lower learning_rate"
            self._warn(
                "entropy",
                f"The policy's entropy has collapsed from {initial:.3g} to {entropy:.2g} nats after only "
                f"{run.step} steps, so it hardly tries other actions.{earned} Pass a temperature above the "
                f"present {run.temperature:.3g}, or {other}.",
            )

    def check_step(self, kl: float, target: float, advice: str, slowed: bool, recurrent: bool) -> None:
        """After an update. A policy that is nearly deterministic, or whose rate has run out, is expected to rest."""
        resting = self._narrow or slowed
        self._stalled = self._stalled + 1 if kl < target / 100 and not resting else 0
        if self._stalled == _STALLED_UPDATES * (10 if recurrent else 1):  # A new LSTM is slow to start.
            self._warn(
                "step",
                f"The policy has stopped moving: for {self._stalled} updates its KL has been far below the target of "
                f"{target:.3g}, and the last was {kl:.2g}. {advice}",
            )
