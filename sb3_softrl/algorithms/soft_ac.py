"""Soft actor-critic (Haarnoja et al. 2018), with a prior."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_softrl.agent.batches import Draws, ReplayBatch, SoftFigures, SoftSteps
from sb3_softrl.agent.gaussian_policy import GaussianAgent, GaussianCnnPolicy, GaussianMultiInputPolicy, GaussianPolicy
from sb3_softrl.agent.holding import with_holds
from sb3_softrl.agent.outputs import ActorCriticOutputs
from sb3_softrl.agent.priors import ModelPrior, PriorArgument
from sb3_softrl.algorithms.kl_ppo import imitation_of
from sb3_softrl.base.continuous import GAIN, KL, ContinuousAlgorithm
from sb3_softrl.base.fitting import Fit
from sb3_softrl.base.model import EnvArgument, given
from sb3_softrl.common.arguments import flag, integer, is_auto, optional
from sb3_softrl.common.observations import arrays_of, in_shape_of, map_arrays, select_rows
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.interface import checked
from sb3_softrl.objectives import adapt_temperature

__all__ = ["SoftAC"]

# With "auto" on a dataset, τ steers KL(π‖prior) to this many nats for each dimension of the action.
_OFFLINE_KL = 0.15
# With "auto" and no terminations, all actions are random for this share of the budget, up to this many steps. A policy
# that takes over sooner settles on the first gait that it finds.
_BLIND_SHARE, _MOST_BLIND_STEPS = 0.05, 5000
# This share of the later steps is random and held, until the rewards tell of the state or for half of the budget. The
# share then falls to 0 over at most the second number of steps. The rewards are looked at once in the third.
_RANDOM_SHARE, _FADING_STEPS, _LOOKING_INTERVAL = 0.5, 2000, 500
# Where episodes terminate, a policy learns to stand still unless it is pushed. So there the share falls over this share
# of the budget, up to this many steps. An ending is also a cliff in Q, which needs this share of the default rate.
_PUSHED_SHARE, _MOST_PUSHED_STEPS, _CAUTIOUS_RATE = 0.1, 10_000, 0.4
_AUTO_STEPS, _LONGEST_CALL = 3, 50
# One read from the buffer has at most about this many numbers of observations.
_BLOCK = 2**15
_ANY = np.zeros((1, 1))


class SoftAC(ContinuousAlgorithm):
    """Regresses Q on ``r + γ·(Q(s', a') − τ·log(π/prior)(a'|s'))``, while the actor minimises ``τ·log(π/prior) − Q``.

    It takes the arguments of SB3's SAC, and these. ``policy_kwargs`` also takes ``layer_norm``.

    :param learning_rate: By default it falls in a line from 1e-3 to a twentieth of that, over at least 100,000 steps.
        With ``"auto"`` it starts at 4e-4 where episodes terminate.
    :param n_steps: The rewards in a target. By default 1, or with ``"auto"`` 3 on logs or where episodes terminate.
    :param ent_coef: SAC's name for ``temperature``.
    :param target_entropy: Adapt τ, from ``temperature`` on, so that actions in [−1, 1]ᵈ have this entropy, in nats.
    :param policy_delay: The actor and τ learn in one of this many gradient steps.
    :param use_sde: Keep the Gaussian's noise for ``sde_sample_freq`` steps, or else from one update to the next.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
        ``"auto"`` is for return alone: τ keeps π at a fixed KL from the prior, and a missing prior is the uniform one.
    :param prior: ``None`` for plain entropy, ``"uniform"`` or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": GaussianPolicy,
        "CnnPolicy": GaussianCnnPolicy,
        "MultiInputPolicy": GaussianMultiInputPolicy,
    }
    _rules = ContinuousAlgorithm._rules | {
        "n_steps": optional(integer(1)),
        "policy_delay": integer(1),
        "sde_sample_freq": integer(-1),
        "use_sde": flag,
        "use_sde_at_warmup": flag,
    }
    _built_into = {name: built for name, built in ContinuousAlgorithm._built_into.items() if name != "use_sde"}  # noqa: RUF012
    _first_temperature, _value_span = 0.1, 20.0

    policy: GaussianPolicy
    _agent: GaussianAgent
    policy_delay: int
    # For each env: the steps for which it still holds a random action, and that action; or nothing.
    _holds: list[list[Any]] = []  # noqa: RUF012
    # The step from which the random share falls, and over how many steps.
    _signal_step: int | None = None
    _fading_steps: float = _FADING_STEPS
    # With use_sde: the noise in use, and for how many steps it has been.
    _noise: np.ndarray | None = None
    _noise_age = 0

    def __init__(
        self,
        policy: str | type[GaussianPolicy],
        env: EnvArgument,
        learning_rate: Schedulable | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 64,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 4,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        ent_coef: str | float | None = None,
        target_update_interval: int = 1,
        target_entropy: str | float | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        policy_delay: int = 2,
        temperature: Schedulable = "auto",
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        if ent_coef is not None and not is_auto(temperature):
            raise ValueError(f"ent_coef={ent_coef!r} and temperature={temperature!r} are one setting: pass only one")
        target_entropy = None if is_auto(target_entropy) else target_entropy
        if ent_coef is not None and not str(ent_coef).startswith("auto"):
            temperature, target_entropy = ent_coef, None  # As in SAC, a number is not adapted.
        elif str(ent_coef).startswith("auto_") and target_entropy is not None:
            temperature = float(str(ent_coef).removeprefix("auto_"))
        arguments = given(locals())
        arguments["use_sde"] = False  # SB3 would ask the policy for gSDE.
        super().__init__(**arguments)
        self.use_sde = use_sde
        if _init_setup_model:
            self._setup_model()

    def _build_agent(self, policy: Any) -> GaussianAgent:
        if not isinstance(policy, GaussianPolicy):
            raise TypeError(f"policy must be a policy's name or a subclass of GaussianPolicy, got {type(policy)}")
        return GaussianAgent(policy, self.observation_space, self.action_space)

    # Learning.

    def loss(self, now: ActorCriticOutputs, batch: ReplayBatch) -> th.Tensor:
        """What one gradient step minimises: a tensor with a number for each row, whose mean is taken, or with one.

        :param now: The networks' present outputs, with gradients.
        :param batch: The steps, as tensors. Their actions are flat, and in [−1, 1].
        """
        return (now.q - batch.targets[:, None]).square().mean(dim=1) - now.values

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` steps on the loss, and adapt τ after each that trains the actor."""
        buffer, engine = self._begin_update(whole=self._offline), self._engine
        gradient_steps, batch_size = integer(1)("gradient_steps", gradient_steps), integer(1)("batch_size", batch_size)
        bounds, own_loss, shown = self._value_bounds or (-math.inf, math.inf), type(self).loss is not SoftAC.loss, None
        self._start_temperature()
        with self._random.installed():
            for steps, info in self._batches(buffer, gradient_steps, batch_size):
                temperature = self.current_temperature
                quick = None if own_loss else engine.soft_step(steps, temperature, bounds)
                figures = quick or self._descend(steps, info, temperature, bounds)
                if steps.trains_actor:
                    self._adapt_temperature(temperature, shown := figures)
                self._n_updates += 1
                if self._n_updates % self.target_update_interval == 0:
                    engine.update_targets(self.tau)
        record = self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/critic_loss", figures.critic_loss)
        record("train/temperature", temperature)
        if shown is not None:
            self._last_entropy = -shown.log_ratio
            record("train/actor_loss", shown.actor_loss)
            record("train/entropy", -shown.log_prob)
            if self.prior is not None:
                record("train/prior_kl", shown.log_ratio)

    def _batches(
        self, buffer: ReplayBuffer, count: int, size: int
    ) -> Iterator[tuple[SoftSteps, dict[str, np.ndarray]]]:
        """Reading takes as long as a small gradient step, so one read serves several."""
        agent, rng, is_stock = self._agent, self._random.train, replay.is_stock(buffer)
        if (self.n_steps or 1) > 1 and not is_stock:
            raise ValueError(f"n_steps={self.n_steps} cannot read consecutive steps from a {type(buffer).__name__}")
        for_return = is_auto(self.temperature)
        # Where episodes terminate, the lower critic guards against a fall, and longer sums carry the news of one back.
        # Elsewhere both only slow learning down.
        cautious = not for_return or self._offline or agent.normalizer.rewards.ending_share > 0
        n_steps = self.n_steps or (_AUTO_STEPS if for_return and cautious and is_stock else 1)
        width = sum(array[0, 0].size for array in arrays_of(buffer.observations)) if count > 1 and is_stock else _BLOCK
        block = max(1, _BLOCK // (size * width))
        density = agent.prior.logged_density if self._offline else agent.prior.box_density
        for first in range(0, count, block):
            n_rows = min(block, count - first) * size
            data = replay.summed(self._read(replay.draw_rows(buffer, n_rows, rng), n_steps))
            noise = rng.standard_normal((2, n_rows, agent.family.size), np.float32)
            here, there = (
                Draws(states, own, density(agent.family, agent.for_prior(states)))
                for states, own in zip((data.observations, data.next_observations), noise, strict=True)
            )
            even = np.full(size, 1 / size, np.float32)
            for rows in (slice(start, start + size) for start in range(0, n_rows, size)):
                weights = even if data.weights is None else data.weights[rows] / max(data.weights[rows].sum(), 1)
                fields = here.rows(rows), there.rows(rows), data.actions[rows], data.rewards[rows], data.discounts[rows]
                yield (
                    SoftSteps(*fields, weights, self._n_updates % self.policy_delay == 0, cautious),
                    select_rows(data.info, rows),
                )

    def _descend(
        self, steps: SoftSteps, info: dict[str, np.ndarray], temperature: float, bounds: tuple[float, float]
    ) -> SoftFigures:
        """One step through :meth:`loss`. The fast engine's ``soft_step`` is the same in closed form."""
        engine, weights = self._engine, self._engine.tensor(steps.weights)
        actions, rewards, discounts = map(engine.tensor, (steps.actions, steps.rewards, steps.discounts))
        now = ActorCriticOutputs(self._agent, steps, actions, temperature)
        targets = rewards + discounts * now.next_values.clamp(*bounds)
        here, there = (engine.shown(in_shape_of(self.observation_space, one.observations)) for one in steps[:2])
        batch = ReplayBatch(here, actions, rewards, discounts, there, targets, info=map_arrays(engine.tensor, info))
        loss = checked(self.loss(now, batch), len(rewards), None if steps.weights.all() else len(weights) * weights)
        with th.no_grad():
            rows = [(now.q - targets[:, None]).square().mean(dim=1), -now.values, now.log_ratios, now.log_probs]
            figures = SoftFigures(*(th.stack(rows) @ weights).tolist())
        engine.step(loss, math.inf)
        return figures

    def _adapt_temperature(self, temperature: float, figures: SoftFigures) -> None:
        size = self._agent.family.size
        if self.target_entropy is not None:
            error = (self.target_entropy + figures.log_prob) / size
            self._adapted_temperature = adapt_temperature(temperature, GAIN * min(max(error, -1), 1))
        elif is_auto(self.temperature):
            self._steer_to_kl(figures.log_ratio, _OFFLINE_KL if self._offline else KL)

    @property
    def _rate_share(self) -> float:
        return _CAUTIOUS_RATE if is_auto(self.temperature) and self._agent.normalizer.rewards.ending_share else 1.0

    def _prepare_offline(self, data: Dataset, progress_bar: bool | None) -> None:
        if self.prior is None:
            self.prior = imitation_of(data, self, self.seed, self.device, progress_bar)

    def _fit_offline(self, fit: Fit, data: Dataset) -> None:
        while n_steps := fit.claim(_LONGEST_CALL):
            self.train(n_steps, self.batch_size)
            fit.log_at_intervals("train/critic_loss", n_steps)

    def dump_logs(self, *args: Any) -> None:
        """With ``use_sde``, SB3 would ask the actor for gSDE's matrix."""
        use_sde, vars(self)["use_sde"] = self.use_sde, False
        try:
            super().dump_logs(*args)
        finally:
            vars(self)["use_sde"] = use_sde

    # Acting.

    def _on_step(self) -> None:
        buffer, ended = self.replay_buffer, self._collector.ended if self._collector else ()
        for env in ended if self._holds else ():
            self._holds[env] = []
        if (
            ended
            and self._signal_step is None
            and (buffer.dones[buffer.pos - 1] > buffer.timeouts[buffer.pos - 1]).any()
        ):
            self._signal_step = max(self.num_timesteps + self._earlier_steps, self.learning_starts)
            self._fading_steps = min(max(_PUSHED_SHARE * self._total_timesteps, _FADING_STEPS), _MOST_PUSHED_STEPS)
        super()._on_step()

    def _choose(self, n_envs: int, warming_up: bool) -> np.ndarray:
        """Single random actions cancel out, so ``"auto"`` holds some for a while. A prior explores by itself."""
        agent, rng, guided = self._agent, self._random.train, isinstance(self._agent.prior, ModelPrior)
        if warming_up and guided:
            guide: Any = agent.prior.agent
            played = guide.to_env(guide.family.sample(guide(agent.for_prior(self._last_obs)), rng))
            return agent.family.unit(played.reshape(n_envs, -1))
        steps, explores = self.num_timesteps + self._earlier_steps, is_auto(self.temperature) and not guided
        blind = max(min(_BLIND_SHARE * self._total_timesteps, _MOST_BLIND_STEPS), self.learning_starts)
        warming_up = warming_up or (explores and self._signal_step is None and steps < blind)
        if warming_up and not (self.use_sde and self.use_sde_at_warmup):
            actions = agent.any_allowed(None, n_envs, rng)
        else:
            mean, log_std = agent.family.split(agent.params(self._last_obs, None))
            actions = np.tanh(mean + np.exp(log_std) * self._next_noise(mean.shape))
        if not explores or (warming_up and self._signal_step is None):
            return actions
        if self._signal_step is None and (steps - blind) % _LOOKING_INTERVAL < n_envs and self._has_signal():
            self._signal_step, self._fading_steps = steps, min(max(steps - blind, 1), _FADING_STEPS)
        since = steps - (self._signal_step or self._total_timesteps / 2)
        if (share := 1.0 if warming_up else _RANDOM_SHARE * min(1 - since / self._fading_steps, 1)) <= 0:
            return actions
        if len(self._holds) != n_envs:
            self._holds = [[] for _ in range(n_envs)]
        return with_holds(self._holds, actions, share, agent, _ANY, rng)

    def _has_signal(self) -> bool:
        """Whether the latest rewards are more than a constant and a cost of acting."""
        if not self.replay_buffer.size():
            return False
        steps = self._read(replay.newest_rows(self.replay_buffer, 2 * _LOOKING_INTERVAL), gamma=1.0)
        efforts = np.column_stack([np.ones(len(steps.actions)), np.abs(steps.actions), steps.actions**2])
        errors = steps.rewards - efforts @ np.linalg.lstsq(efforts, steps.rewards, rcond=None)[0]
        return bool(np.abs(errors).max() > 1e-3 * np.abs(steps.rewards).max())

    def _next_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        if not self.use_sde:
            return self._random.train.standard_normal(shape, np.float32)
        span = self.sde_sample_freq if self.sde_sample_freq > 0 else self.train_freq.frequency
        if self._noise is None or self._noise.shape != shape or self._noise_age >= span:
            self._noise, self._noise_age = self._random.train.standard_normal(shape, np.float32), 0
        self._noise_age += 1
        return self._noise
