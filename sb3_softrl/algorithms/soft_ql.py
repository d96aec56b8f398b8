"""Soft Q-learning for Box actions."""

import copy
import math
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_softrl.agent import particles
from sb3_softrl.agent.distributions import Gaussian
from sb3_softrl.agent.mixture_policy import MixtureCnnPolicy, MixtureMultiInputPolicy, MixturePolicy
from sb3_softrl.base import SoftOffPolicyAlgorithm
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.symptoms import Exploration
from sb3_softrl.common.arguments import integer
from sb3_softrl.common.observations import Observations, arrays_of
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.data.stepping import check_finite
from sb3_softrl.engines.autograd.networks import AutogradEngine
from sb3_softrl.estimators.importance import effective_sample_size

__all__ = ["SoftQL"]


def _no_ent_coef(name: str, value: Any) -> None:
    if value is not None:
        raise ValueError(
            f"SoftQL takes no {name}, got {value!r}. What SAC calls {name} is its temperature: "
            "pass temperature= a number or a schedule."
        )


def _one_step(name: str, value: Any) -> int:
    if integer(1)(name, value) != 1:
        raise ValueError(
            f"{name} must be 1 for SoftQL, got {value!r}: a plain sum of rewards leaves out the entropy of the steps "
            "between, so it has another fixed point"
        )
    return 1


def _autograd_only(name: str, value: Any) -> Any:
    if value == "numpy":
        raise ValueError(
            f"{name}='numpy' cannot be used: the fast engine has neither a critic of Box actions nor a mixture "
            f"proposal, which SoftQL needs. Use {name}='auto'."
        )
    return SoftOffPolicyAlgorithm._rules["engine"](name, value)


