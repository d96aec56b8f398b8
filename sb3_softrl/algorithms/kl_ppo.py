"""PPO with an adaptive KL penalty (Schulman et al. 2017, section 4)."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm
from sb3_softrl.common.schedules import Schedulable, is_schedule
from sb3_softrl.engines.interface import Batch, Losses, Surrogate
from sb3_softrl.policies.priors import PriorArgument

__all__ = ["KLPPO"]

_MIN_KL_COEF, _MAX_KL_COEF = 1e-4, 1e4


class KLPPO(SoftOnPolicyAlgorithm):
    """Maximises ``E[ρ·A] − β·E[KL(π_old‖π)]``, with the exact KL, and adapts β so that the KL stays near a target.

    It takes the arguments of SB3's PPO, with no clipping unless ``clip_range`` is given, and these:

    :param kl_coef: β at the start. With ``kl_target=None`` it is fixed, and may be a schedule.
    :param kl_target: The KL per update that β is steered towards.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector of probabilities, or a trained model.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: Schedulable = 3e-4,
        n_steps: int = 2048,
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
        kl_target: Schedulable | None = 0.01,
        temperature: Schedulable = 0.0,
        prior: PriorArgument = None,
        engine: str = "auto",
    ) -> None:
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            temperature=temperature,
            prior=prior,
            engine=engine,
        )
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.kl_coef = kl_coef
        self.kl_target = kl_target
        self._adapted_kl_coef: float | None = None
        if _init_setup_model:
            self._setup_model()

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.kl_target is not None and (is_schedule(self.kl_coef) or self.kl_coef == 0):
            raise ValueError(
                f"kl_coef={self.kl_coef!r} cannot be adapted: give a positive number, or pass kl_target=None to fix it"
            )

    @property
    def current_kl_coef(self) -> float:
        """The β that the next update will use."""
        if self.kl_target is None or self._adapted_kl_coef is None:
            return self._now("kl_coef")
        return self._adapted_kl_coef

    def train(self) -> None:
        """Run the epochs on the collected rollout, then adapt β."""
        rollout = self._prepare_rollout()
        objective = Surrogate(
            kl_weight=self.current_kl_coef,
            entropy_weight=self._now("ent_coef"),
            value_weight=self.vf_coef,
            clip_range=None if self.clip_range is None else self._now("clip_range"),
            value_clip_range=None if self.clip_range_vf is None else self._now("clip_range_vf"),
            max_kl=None if self.target_kl is None else 1.5 * self._now("target_kl"),
            max_grad_norm=self.max_grad_norm,
        )
        losses = self._run_epochs(objective, rollout)
        kl, log_ratios = self._compare(rollout)
        self._adapt_kl_coef(kl)

        self.logger.record("train/kl_coef", objective.kl_weight)
        if objective.clip_range is not None:
            self.logger.record("train/clip_range", objective.clip_range)
            self.logger.record("train/clip_fraction", np.mean(np.abs(np.expm1(log_ratios)) > objective.clip_range))
        self._log_update(rollout, losses, (kl, log_ratios))

    def _run_epochs(self, objective: Surrogate, rollout: Batch) -> list[Losses]:
        losses: list[Losses] = []
        for _ in range(self.n_epochs):
            self._n_updates += 1
            for batch in rollout.minibatches(self.batch_size, self._random.train):
                loss = self._engine.descend(objective, batch.normalized() if self.normalize_advantage else batch)
                if loss is None:  # target_kl is exceeded
                    return losses
                losses.append(loss)
        return losses

    def _adapt_kl_coef(self, kl: float) -> None:
        if self.kl_target is None:
            return
        target = self._now("kl_target")
        factor = 2.0 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1.0
        self._adapted_kl_coef = min(max(factor * self.current_kl_coef, _MIN_KL_COEF), _MAX_KL_COEF)
