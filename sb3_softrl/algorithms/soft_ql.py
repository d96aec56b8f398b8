"""Soft Q-learning for Box actions."""

import math
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.mixture_policy import MixtureCnnPolicy, MixtureMultiInputPolicy, MixturePolicy
from sb3_softrl.agent.particles import Particles
from sb3_softrl.base.continuous import KL, ContinuousAlgorithm
from sb3_softrl.base.model import EnvArgument, given
from sb3_softrl.common.arguments import integer, is_auto
from sb3_softrl.common.arrays import as_numpy
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.estimators.importance import effective_sample_size

__all__ = ["SoftQL"]

# The weight of the squared distance by which the proposal's outputs overshoot their bounds.
_OVERSHOOT_WEIGHT = 0.1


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


class SoftQL(ContinuousAlgorithm):
    """Regresses Q on ``r + γ·V(s')`` with ``V = τ·log ∫ exp(Q/τ) da``, and acts by ``π = exp((Q − V)/τ)``.

    The integral is over actions rescaled to [−1, 1]ᵈ. A learned mixture proposes actions; their importance weights
    estimate V, pick the action to take, and train the mixture. So π can have several modes.

    It takes the arguments of SB3's SAC, less gSDE's and ``target_entropy``, and these. ``ent_coef`` and
    ``n_steps > 1`` are errors.

    :param temperature: τ: the reward becomes ``r − τ·log π``. A number, a schedule or ``"lin_0.1"``.
        ``"auto"`` is for return alone: τ keeps π at a fixed KL from the uniform policy, which is then the prior.
    :param n_particles: The actions drawn in each state, to estimate V and to act.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MixturePolicy,
        "CnnPolicy": MixtureCnnPolicy,
        "MultiInputPolicy": MixtureMultiInputPolicy,
    }
    # One particle would always have all the weight, so the policy would never depend on Q.
    _rules = ContinuousAlgorithm._rules | {
        "n_particles": integer(2),
        "ent_coef": _no_ent_coef,
        "n_steps": _one_step,
    }
    _calls_loss, _default_rate = False, 2e-3

    policy: MixturePolicy
    n_particles: int
    _agent: MixtureAgent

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
        temperature: Schedulable = "auto",
        n_particles: int = 16,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        super().__init__(**given(locals()))
        if _init_setup_model:
            self._setup_model()

    def _check_combinations(self) -> None:
        super()._check_combinations()
        for name in ("temperature", "n_particles"):
            if name in self.policy_kwargs:
                raise ValueError(f"Pass {name}={self.policy_kwargs[name]!r} to SoftQL itself, not in policy_kwargs")

    def _size_limits(self) -> dict[str, int]:
        return {**super()._size_limits(), "n_particles": 10**5}

    def _build_agent(self, policy: Any) -> MixtureAgent:
        if not isinstance(policy, MixturePolicy):
            raise TypeError(f"policy must be a policy's name or a subclass of MixturePolicy, got {type(policy)}")
        return MixtureAgent(policy, self.observation_space, self.action_space)

    def _inform_agent(self) -> None:
        """The policy holds them, so that it acts on its own as the model does."""
        vars(self.policy).update(temperature=self.current_temperature, n_particles=self.n_particles)

    # Learning.

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` steps that move Q toward its soft targets, and the proposal toward π."""
        buffer = self._begin_update()
        gradient_steps, batch_size = integer(1)("gradient_steps", gradient_steps), integer(1)("batch_size", batch_size)
        self._start_temperature()
        agent, rng, losses = self._agent, self._random.train, np.zeros(2)
        with self._random.installed():
            for _ in range(gradient_steps):
                temperature = self.current_temperature
                data = self._read(replay.draw_rows(buffer, batch_size, rng))
                # y = r + γ·V(s'), with V = τ·log mean(exp(Q_target/τ)/q) over particles from the proposal q.
                later = agent.draw(data.next_observations, self.n_particles, rng, target=True)
                targets = (data.rewards + data.discounts * self._values(later)).astype(np.float32)
                drawn = agent.draw(data.observations, self.n_particles, rng)
                weights = drawn.weights(temperature)
                losses += self._fit(data, targets, drawn.actions, weights)
                self._last_entropy = float(drawn.entropy(weights).mean())
                if is_auto(self.temperature):
                    self._steer_to_kl(agent.family.size * math.log(2) - self._last_entropy, KL)
                self._n_updates += 1
                if self._n_updates % self.target_update_interval == 0:
                    self._engine.update_targets(self.tau)
        self._inform_agent()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", losses[0] / gradient_steps)
        self.logger.record("train/proposal_loss", losses[1] / gradient_steps)
        self.logger.record("train/temperature", temperature)
        self.logger.record("train/entropy", self._last_entropy)
        self.logger.record("train/effective_sample_size", effective_sample_size(weights).mean())

    def _values(self, drawn: Particles) -> np.ndarray:
        """With ``"auto"`` the integral is a mean, so that a longer episode earns no bonus."""
        temperature, log_volume = self.current_temperature, self._agent.family.size * math.log(2)
        return drawn.value(temperature) - temperature * log_volume * is_auto(self.temperature)

    def _fit(
        self, data: replay.Transitions, targets: np.ndarray, drawn: np.ndarray, weights: np.ndarray
    ) -> tuple[float, float]:
        """Take one step on the critics' ``(Q(s, a) − y)²`` and the proposal's ``−Σ weight·log q(particle)``.

        The second is KL(π‖q) up to a constant, so q learns to cover every mode. It is one step of one optimizer, so a
        bad number in either loss leaves both networks as they were.
        """
        engine, size = self._engine, len(targets)
        outputs = engine.forward(["proposal", *self._agent.critics], data.observations, engine.tensor(data.actions))
        params, overshoot = self._agent.proposal(as_numpy(outputs[0]))
        errors = np.array([as_numpy(estimate) for estimate in outputs[1:]]) - targets[:, None]
        in_critics = 2 / errors.size * (errors if data.weights is None else data.weights[:, None] * errors)
        # Weights too small to matter would become denormal numbers, which slow every later operation.
        weights = np.where(weights < 1e-8, 0, weights / size).astype(np.float32)
        proposal_loss, in_params = engine.mixture.cross_entropy(params, drawn, weights)
        # A clamped output has no gradient but that of its squared overshoot, which keeps it where it can be won back.
        in_proposal = np.where(overshoot, 2 * _OVERSHOOT_WEIGHT / size * overshoot, in_params).reshape(size, -1)
        require_finite("loss", (critic_loss := float(np.vdot(in_critics, errors)) / 2) + proposal_loss)
        engine.step_along([in_proposal, *in_critics], outputs)
        return critic_loss, proposal_loss

    def learn_offline(self, *args: Any, **kwargs: Any) -> NoReturn:
        """It cannot, and says what can."""
        raise TypeError("SoftQL takes no prior, so nothing would hold it to the logged actions. Use SoftAC.")

    # Acting.

    def _choose(self, n_envs: int, warming_up: bool) -> np.ndarray:
        if warming_up:
            return self._random.train.uniform(-1, 1, (n_envs, self.policy.action_dim))
        return self._agent.sample(self._last_obs, None, self._random.train)

    def soft_value(self, observation: Any, *, n_particles: int = 1024) -> np.ndarray:
        """``V = τ·log ∫ exp(Q/τ) da`` over [−1, 1]ᵈ: a scalar, or (n,) for a batch.

        :param observation: One, or a batch of n.
        :param n_particles: The size of the importance sample. It is not random, so equal calls give equal results.
        """
        agent, observations, _, batched = self._read_query(observation)
        drawn = agent.draw(observations, integer(1)("n_particles", n_particles), None)
        values = self._values(drawn)
        return values if batched else values[0]