class SoftQL(SoftOffPolicyAlgorithm):
    """Regresses Q on ``r + γ·V(s')`` with ``V = τ·log ∫ exp(Q/τ) da``, and acts by ``π = exp((Q − V)/τ)``.

    The integral is over actions rescaled to [−1, 1]ᵈ. A learned mixture proposes actions; their importance weights
    estimate V, pick the action to take, and train the mixture. So π can have several modes.

    It takes the arguments of SB3's SAC, less gSDE's and ``target_entropy``, and these. ``ent_coef`` and
    ``n_steps > 1`` are errors.

    :param temperature: τ: the reward becomes ``r − τ·log π``. A number, a schedule or ``"lin_0.1"``.
    :param n_particles: The actions drawn in each state, to estimate V and to act.
    :param engine: ``"auto"`` or ``"autograd"``, which are the same here.
    :param autoscale: Train in standardised coordinates if the env's units are too large or small for a network.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MixturePolicy,
        "CnnPolicy": MixtureCnnPolicy,
        "MultiInputPolicy": MixtureMultiInputPolicy,
    }
    _action_spaces = (spaces.Box,)
    # One particle would always have all the weight, so the policy would never depend on Q.
    _rules = SoftOffPolicyAlgorithm._rules | {
        "n_particles": integer(2),
        "ent_coef": _no_ent_coef,
        "n_steps": _one_step,
        "engine": _autograd_only,
    }
    _calls_loss = False

    policy: MixturePolicy
    action_space: spaces.Box
    _engine: Any
    _family: Gaussian
    _last_entropy: float | None = None

    def __init__(
        self,
        policy: str | type[MixturePolicy],
        env: EnvArgument,
        learning_rate: Schedulable = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 64,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: None = None,
        target_update_interval: int = 1,
        *,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        temperature: Schedulable = 0.1,
        n_particles: int = 16,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        self.action_noise = copy.deepcopy(action_noise)  # Noise can have a state, which two models must not share.
        self.n_steps = n_steps
        self.ent_coef = ent_coef
        self.n_particles = n_particles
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
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            temperature=temperature,
            engine=engine,
            autoscale=autoscale,
            target_update_interval=target_update_interval,
            max_grad_norm=math.inf,
            _init_setup_model=_init_setup_model,
        )

    def _check_combinations(self) -> None:
        super()._check_combinations()
        for name in ("temperature", "n_particles"):
            if name in self.policy_kwargs:
                raise ValueError(f"Pass {name}={self.policy_kwargs[name]!r} to SoftQL itself, not in policy_kwargs")
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise):
            if noise.n_envs != self.n_envs:  # `learn` will make a copy for each env.
                self.action_noise = noise.base_noise
            noise = noise.base_noise
        if noise is None:
            return
        if not isinstance(noise, ActionNoise):
            raise TypeError(f"action_noise must be one of SB3's ActionNoise objects or None, got {noise!r}")
        with preserved_globals(self.device):
            shape = np.shape(copy.deepcopy(noise)())
        if np.prod(shape) not in (1, np.prod(self.action_space.shape)):
            raise ValueError(f"action_noise must have the actions' shape {self.action_space.shape}, got {shape}")

    def _size_limits(self) -> dict[str, int]:
        return {**super()._size_limits(), "n_particles": 10**5}

    def _build_engine(self) -> Any:
        if not isinstance(self.policy, MixturePolicy):
            raise TypeError(f"policy must be a policy's name or a subclass of MixturePolicy, got {type(self.policy)}")
        self._family = Gaussian(self.action_space, squashed=True)
        self._inform_policy()
        return AutogradEngine(self.policy, self.observation_space)

    def _run_networks(self, observations: Any) -> Any:
        features = self.policy.critic.features(observations)
        actions = features.new_zeros(len(features), self.policy.action_dim)
        return self.policy.critic(features, actions), self.policy.propose(observations)

    def _value_networks(self) -> list[th.nn.Module]:
        return list(self.policy.critic.q_networks)

    def _take_assignments(self, changed: set[str]) -> None:
        super()._take_assignments(changed)
        self._inform_policy()

    def _inform_policy(self) -> None:
        """Let ``model.policy`` act on its own as the model does."""
        self.policy.temperature, self.policy.n_particles = self.current_temperature, self.n_particles

    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> NoReturn:
        raise TypeError("SoftQL's policy has no closed form; use predict(), q_values() and soft_value()")

    # Learning.

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` steps that move Q toward its soft targets, and the proposal toward π."""
        buffer = self._begin_update()
        self._inform_policy()
        gradient_steps, batch_size = integer(1)("gradient_steps", gradient_steps), integer(1)("batch_size", batch_size)
        policy, rng, temperature = self.policy, self._random.train, self.current_temperature
        losses = np.zeros(2)
        with self._random.installed():
            for _ in range(gradient_steps):
                data = replay.sample(buffer, batch_size, 1, self.gamma, self._vec_normalize_env, None)
                # y = r + γ·V(s'), with V = τ·log mean(exp(Q_target/τ)/q) over particles from the proposal q.
                later = particles.draw(policy, self._inputs(data.next_observations), self.n_particles, rng, target=True)
                targets = (data.rewards + data.discounts * later.value(temperature)).astype(np.float32)
                drawn = particles.draw(policy, self._inputs(data.observations), self.n_particles, rng)
                losses += self._fit(data, targets, drawn.actions, drawn.weights(temperature))
                self._n_updates += 1
                if self._n_updates % self.target_update_interval == 0:
                    self._update_target(self.tau)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", losses[0] / gradient_steps)
        self.logger.record("train/proposal_loss", losses[1] / gradient_steps)
        self.logger.record("train/temperature", temperature)
        self._last_entropy = float(drawn.entropy(temperature).mean())
        self.logger.record("train/entropy", self._last_entropy)
        self.logger.record("train/effective_sample_size", effective_sample_size(drawn.weights(temperature)).mean())

    def _fit(
        self, data: replay.Transitions, targets: np.ndarray, drawn: np.ndarray, weights: np.ndarray
    ) -> tuple[float, float]:
        """Take one step on the critics' ``(Q(s, a) − y)²`` and the proposal's ``−Σ weight·log q(particle)``.

        The second is KL(π‖q) up to a constant, so q learns to cover every mode. It is one step of one optimizer, so a
        bad number in either loss leaves both networks as they were.
        """
        critic, tensor = self.policy.critic, self._engine.tensor
        inputs = self._engine.inputs(data.observations, training=True)
        features = critic.features(inputs)
        errors = (critic(features, tensor(data.actions)) - tensor(targets)).square()
        critic_loss = (errors if data.weights is None else tensor(data.weights) * errors).mean()
        proposal, penalty = self.policy.propose(inputs, features)
        # Weights too small to matter would become denormal numbers, which slow every later operation.
        weights = np.where(weights < 1e-8, 0, weights / len(weights)).astype(np.float32)
        proposal_loss = -(tensor(weights) * proposal.log_prob(tensor(drawn))).sum()
        self._engine.step(critic_loss + proposal_loss + penalty, self.max_grad_norm)
        return critic_loss.item(), proposal_loss.item()

    def _exploration(self) -> Exploration | None:
        return None if self._last_entropy is None else Exploration(self.current_temperature * self._last_entropy, None)

    def _update_target(self, rate: float) -> None:
        self._engine.follow(self.policy.critic, self.policy.critic_target, rate)

    def _on_step(self) -> None:
        """As in SAC, the target critics follow the gradient steps, not the env's."""

    def _inputs(self, observations: Observations) -> Any:
        return self._engine.inputs(observations, training=False)

    # Acting.

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts:
            actions = self._random.train.uniform(-1, 1, (n_envs, self.policy.action_dim))
        else:
            actions = self._draw(self._last_obs, self._random.train)
        if action_noise is not None:
            noise = np.reshape(action_noise(), (n_envs, -1))
            check_finite("action noise", noise)
            actions = np.clip(actions + noise, -1, 1)
        return self._family.rescaled(actions.astype(np.float64)), actions

    def _draw(self, observations: Observations, rng: np.random.Generator) -> np.ndarray:
        """Sample π: draw particles, and keep one of them by its weight."""
        drawn = particles.draw(self.policy, self._inputs(observations), self.n_particles, rng)
        return drawn.resample(self.current_temperature, rng)

    def predict(  # type: ignore[override]
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for an observation, or for each of a batch.

        :param observation: As the env gives it.
        :param state: Returned unchanged; it is there for SB3's recurrent policies.
        :param episode_start: Unused, for the same reason.
        :param deterministic: Take one of the policy's modes, the highest that a local search finds, not a sample.
        :return: The action, and ``state``.
        """
        observations, _, batched = self._read_query(observation)
        self._refresh()
        if deterministic:
            chosen = particles.mode(self.policy, self._inputs(observations))
        else:
            chosen = self._draw(observations, self._random.predict)
        actions = self._family.rescaled(chosen.astype(np.float64))
        return (actions if batched else actions.squeeze(axis=0)), state

    def q_values(self, observation: Any, actions: ArrayLike) -> np.ndarray:  # type: ignore[override]
        """Q(observation, action), the lowest of the critics.

        :param observation: One, or a batch of n.
        :param actions: In the env's units. For one observation: an action, or any array of actions. For a batch: the
            same for each observation, along a first axis of n.
        :return: A value for each action, in the shape of ``actions`` less the shape of one.
        """
        observations, _, batched = self._read_query(observation)
        self._refresh()
        space, size = self.action_space, len(arrays_of(observations)[0])
        given = np.asarray(actions, dtype=np.float64)
        leading = given.shape[: max(given.ndim - len(space.shape), 0)]
        if given.shape != leading + space.shape or given.size == 0 or (batched and leading[:1] != (size,)):
            expected = ", ".join(map(str, [*([size] if batched else []), "...", *space.shape]))
            raise ValueError(f"actions must have the shape ({expected}), got {given.shape}")
        low, high = space.low.astype(np.float64) / 2, space.high.astype(np.float64) / 2
        scaled = (given - (low + high)) / np.where(high > low, high - low, 1)
        outside = ~(np.abs(scaled) <= 1 + 1e-4)
        if outside.any():
            raise ValueError(f"actions must lie in {space}, got {given[outside][0]}")
        flat = scaled.reshape(size, -1, self.policy.action_dim).astype(np.float32)
        return particles.q_values(self.policy, self._inputs(observations), flat).reshape(leading)[()]

    def soft_value(self, observation: Any, *, n_particles: int = 1024) -> np.ndarray:  # type: ignore[override]
        """``V = τ·log ∫ exp(Q/τ) da`` over [−1, 1]ᵈ: a scalar, or (n,) for a batch.

        :param observation: One, or a batch of n.
        :param n_particles: The size of the importance sample. It is not random, so equal calls give equal results.
        """
        observations, _, batched = self._read_query(observation)
        self._refresh()
        drawn = particles.draw(self.policy, self._inputs(observations), integer(1)("n_particles", n_particles), None)
        values = drawn.value(self.current_temperature)
        return values if batched else values[0]
