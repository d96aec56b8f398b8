"""PPO with an adaptive KL penalty (Schulman et al. 2017, section 4)."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import get_device

from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.base.diagnostics import change_since
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.trust_region import TrustRegionAlgorithm
from sb3_softrl.common.arguments import FINITE, NON_NEGATIVE, POSITIVE, flag, optional, or_auto, schedulable
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.schedules import Schedulable, is_schedule
from sb3_softrl.data.logged import SpacesOf, table_of
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.objectives import adapt_kl_coef
from sb3_softrl.objectives.policy_gradient import Surrogate

__all__ = ["KLPPO"]

# β answers only after an update, so one that passes this many times the target is shortened.
_OVERSHOOT, _MOST_CUTS = 2.0, 20
_IF_STALLED = (
    "Raise learning_rate or n_epochs. If train/value_loss is large, the critic takes up all of max_grad_norm: lower "
    "vf_coef, or keep autoscale=True."
)


class KLPPO(TrustRegionAlgorithm):
    """Maximises ``E[ρ·A] − β·E[KL(π_old‖π)]``, with the exact KL, and adapts β so that the KL stays near a target.

    It takes the arguments of SB3's PPO, with no clipping unless ``clip_range`` is given, and these:

    :param learning_rate: By default it falls in a line from 2e-3 to a twentieth of that, over at least 100,000 steps.
    :param n_steps: By default a rollout holds about 4 episodes, and from 512 to 4,096 steps over all envs.
    :param kl_coef: β at the start. With ``kl_target=None`` it is fixed, and may be a schedule.
    :param kl_target: The KL per update that β is steered towards. No update takes over twice that. ``"auto"`` is
        0.015 for a rollout of 512 steps, and rises to 0.064 for one of 4,096. At τ = 0 it also makes the model
        explore: it seeks new states until rewards differ, and keeps trying discrete actions that are seldom good.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    _rules = TrustRegionAlgorithm._rules | {
        # rl_zoo3 loads models for evaluation with a schedule of 0 here.
        "clip_range": optional(schedulable(POSITIVE, first=NON_NEGATIVE)),
        "clip_range_vf": optional(schedulable(POSITIVE)),
        "ent_coef": schedulable(FINITE),
        "kl_coef": schedulable(NON_NEGATIVE),
        "kl_target": or_auto(optional(schedulable(POSITIVE))),
        "normalize_advantage": flag,
        "target_kl": optional(schedulable(POSITIVE)),
        "vf_coef": NON_NEGATIVE,
    }
    _adapted = TrustRegionAlgorithm._adapted | {"kl_coef": "_adapted_kl_coef"}
    _kl_argument, _default_rate = "kl_target", 2e-3

    clip_range: Schedulable | None
    clip_range_vf: Schedulable | None
    target_kl: Schedulable | None
    kl_coef: Schedulable
    kl_target: Schedulable | None
    _adapted_kl_coef: float | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvArgument,
        learning_rate: Schedulable | None = None,
        n_steps: int | None = None,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedulable | None = None,
        clip_range_vf: Schedulable | None = None,
        normalize_advantage: bool = True,
        ent_coef: Schedulable = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: Schedulable | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        kl_coef: Schedulable = 1.0,
        kl_target: Schedulable | None = "auto",
        temperature: Schedulable = 0.0,
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        super().__init__(**self._keep_own(locals()))

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.kl_target is not None and (is_schedule(self.kl_coef) or self.kl_coef == 0):
            raise ValueError(
                f"kl_coef={self.kl_coef!r} cannot be adapted: give a positive number, or pass kl_target=None to fix it"
            )

    @property
    def current_kl_coef(self) -> float:
        """The β that the next update will use."""
        return self._adapted_value("kl_coef", adapting=self.kl_target is not None)

    def _objective(self) -> Surrogate:
        """``−ρ·A + β·KL(π_old‖π)``, with PPO's other terms. ``objectives/policy_gradient.py`` writes it out."""
        return Surrogate(
            kl_weight=self.current_kl_coef,
            entropy_weight=self.scheduled_value("ent_coef"),
            value_weight=self.vf_coef,
            clip_range=None if self.clip_range is None else self.scheduled_value("clip_range", 0),
            value_clip_range=None if self.clip_range_vf is None else self.scheduled_value("clip_range_vf", 0),
            max_kl=None if self.target_kl is None else 1.5 * self.scheduled_value("target_kl", 0),
            max_grad_norm=self.max_grad_norm,
        )

    def train(self) -> None:
        """Run the epochs on the collected rollout, then adapt β."""
        batch, objective = self._begin_update(), self._objective()
        start = self._engine.weights("actor")
        losses = self._run_epochs(objective, batch)
        change = change_since(batch, self._engine)
        if self.kl_target is not None:
            target = self._kl_for(batch.size)
            self._adapted_kl_coef = adapt_kl_coef(objective.kl_weight, change.kl, target)
            for _ in range(_MOST_CUTS):
                if not change.kl > _OVERSHOOT * target:
                    break
                share = min(math.sqrt(1.5 * target / change.kl), 0.9)  # The KL is about quadratic in the step.
                self._engine.set_weights("actor", start + share * (self._engine.weights("actor") - start))
                change = change_since(batch, self._engine)
            if self.learning_rate is not None or not self.autoscale:  # With the defaults, it rests once it is done.
                self._check_step(change.kl, target, _IF_STALLED)

        self.logger.record("train/kl_coef", objective.kl_weight)
        if (clip_range := objective.clip_range) is not None:
            self.logger.record("train/clip_range", clip_range)
            self.logger.record("train/clip_fraction", np.mean(np.abs(np.expm1(change.log_ratios)) > clip_range))
        self._end_update(batch, losses, change)


def imitation_of(data: Dataset, owner: Any, seed: int | None, device: Any, progress_bar: bool | None = False) -> KLPPO:
    """A model of the dataset's logger, with the spaces of ``owner``, a model or an env."""
    with preserved_globals(get_device(device)):
        model = KLPPO("MlpPolicy", SpacesOf(owner), seed=seed, device=device)
        model._table = table_of(data)
        return model.imitate(data, progress_bar=progress_bar)
