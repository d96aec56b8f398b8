"""The Monte Carlo policy gradient (Williams 1992)."""

from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm, with_rms_prop
from sb3_softrl.common.observations import map_arrays
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.engines.interface import Surrogate
from sb3_softrl.estimators.returns import discounted_sums, other_episode_means
from sb3_softrl.experience import rollout_buffers as rollouts
from sb3_softrl.experience.stepping import check_finite, checked_statistics
from sb3_softrl.policies.priors import PriorArgument

__all__ = ["REINFORCE"]


class EndlessEpisodeError(ValueError, RuntimeError):
    """An episode has outlasted ``max_episode_steps``."""


class REINFORCE(SoftOnPolicyAlgorithm):
    """Follows ``Σₙ Σₜ (Gₜ − bₜ)·∇log π(aₜ|sₜ)`` over whole episodes of the current policy.

    It takes the arguments of SB3's A2C, except ``gae_lambda``, and these. An env that has made ``n_steps`` steps
    finishes its episode before the update.

    :param learning_rate: By default it falls in a line from 5e-3 to a twentieth of that, over at least 100,000 steps.
    :param baseline: ``"value"`` for a learned V(s), ``"mean"`` for the mean return of other episodes, or ``"none"``.
    :param returns: ``"to_go"`` for the discounted rewards from each step on, ``"episode"`` for the episode's total.
    :param n_critic_updates: Further steps for V(s) alone after each update, so that it keeps up with the policy.
    :param max_episode_steps: A longer episode stops the run with an error, before it can use up the memory.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector of probabilities, or a trained model.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    """

    _default_rate = 5e-3

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: Schedulable | None = None,
        n_steps: int = 400,
        gamma: float = 0.99,
        ent_coef: Schedulable = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        baseline: str = "value",
        returns: str = "to_go",
        n_critic_updates: int = 10,
        max_episode_steps: int = 30_000,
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
            gae_lambda=1.0,
        )
        self.rms_prop_eps = rms_prop_eps
        self.use_rms_prop = use_rms_prop
        self.normalize_advantage = normalize_advantage
        self.baseline = baseline
        self.returns = returns
        self.n_critic_updates = n_critic_updates
        self.max_episode_steps = max_episode_steps
        # For each env, the steps at which the episodes of this rollout begin; the last entry begins none yet.
        self._boundaries: list[list[int]] = []
        if use_rms_prop:
            self.policy_kwargs = with_rms_prop(self.policy_kwargs, rms_prop_eps)
        if _init_setup_model:
            self._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_boundaries"]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.baseline == "value" and self.returns == "episode":
            raise ValueError(
                "baseline='value' predicts the rewards to go, so it does not fit returns='episode'; "
                "use baseline='mean' or 'none'"
            )

    def train(self) -> None:
        """Take one gradient step on the collected episodes."""
        rollout = self._prepare_rollout()
        if self.n_envs > 1:
            used = np.arange(self.rollout_buffer.buffer_size)[:, None] < [ends[-1] for ends in self._boundaries]
            rollout = rollout.rows(rollouts.per_step(self.rollout_buffer, used).reshape(-1))
        objective = Surrogate(
            entropy_weight=self._now("ent_coef"),
            value_weight=self.vf_coef if self.baseline == "value" else 0.0,
            # The number of steps or episodes depends on the actions: dividing by it would bias the gradient.
            divisor=self.n_steps * self.n_envs,
            max_grad_norm=self.max_grad_norm,
        )
        loss = self._engine.descend(objective, rollout.normalized() if self.normalize_advantage else rollout)
        for _ in range(self.n_critic_updates if objective.value_weight else 0):
            self._engine.fit_values(rollout)
        self._n_updates += 1
        self._log_update(rollout, [loss] if loss else [])

    def _estimate_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Write ``Gₜ`` and ``Gₜ − bₜ`` into the buffer."""
        episodes = [[np.s_[a:b, env] for a, b in pairwise(ends)] for env, ends in enumerate(self._boundaries)]
        if self.returns == "to_go":
            ends = np.concatenate([buffer.episode_starts[1:], dones[None]])
            buffer.returns[:] = discounted_sums(buffer.rewards, np.where(ends, 0.0, self.gamma))
        else:
            for steps in chain(*episodes):
                buffer.returns[steps] = buffer.rewards[steps].sum(dtype=np.float64)
        buffer.advantages[:] = buffer.returns
        if self.baseline == "value":
            buffer.advantages -= buffer.values
        elif self.baseline == "mean":
            # An episode's total is one number, where its rewards to go are one per step.
            length = None if self.returns == "to_go" else 1
            means = other_episode_means([[buffer.returns[steps][:length] for steps in own] for own in episodes])
            for steps, mean in zip(chain(*episodes), chain(*means), strict=True):
                buffer.advantages[steps] -= mean

    # Collecting whole episodes.

    @property
    def _bootstraps(self) -> bool:
        return self.baseline == "value"

    def _start_rollout(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> None:
        super()._start_rollout(env, buffer, n_steps)
        self._boundaries = [[0] for _ in range(env.num_envs)]
        if not np.all(self._last_episode_starts):
            with checked_statistics(self._vec_normalize_env):
                self._last_obs = map_arrays(np.array, env.reset())
            self._last_episode_starts = np.ones(env.num_envs, dtype=bool)
            check_finite("observation", self._last_obs)

    def _rollout_is_complete(self, buffer: RolloutBuffer, dones: np.ndarray, n_steps: int) -> bool:
        # Every episode that begins within n_steps is kept whole. Dropping unfinished ones would favour short ones.
        fewest = 2 if self.baseline == "mean" and len(dones) == 1 else 1
        complete = True
        for env, (ends, done) in enumerate(zip(self._boundaries, dones.tolist(), strict=True)):
            if ends[-1] >= n_steps and len(ends) > fewest:
                continue
            if done:
                ends.append(buffer.pos)
            elif buffer.pos - ends[-1] >= self.max_episode_steps:
                raise EndlessEpisodeError(
                    f"An episode of env {env} has not ended after max_episode_steps={self.max_episode_steps}. "
                    "REINFORCE needs whole episodes: wrap the env in gymnasium.wrappers.TimeLimit, "
                    "or raise max_episode_steps."
                )
            complete = complete and ends[-1] >= n_steps and len(ends) > fewest
        if complete or buffer.full:
            rollouts.resize(buffer, buffer.pos if complete else 2 * buffer.pos)
        return complete
