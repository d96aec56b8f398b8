"""Warnings that say why a run is unlikely to learn. Each comes once, with its figure and what to change."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.common.schedules import is_schedule
from sb3_softrl.data.statistics import Statistics

# Adam moves a weight by about the learning rate per step, so a network cannot follow targets far above this.
_LARGE_RETURN = 1e4
# Fewer steps are too small a sample of the rewards.
_ENOUGH_STEPS = 2000
_STALLED_UPDATES = 3
_ENOUGH_EPISODES = 10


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

    def check_rewards(self, model: Any, statistics: Statistics, scaled: bool) -> None:
        size = statistics.reward_size * statistics.horizon(model.gamma)
        if size > _LARGE_RETURN and not scaled:
            self._warn(
                "scale",
                f"Returns exceed {_LARGE_RETURN:g}: they are about {size:.3g}. A network cannot fit values this large, "
                "and their gradient takes up all of max_grad_norm, so little may be learned. Scale the rewards down, "
                "or pass autoscale=True without VecNormalize.",
            )
        # Under a constant cost, a long search for the end of the episode is the usual start.
        least, share, most = (10_000, 0.5, 500_000) if statistics.largest_reward else (4000, 0.1, 100_000)
        if not statistics.has_signal and statistics.count >= min(max(least, share * model._total_timesteps), most):
            self._warn(
                "signal",
                f"No reward has differed from another in {statistics.count} steps: each was {statistics.reward_mean:g}"
                f"{', and no episode has terminated' if statistics.largest_reward else ''}. So nothing tells good "
                "actions from bad ones. Check the env's reward; if it is just rare, raise total_timesteps, shape it, "
                "or pass a prior that reaches it.",
            )

    def check_exploration(self, model: Any, statistics: Statistics, now: Exploration) -> None:
        temperature, size, largest = model.current_temperature, statistics.reward_size, statistics.largest_reward
        sure = largest > 0 and model.num_timesteps >= _ENOUGH_STEPS
        if sure and (abs(now.bonus) > size or temperature > 10 * largest):
            survival = ", and prior='uniform' so that a longer episode earns no bonus" if model.prior is None else ""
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
                f"{min(temperature / 10, largest / 30):.1g}{survival if model._mask_parts else ''}.",
            )
        returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()]
        if now.entropy is not None:
            self._check_entropy(model, returns, now.entropy, now.initial_entropy)
        if now.pinned is not None:
            self._check_bounds(returns, now.pinned)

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

    def _check_entropy(self, model: Any, returns: list[float], entropy: float, initial: float | None) -> None:
        if initial is None:
            initial = self._initial_entropy = entropy if self._initial_entropy is None else self._initial_entropy
        if not (box := (family := family_of(model.action_space)).box):
            self._narrow, collapsed = entropy < 0.2 * initial, entropy < 0.01 * initial
        else:  # The spread has shrunk fiftyfold, and any choices are certain.
            choices = sum(math.log(part.stop - part.start) for part in family.parts)
            collapsed = initial - entropy > math.log(50) * box.size + choices
        self._worst, self._best = min([self._worst, *returns]), max([self._best, *returns])
        recent = sum(returns[-10:]) / len(returns[-10:]) if returns else -math.inf
        # A policy that earns nearly the most that any episode has may simply be done.
        content = bool(returns) and recent >= self._best - 0.2 * (self._best - self._worst)
        if collapsed and not content and model.num_timesteps <= max(model._total_timesteps / 4, 10_000):
            earned = f" Recent episodes earn {recent:.4g}, and the best earned {self._best:.4g}." if returns else ""
            other = "exploration_final_eps" if hasattr(model, "exploration_final_eps") else "a lower learning_rate"
            self._warn(
                "entropy",
                f"The policy's entropy has collapsed from {initial:.3g} to {entropy:.2g} nats after only "
                f"{model.num_timesteps} steps, so it hardly tries other actions.{earned} Pass a temperature above the "
                f"present {model.current_temperature:.3g}, or {other}.",
            )

    def check_step(self, model: Any, kl: float, target: float, advice: str) -> None:
        """After an update. A policy that is nearly deterministic, or whose rate has run out, is expected to rest."""
        resting = self._narrow or (is_schedule(model.learning_rate) and model._current_progress_remaining < 0.25)
        self._stalled = self._stalled + 1 if kl < target / 100 and not resting else 0
        if self._stalled == _STALLED_UPDATES * (10 if model._remembers else 1):  # A new LSTM is slow to start.
            self._warn(
                "step",
                f"The policy has stopped moving: for {self._stalled} updates its KL has been far below the target of "
                f"{target:.3g}, and the last was {kl:.2g}. {advice}",
            )
