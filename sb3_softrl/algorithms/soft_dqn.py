"""Soft Q-learning for Discrete actions."""

from collections import deque
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_softrl.base.queries import ExplicitPolicyAlgorithm
from sb3_softrl.base.replay_algorithm import SoftOffPolicyAlgorithm
from sb3_softrl.common.observations import Observations, arrays_of, select_rows
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.engines.interface import QEngine
from sb3_softrl.engines.selection import q_engine
from sb3_softrl.estimators.returns import tree_backup
from sb3_softrl.estimators.soft_maximum import soft_maximum, soft_policy
from sb3_softrl.experience import replay
from sb3_softrl.objectives.coefficients import steer
from sb3_softrl.policies.distributions import FORBIDDEN, Family, discrete_family
from sb3_softrl.policies.priors import PriorArgument

__all__ = ["SoftDQN"]

# The change in log τ per step of the env, when the entropy is off by its whole range.
_ENTROPY_GAIN = 0.005
# The targets of several gradient steps are computed together, up to about this many numbers of input.
_TARGET_BLOCK = 2**15
# The entropy is measured over at most this many steps.
_RECENT_STEPS = 2048
# A longer pause between updates changes τ no more than this many steps do.
_STEERED_STEPS = 128


class SoftDQN(ExplicitPolicyAlgorithm[QEngine], SoftOffPolicyAlgorithm[QEngine]):
    """Regresses Q on ``r + γ·V(s')`` with ``V = τ·log Σₐ prior·exp(Q/τ)``, and acts by ``π = prior·exp((Q − V)/τ)``.

    It takes the arguments of SB3's DQN, and these. ε is 0 unless ``exploration_final_eps`` is given; it then starts
    at 1 by default. ``n_steps > 1`` is a tree backup.

    :param learning_rate: By default it falls in a line from 2e-3 to a twentieth of that, over at least 100,000 steps.
    :param target_entropy: Adapt τ, from ``temperature`` on, so that the policy has this entropy, in nats.
    :param munchausen: α, the weight of the log-policy that Munchausen DQN adds to the reward. 0 turns it off.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector of probabilities, or a trained model.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces = (spaces.Discrete,)
    _default_rate = 2e-3

    policy: DQNPolicy
    action_space: spaces.Discrete

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        learning_rate: Schedulable | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 64,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 32,
        gradient_steps: int = 16,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 500,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float = 0.0,
        max_grad_norm: float = 10.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        temperature: Schedulable = 0.3,
        target_entropy: float | None = None,
        munchausen: float = 0.0,
        prior: PriorArgument = None,
        engine: str = "auto",
    ) -> None:
        if exploration_initial_eps is None:
            exploration_initial_eps = 1.0 if exploration_final_eps else 0.0
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            temperature=temperature,
            target_entropy=target_entropy,
            prior=prior,
            engine=engine,
        )
        self.target_update_interval = target_update_interval
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_grad_norm = max_grad_norm
        self.munchausen = munchausen
        self.exploration_rate = 0.0
        self._n_calls = 0
        # The Q-values and log prior of the states last acted in, whose entropy is logged and steers τ.
        self._recent: deque[tuple[np.ndarray, np.ndarray | None]] = deque(maxlen=_RECENT_STEPS)
        self._unsteered_steps = self._unlogged_steps = 0
        if _init_setup_model:
            self._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_family", "_recent", "_unsteered_steps", "_unlogged_steps"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.n_steps > 1 and self.replay_buffer_class not in (None, ReplayBuffer, DictReplayBuffer):
            raise ValueError(
                f"n_steps={self.n_steps} reads consecutive steps from SB3's plain buffers, so it cannot be used with "
                f"replay_buffer_class={self.replay_buffer_class}"
            )

    def _build_networks(self) -> None:
        if self.n_envs > self.target_update_interval:
            self._warn_once(
                f"The number of environments used is greater than target_update_interval ({self.n_envs} against "
                f"{self.target_update_interval}), so the target network is updated every {self.n_envs} steps."
            )
        self._family = discrete_family(self.action_space)
        # SB3 would pick its n-step buffer, whose plain sum of rewards has another fixed point.
        n_steps, kwargs = self.n_steps, self.replay_buffer_kwargs
        # It also refuses to mark time limits in a compact buffer, which loses their final observations.
        # Here they are marked, and left out of the loss.
        compact = self.optimize_memory_usage and self.replay_buffer_class in (None, ReplayBuffer)
        self.n_steps = 1
        if compact:
            self.replay_buffer_kwargs = {**kwargs, "handle_timeout_termination": False}
        try:
            super()._build_networks()
        finally:
            self.n_steps, self.replay_buffer_kwargs = n_steps, kwargs
        if compact and self.replay_buffer is not None:
            self.replay_buffer.handle_timeout_termination = kwargs.get("handle_timeout_termination", True)

    def _build_engine(self) -> QEngine:
        return q_engine(self.policy, self.observation_space, self.engine)

    @property
    def q_net(self) -> QNetwork:
        """The Q-network."""
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        """The target network."""
        return self.policy.q_net_target

    @property
    def _network_temperature(self) -> float:
        """Munchausen's term multiplies the advantages by 1/(1 − α), so the same factor in τ restores the policy."""
        return self.current_temperature / (1 - self.munchausen)

    # Learning.

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` steps on the squared error between Q and its soft targets."""
        engine, buffer = self._refresh_engine(), self.replay_buffer
        if buffer is None or buffer.size() == 0:
            raise ValueError("The replay buffer is empty: call learn() or load_replay_buffer() before train()")
        if self.n_steps > 1 and not replay.is_stock(buffer):
            raise ValueError(f"n_steps={self.n_steps} cannot read consecutive steps from a {type(buffer).__name__}")
        self._update_learning_rate(self.policy.optimizer)
        # The target network stands still meanwhile, so one pass through it serves a block of steps.
        block = 1
        if gradient_steps > 1 and replay.is_stock(buffer):
            row_size = sum(array[0, 0].size for array in arrays_of(buffer.observations))
            block = max(1, _TARGET_BLOCK // (batch_size * self.n_steps * row_size))
        loss = 0.0
        for done in range(0, gradient_steps, block):
            size = batch_size * min(block, gradient_steps - done)
            data = replay.sample(buffer, size, self.n_steps, self.gamma, self._vec_normalize_env, self._random.train)
            targets = self._targets(data, size)
            self._check_scale(targets)
            for start in range(0, size, batch_size):
                rows = slice(start, start + batch_size)
                observations = select_rows(data.observations, rows)
                included = None if data.included is None else data.included[rows]
                loss += engine.regress(observations, data.actions[rows], targets[rows], included, self.max_grad_norm)
        self._n_updates += gradient_steps
        if self.target_entropy is not None and self._unsteered_steps:
            error = (self.target_entropy - self._entropy(self._unsteered_steps)) / np.log(self.action_space.n)
            change = _ENTROPY_GAIN * error * min(self._unsteered_steps, _STEERED_STEPS)
            self._adapted_temperature = steer(self.current_temperature, change)
        self._unsteered_steps = 0
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", loss / max(gradient_steps, 1))

    def _targets(self, data: replay.Transitions, size: int) -> np.ndarray:
        """``y = r + γ·V(s')``, or its tree backup, all from the target network."""
        temperature = self._network_temperature
        q = self._engine.q_values(data.next_observations, target=True)
        log_prior = self._prior.log_probs(data.next_observations, data.next_masks)
        values = soft_maximum(q, temperature, log_prior)
        rewards = data.rewards
        if data.follows is None and not self.munchausen:
            return (rewards + data.discounts * values).astype(np.float32, copy=False)
        # Row i of `q` is the state in which the action of row i + size was taken.
        later = np.arange(len(q) - size), data.actions[size:]
        if self.munchausen:
            first_q = self._engine.q_values(data.observations, target=True)
            first_values = soft_maximum(first_q, temperature, self._prior.log_probs(data.observations, data.masks))
            # τ·log(π/prior) is the advantage. Under a prior it can be positive, so it is clipped from below only.
            advantages = [first_q[np.arange(size), data.actions[:size]] - first_values, q[later] - values[later[0]]]
            rewards = rewards + self.munchausen * np.maximum(np.concatenate(advantages), -1)
        if data.follows is None:
            return (rewards + data.discounts * values).astype(np.float32, copy=False)
        probabilities = soft_policy(q, temperature, log_prior)[later] * data.follows
        by_step = (array.reshape(-1, size) for array in (rewards, data.discounts, values, q[later], probabilities))
        return tree_backup(*by_step).astype(np.float32, copy=False)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._engine.update_target(self.tau)
        elapsed, fraction = 1 - self._current_progress_remaining, self.exploration_fraction
        ahead = 1 - elapsed / fraction if elapsed < fraction else 0.0
        self.exploration_rate = ahead * self.exploration_initial_eps + (1 - ahead) * self.exploration_final_eps

    def _entropy(self, n_steps: int) -> float:
        """The policy's mean entropy over the last steps."""
        recent = list(islice(reversed(self._recent), n_steps))
        q = np.concatenate([values for values, _ in recent])
        log_prior = None
        if recent[0][1] is not None:
            log_prior = np.concatenate([np.zeros_like(one) + (0 if log is None else log) for one, log in recent])
        return float(self._family.entropy(self._logits(q, log_prior)).mean())

    def dump_logs(self) -> None:
        """Write the logs."""
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self.logger.record("train/temperature", self.current_temperature)
        if self._unlogged_steps:
            self.logger.record("train/entropy", self._entropy(self._unlogged_steps))
        self._unlogged_steps = 0
        super().dump_logs()

    # Acting.

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        log_prior = self._prior.log_probs(self._last_obs, self._last_masks)
        rng = self._random.train
        if self.num_timesteps < learning_starts:
            actions = self._any_allowed(log_prior, n_envs, rng)
        else:
            q = self._engine.q_values(self._last_obs)
            self._recent.append((q, log_prior))
            self._unsteered_steps += 1
            self._unlogged_steps += 1
            actions = self._explore(q, log_prior, rng)
        return self._family.to_env(actions), actions

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if deterministic:
            return super()._choose(observations, masks, deterministic)
        q, log_prior = self._refresh_engine().q_values(observations), self._prior.log_probs(observations, masks)
        return self._family.to_env(self._explore(q, log_prior, self._random.predict))

    def _explore(self, q: np.ndarray, log_prior: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Sample π, or with probability ε any allowed action."""
        temperature = self._network_temperature
        if temperature > 0:  # The largest of Q/τ + log prior + Gumbel noise is a sample of π.
            noise = rng.gumbel(scale=temperature, size=q.shape)
            actions = (q + noise if log_prior is None else q + noise + temperature * log_prior).argmax(axis=1)
        else:
            actions = self._family.sample(self._logits(q, log_prior), rng)
        if self.exploration_rate > 0:
            draws = rng.random(len(q))
            if min(draws.tolist()) < self.exploration_rate:
                actions = np.where(draws < self.exploration_rate, self._any_allowed(log_prior, len(q), rng), actions)
        return actions

    def _any_allowed(self, log_prior: np.ndarray | None, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        draws = rng.random((n_rows, self.action_space.n))
        return (draws if log_prior is None else np.where(log_prior > -np.inf, draws, -1)).argmax(axis=1)

    def _logits(self, q: np.ndarray, log_prior: np.ndarray | None) -> np.ndarray:
        """``log π`` up to a constant."""
        temperature = self._network_temperature
        if log_prior is not None:
            q = np.where(log_prior > -np.inf, q, -np.inf)
        gaps = q - q.max(axis=1, keepdims=True)
        logits = gaps / np.float64(temperature) if temperature > 0 else np.where(gaps == 0, 0.0, -np.inf)
        return np.maximum(logits if log_prior is None else logits + log_prior, FORBIDDEN).astype(np.float32)

    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        q = self._refresh_engine().q_values(observations)
        return self._family, self._logits(q, self._prior.log_probs(observations, masks))

    def q_values(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """Q(observation, ·): (n_actions,), or (n, n_actions) for a batch. A masked action has ``-inf``."""
        observations, masks, batched = self._read_query(observation, action_masks)
        q = self._refresh_engine().q_values(observations)
        q = q if masks is None else np.where(masks, q, -np.inf)
        return q if batched else q[0]

    def soft_value(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """``V = τ·log Σₐ prior·exp(Q/τ)``: a scalar, or (n,) for a batch."""
        observations, masks, batched = self._read_query(observation, action_masks)
        q = self._refresh_engine().q_values(observations)
        values = soft_maximum(q, self._network_temperature, self._prior.log_probs(observations, masks))
        return values if batched else values[0]
