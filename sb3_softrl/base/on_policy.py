"""The base of the policy-gradient algorithms: the collector, soft returns and diagnostics."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.base.queries import ExplicitPolicyAlgorithm
from sb3_softrl.common.arguments import copy_kwargs, integer, optional
from sb3_softrl.common.observations import Observations, arrays_of
from sb3_softrl.common.schedules import ever_positive
from sb3_softrl.engines.interface import Batch, Losses, PolicyEngine
from sb3_softrl.engines.selection import policy_engine
from sb3_softrl.estimators.returns import generalized_advantages
from sb3_softrl.experience import rollout_buffers as rollouts
from sb3_softrl.experience.stepping import as_batch, ended, is_passive
from sb3_softrl.policies.distributions import Family, Gaussian, log_tanh_slope
from sb3_softrl.policies.priors import ModelPrior
from sb3_softrl.storage.archive import was_squashed

SelfT = TypeVar("SelfT", bound="SoftOnPolicyAlgorithm")


class SoftOnPolicyAlgorithm(ExplicitPolicyAlgorithm[PolicyEngine], OnPolicyAlgorithm):
    """Collects rollouts whose rewards are ``r − τ·log(π/prior)``. A subclass supplies ``train``."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
    }
    _action_spaces = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

    policy: ActorCriticPolicy

    def __init__(self, *, rollout_buffer_kwargs: dict[str, Any] | None, **kwargs: Any) -> None:
        buffer_kwargs = copy_kwargs("rollout_buffer_kwargs", rollout_buffer_kwargs)
        super().__init__(rollout_buffer_kwargs=buffer_kwargs, _init_setup_model=False, **kwargs)
        # Decided once, when the policy is first built: the weights mean something else with the other value.
        self._squashed: bool | None = None
        self._masks: np.ndarray | None = None
        # While `learn` runs unobserved: the params of the last rollout, and whether its update will be logged.
        self._collected_params: np.ndarray | None = None
        self._diagnose = True
        self._log_cycle: tuple[int, int | None] | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_masks", "_collected_params", "_diagnose", "_log_cycle"]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        soft = isinstance(self.action_space, spaces.Box) and ever_positive(self.temperature)
        if soft and self.use_sde:
            raise ValueError(
                f"use_sde=True needs temperature=0, got temperature={self.temperature!r}: gSDE's noise is correlated "
                "over steps, so the policy's entropy is not that of its actions"
            )
        if soft and self._squashed is False:
            raise ValueError(
                f"temperature={self.temperature!r} needs a tanh-squashed policy, and this one was trained at "
                "temperature=0. Make a new model with this one as its prior."
            )
        self._squashed = bool(self._squashed or soft)

    def _build_networks(self) -> None:
        super()._build_networks()
        policy = self.policy
        if self._squashed and isinstance(getattr(policy, "action_dist", None), DiagGaussianDistribution):
            if type(policy.action_dist) is DiagGaussianDistribution:
                policy.action_dist = SquashedDiagGaussianDistribution(policy.action_dist.action_dim)
            policy._squash_output = True
            # A policy saved on its own then refuses to load, where it would otherwise load unsquashed.
            policy.dist_kwargs = {"squash_output": True, "full_std": True, "use_expln": False}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        super().set_parameters(load_path_or_dict, exact_match, device)
        if not isinstance(load_path_or_dict, dict) and was_squashed(load_path_or_dict) != self._squashed:
            self._warn_once(
                "One of the two models has Box actions at temperature > 0, and so a tanh-squashed policy, and the "
                "other has not. The same weights will give other actions."
            )

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        if self.device.type != "cpu" and type(self.policy).__name__ == mlp_class_name:
            self._warn_once("An MlpPolicy usually trains faster on the CPU than on the GPU; try device='cpu'.")

    def _build_engine(self) -> PolicyEngine:
        return policy_engine(self.policy, self.observation_space, self.action_space, self.engine)

    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        engine = self._refresh_engine()
        allowed = self._prior.allowed(observations, masks, len(arrays_of(observations)[0]))
        return engine.family, engine.params(observations, allowed)

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if not self.use_sde or deterministic:
            return super()._choose(observations, masks, deterministic)
        engine = self._refresh_engine()
        return engine.family.to_env(engine.act(observations, masks, self._random.predict))

    def learn(
        self: SelfT,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfT:
        """Train, and return the model.

        :param total_timesteps: Steps to take, over all envs. The last rollout may overshoot.
        :param callback: SB3 callbacks.
        :param log_interval: Rollouts between two logs, or ``None`` for no logs.
        :param tb_log_name: The run's name in TensorBoard; the class's name by default.
        :param reset_num_timesteps: ``False`` continues the count, and the episodes in progress.
        :param progress_bar: Show one.
        """
        log_interval = optional(integer(1))("log_interval", log_interval)
        self._log_cycle = (0, log_interval)
        try:
            name = tb_log_name or type(self).__name__
            return self._learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        finally:
            self._log_cycle, self._collected_params, self._diagnose = None, None, True

    # Collecting.

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, with SB3's names in ``locals``. Returns ``False`` if a callback ended the run."""
        stepper = self._stepper_for(env)
        passive = is_passive(callback)
        lean = passive and rollouts.is_stock(rollout_buffer)
        self._start_rollout(env, rollout_buffer, n_rollout_steps)
        self._reset_sde(env.num_envs)
        callback.on_rollout_start()
        engine = self._refresh_engine()
        all_masks, log_priors = [], []
        # The statistics move, so only at its own step can an observation be turned back into what a prior model sees.
        prior_per_step = isinstance(self._prior, ModelPrior) and self._vec_normalize_env is not None
        n_steps = 0
        finished = False
        while not finished:
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self._reset_sde(env.num_envs)
            last_obs, last_starts = self._last_obs, self._last_episode_starts
            action_masks = self._prior.allowed(last_obs, stepper.masks(), env.num_envs)
            actions = engine.act(last_obs, action_masks, self._random.train) if lean or self.use_sde else None
            if not lean:
                obs_tensor = obs_as_tensor(last_obs, self.device)  # type: ignore[arg-type]
                actions, values, log_probs = self._act_and_evaluate(last_obs, action_masks, actions)
            if prior_per_step:
                log_priors.append(self._prior.log_density(engine.family, last_obs, action_masks, actions))  # type: ignore[arg-type]
            clipped_actions = engine.family.to_env(actions)  # type: ignore[arg-type]
            self.num_timesteps += env.num_envs
            new_obs, rewards, dones, infos = stepper.step(clipped_actions, passive)

            callback.update_locals(locals())
            if not callback.on_step():
                self._last_obs, self._last_episode_starts = new_obs, dones
                return False
            if not passive:
                engine = self._refresh_engine()
            self._update_info_buffer(infos, dones)
            n_steps += 1
            for idx in ended(dones):
                terminal_obs = infos[idx].get("terminal_observation")
                if terminal_obs is not None and infos[idx].get("TimeLimit.truncated") and self._bootstraps:
                    rewards[idx] += self.gamma * engine.values(as_batch(terminal_obs))[0]
            if lean:
                rollouts.write_step(rollout_buffer, last_obs, actions, rewards, last_starts)  # type: ignore[arg-type]
            else:
                rollout_buffer.add(last_obs, actions, rewards, last_starts, values, log_probs)  # type: ignore[arg-type]
            if action_masks is not None:
                all_masks.append(action_masks)
            self._last_obs, self._last_episode_starts = new_obs, dones
            finished = self._rollout_is_complete(rollout_buffer, dones, n_rollout_steps)

        self._masks = np.stack(all_masks) if all_masks else None
        params = self._soften(rollout_buffer, np.array(log_priors).ravel() if prior_per_step else None)
        values = th.as_tensor(engine.values(new_obs), device=self.device)[:, None]
        self._estimate_advantages(rollout_buffer, values, dones)
        self._plan_update(params if lean else None, passive)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _act_and_evaluate(
        self, observations: Observations, masks: np.ndarray | None, actions: np.ndarray | None
    ) -> tuple[np.ndarray, th.Tensor, th.Tensor]:
        """Actions, unless they are given, with the values and log-probabilities that a callback or buffer may read."""
        params, values = self._engine.evaluate(observations, masks)
        if actions is None:
            actions = self._engine.family.sample(params, self._random.train)
        log_probs = self._engine.family.log_prob(params, actions)
        return actions, th.as_tensor(values[:, None], device=self.device), th.as_tensor(log_probs, device=self.device)

    def _reset_sde(self, n_envs: int) -> None:
        if self.use_sde:
            with th.no_grad():
                self.policy.reset_noise(n_envs)

    @property
    def _bootstraps(self) -> bool:
        """Whether the critic stands in for the rewards after a time limit."""
        return True

    def _start_rollout(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> None:
        buffer.buffer_size = n_steps
        buffer.reset()

    def _rollout_is_complete(self, buffer: RolloutBuffer, dones: np.ndarray, n_steps: int) -> bool:
        return buffer.pos >= n_steps

    def _soften(self, buffer: RolloutBuffer, log_priors: np.ndarray | float | None) -> np.ndarray:
        """Fill in values and log-probabilities, add ``−τ·log(π/prior)`` to the rewards, and return the params."""
        family, shape = self._engine.family, buffer.rewards.shape
        observations = rollouts.flatten(buffer.observations)
        actions = family.from_buffer(rollouts.flatten(buffer.actions))
        masks = None if self._masks is None else rollouts.flatten(self._masks)
        params, values = self._engine.evaluate(observations, masks)
        log_probs = family.log_prob(params, actions)
        if rollouts.is_stock(buffer):
            buffer.values[:], buffer.log_probs[:] = values.reshape(shape), log_probs.reshape(shape)
        temperature = self.current_temperature
        if temperature > 0:
            if not family.parts and not self._squashed:
                self._check_combinations()
            if log_priors is None:
                log_priors = self._prior.log_density(family, observations, masks, actions)
            buffer.rewards -= temperature * (log_probs - log_priors).reshape(shape)
        self.logger.record("train/temperature", temperature)
        return params

    def _estimate_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        if not rollouts.is_stock(buffer):
            buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
            return
        values = np.concatenate([buffer.values, last_values.cpu().numpy().T])
        ends = np.concatenate([buffer.episode_starts[1:], dones[None]])
        buffer.advantages[:] = generalized_advantages(buffer.rewards, values, ends, self.gamma, self.gae_lambda)
        buffer.returns[:] = buffer.advantages + buffer.values

    def _plan_update(self, params: np.ndarray | None, passive: bool) -> None:
        """Within ``learn``, spare ``train`` what is known already, and diagnostics that no log will show."""
        if self._log_cycle is None:
            return
        iteration, interval = self._log_cycle
        self._log_cycle = iteration + 1, interval
        self._collected_params = params
        # SB3 logs an update after the rollout that follows it.
        logged = interval is not None and (iteration + 2) % interval == 0
        self._diagnose = logged or not passive or self.num_timesteps >= self._total_timesteps

    # Training.

    def _prepare_rollout(self) -> Batch:
        """Set the learning rate, and return the steps in the buffer."""
        engine = self._refresh_engine()
        self._update_learning_rate(self.policy.optimizer)
        observations, actions, *numbers = rollouts.read_steps(self.rollout_buffer)
        masks = None if self._masks is None else rollouts.per_step(self.rollout_buffer, self._masks)
        params, self._collected_params = self._collected_params, None
        if params is None:
            params = engine.params(observations, masks)
        rollout = Batch(observations, engine.family.from_buffer(actions), masks, params, *numbers)
        self._check_scale(rollout.returns)
        return rollout

    def _compare(self, rollout: Batch) -> tuple[float, np.ndarray]:
        """The present policy against the one that collected the rollout: the mean KL(old‖new), and each log ρ."""
        family, params = self._engine.family, self._engine.params(rollout.observations, rollout.masks)
        old, params = rollout.old_params.astype(np.float64), params.astype(np.float64)
        log_ratios = family.log_prob(params, rollout.actions) - family.log_prob(old, rollout.actions)
        return float(family.kl(old, params).mean()), log_ratios

    def _mean_entropy(self, rollout: Batch) -> float:
        """The entropy of the policy that collected the rollout. A squashed one's is estimated from the actions."""
        family = self._engine.family
        if isinstance(family, Gaussian) and family.squashed:
            log_densities = family.log_prob(rollout.old_params, rollout.actions)
            return -float((log_densities - log_tanh_slope(rollout.actions).sum(axis=1)).mean())
        return float(family.entropy(rollout.old_params).mean())

    def _log_update(
        self, rollout: Batch, losses: Sequence[Losses], comparison: tuple[float, np.ndarray] | None = None
    ) -> None:
        record = self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if not self._diagnose:
            return
        kl, log_ratios = comparison or self._compare(rollout)
        weights = np.exp(log_ratios - log_ratios.max())
        effective = float(weights.sum() ** 2 / weights.dot(weights))
        record("train/kl", kl)
        record("train/entropy", self._mean_entropy(rollout))
        record("train/effective_sample_size", effective)
        record("train/effective_sample_fraction", effective / rollout.size)
        record("train/explained_variance", explained_variance(rollout.old_values, rollout.returns))
        if losses:
            policy_loss, value_loss = np.mean(losses, axis=0).tolist()
            record("train/policy_loss", policy_loss)
            record("train/value_loss", value_loss)
        if isinstance(self._engine.family, Gaussian):
            record("train/std", float(np.exp(self._engine.family.split(rollout.old_params)[1]).mean()))


def with_rms_prop(policy_kwargs: dict[str, Any], eps: float) -> dict[str, Any]:
    """A2C's ``use_rms_prop=True``. An optimizer named in ``policy_kwargs`` wins."""
    if "optimizer_class" in policy_kwargs:
        return policy_kwargs
    return {**policy_kwargs, "optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": eps}}
