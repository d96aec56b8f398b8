"""The base of the policy-gradient algorithms: rollouts of the soft reward, and epochs on a loss."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent import policies as recurrent
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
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
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.lstm import lstm_arguments
from sb3_softrl.agent.outputs import PolicyOutputs
from sb3_softrl.agent.priors import Prior, PriorArgument
from sb3_softrl.agent.product import Product
from sb3_softrl.agent.product_head import give_product_head, output_space
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.base.autoscale import SETTLING_STEPS
from sb3_softrl.base.collecting import Record, collect_directly, collect_steps
from sb3_softrl.base.diagnostics import Change, change_since, diagnose
from sb3_softrl.base.fitting import fitting
from sb3_softrl.base.imitation import imitate
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.symptoms import Exploration, pinned_share
from sb3_softrl.common.arguments import FRACTION, GRADIENT_NORM, POSITIVE, copy_kwargs, flag, integer
from sb3_softrl.common.observations import Observations, count_rows, in_shape_of, network_space, select_rows
from sb3_softrl.common.schedules import Schedulable, ever_positive
from sb3_softrl.common.structures import has_box, is_composite
from sb3_softrl.data import rollout_buffers
from sb3_softrl.data.logged import require_dataset
from sb3_softrl.data.rollout import Rollout, flatten, steps_of, unflatten
from sb3_softrl.data.statistics import Steps
from sb3_softrl.data.stepping import is_absent, is_passive
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.interface import Losses, PolicyEngine, RolloutBatch
from sb3_softrl.engines.selection import policy_engine
from sb3_softrl.engines.sequences import Sequences, observations_in, order_of, recalled
from sb3_softrl.estimators.returns import generalized_advantages
from sb3_softrl.objectives import standardized
from sb3_softrl.objectives.policy_gradient import Surrogate
from sb3_softrl.storage.archive import saved_state

SelfT = TypeVar("SelfT", bound="SoftOnPolicyAlgorithm")

_MEASURING_INTERVAL = 512


class SoftOnPolicyAlgorithm(SoftAlgorithm[PolicyEngine], OnPolicyAlgorithm):
    """Collects rollouts of the reward ``r − τ·log(π/prior)``, and takes ``n_epochs`` passes over each on :meth:`loss`.

    The arguments are PPO's for the rollout and the optimizer, with its defaults, and these:

    :param batch_size: ``None`` takes the whole rollout as one batch.
    :param temperature: τ. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Train in standardised coordinates if the env's units are too large or small for a network.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
        "MlpLstmPolicy": recurrent.RecurrentActorCriticPolicy,
        "CnnLstmPolicy": recurrent.RecurrentActorCriticCnnPolicy,
        "MultiInputLstmPolicy": recurrent.RecurrentMultiInputActorCriticPolicy,
    }
    _action_spaces = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)
    _value_span = 5.0
    _rules = SoftAlgorithm._rules | {
        "batch_size": integer(1),
        "gae_lambda": FRACTION,
        "max_grad_norm": GRADIENT_NORM,
        "n_epochs": integer(1),
        "n_steps": integer(1),
        "sde_sample_freq": integer(-1),
        "use_sde": flag,
    }
    _built_into = SoftAlgorithm._built_into | dict.fromkeys(
        ["rollout_buffer_class", "rollout_buffer_kwargs"], "rollout_buffer"
    )

    policy: ActorCriticPolicy
    ent_coef: Any
    last_rollout: Rollout | None = None
    """What the last call of ``collect_rollouts`` gathered."""
    held_out_log_likelihood: float | None = None
    """After :meth:`imitate`: the mean log-probability of the held-out actions, in nats."""

    # For a class that lacks these arguments.
    batch_size: int | None = None
    n_epochs = 1
    normalize_advantage = False
    # What a recurrent policy, and a recurrent prior, hold after each env's last step.
    _last_memory: np.ndarray | None = None
    _prior_memory: np.ndarray | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvArgument,
        *,
        learning_rate: Schedulable | None = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int | None = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        temperature: Schedulable = 0.0,
        prior: PriorArgument = None,
        engine: str = "auto",
        autoscale: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        epochs = {"batch_size": batch_size, "n_epochs": n_epochs}
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=copy_kwargs("rollout_buffer_kwargs", rollout_buffer_kwargs),
            temperature=temperature,
            prior=prior,
            engine=engine,
            autoscale=autoscale,
            settings={name: value for name, value in epochs.items() if value is not None},
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        # Decided once, when the policy is first built: the weights mean something else with the other value.
        self._squashed: bool | None = None
        # `learn` clears this for an update that no log will show and no callback will look at.
        self._diagnose = True
        if _init_setup_model:
            self._setup_model()

    # What a subclass writes.

    def loss(self, now: PolicyOutputs, batch: RolloutBatch) -> th.Tensor:
        """What one gradient step minimises: a tensor of one number, or of one per row, whose mean is then taken.

        In KLPPO, SoftPG and REINFORCE, ``super().loss(now, batch)`` is that class's own.

        :param now: The networks' present outputs, with gradients.
        :param batch: The steps, as tensors.
        """
        if self.normalize_advantage:
            batch = batch._replace(advantages=standardized(batch.advantages))
        return self._objective().loss(now, batch)[0]

    def train(self) -> None:
        """Take the gradient steps on the last rollout. Extend it to do something once per update."""
        batch = self._begin_update()
        self._log_update(batch, self._run_epochs(self._objective(), batch))

    def _objective(self) -> Surrogate:
        """A loss that the engines know in closed form, and the settings of a step on any loss."""
        return Surrogate(max_grad_norm=self.max_grad_norm)

    # Set-up.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "last_rollout", "_diagnose"]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if (type(self).loss, type(self).train) == (SoftOnPolicyAlgorithm.loss, SoftOnPolicyAlgorithm.train):
            raise TypeError(f"{type(self).__name__} must define loss(self, now, batch)")
        soft = has_box(self.action_space) and ever_positive(self.temperature)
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

    def _build_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        if "use_sde" in policy_kwargs:
            raise ValueError(f"Pass use_sde to {type(self).__name__} itself, not in policy_kwargs")
        policy_kwargs = {"use_sde": self.use_sde, **policy_kwargs}
        if isinstance(policy_class, type) and issubclass(policy_class, recurrent.RecurrentActorCriticPolicy):
            policy_kwargs = lstm_arguments(policy_class, policy_kwargs, self.observation_space)
        if is_composite(self.action_space):
            family = Product(self.action_space, bool(self._squashed))
            both = network_space(self.observation_space), output_space(family)
            give_product_head(policy := policy_class(*both, self.lr_schedule, **policy_kwargs), family)
        else:
            policy = super()._build_policy(policy_class, policy_kwargs)
        if self._squashed and isinstance(getattr(policy, "action_dist", None), DiagGaussianDistribution):
            if type(policy.action_dist) is DiagGaussianDistribution:
                policy.action_dist = SquashedDiagGaussianDistribution(policy.action_dist.action_dim)
            policy._squash_output = True
            # A policy saved on its own then refuses to load, where it would otherwise load unsquashed.
            policy.dist_kwargs = {"squash_output": True, "full_std": True, "use_expln": False}
        if self.device.type != "cpu" and policy_class is ActorCriticPolicy:
            self._warn_once("An MlpPolicy usually trains faster on the CPU than on the GPU; try device='cpu'.")
        return policy

    def _build_buffer(self) -> None:
        space: Any = self.observation_space
        stock = DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer
        self.rollout_buffer_class = kind = self.rollout_buffer_class or stock
        settings = {"device": self.device, "gamma": self.gamma, "gae_lambda": self.gae_lambda, "n_envs": self.n_envs}
        actions = Product(self.action_space, False).flat_space if is_composite(self.action_space) else self.action_space
        self.rollout_buffer = kind(self.n_steps, space, actions, **settings, **self.rollout_buffer_kwargs)  # type: ignore[arg-type]

    def _build_engine(self) -> PolicyEngine:
        engine = policy_engine(self.policy, self.observation_space, self.action_space, self.engine)
        self._remembers = engine.memory_shape is not None
        return engine

    def _run_networks(self, observations: Any) -> Any:
        if not isinstance(self.policy, recurrent.RecurrentActorCriticPolicy):
            return self.policy(observations, deterministic=True)
        (layers, _, size), n_rows = self.policy.lstm_hidden_state_shape, count_rows(observations)
        blank = (th.zeros(layers, n_rows, size, device=self.device),) * 2
        return self.policy(
            observations, RNNStates(blank, blank), th.zeros(n_rows, device=self.device), deterministic=True
        )

    def _value_networks(self) -> list[th.nn.Module]:
        return [self.policy.value_net]

    def _take_assignments(self, changed: set[str]) -> None:
        super()._take_assignments(changed)
        for name in changed & {"gamma", "gae_lambda"}:
            setattr(self.rollout_buffer, name, getattr(self, name))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        super().set_parameters(load_path_or_dict, exact_match, device)
        source = load_path_or_dict
        if not isinstance(source, dict) and bool(saved_state(source).get("_squashed")) != self._squashed:
            self._warn_once(
                "One of the two models has Box actions at temperature > 0, and so a tanh-squashed policy, and the "
                "other has not. The same weights will give other actions."
            )

    # Acting.

    def _allowed(self, inputs: Observations, masks: np.ndarray | None) -> np.ndarray | None:
        return self._prior.allowed(observations_in(inputs), masks, count_rows(inputs))

    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        engine = self._refresh(acting=True)
        return engine.family, engine.params(observations, self._allowed(observations, masks))

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        engine = self._refresh(acting=True)
        allowed = masks if type(self._prior) is Prior else self._allowed(observations, masks)
        if deterministic:
            return engine.family.to_env(engine.family.mode(engine.params(observations, allowed)))
        return engine.family.to_env(engine.act(observations, allowed, self._random.predict))

    def _last_inputs(self) -> Any:
        """The envs' present observations, with a recurrent policy's memory."""
        if not self._remembers:
            return self._last_obs
        starts: Any = self._last_episode_starts
        return Sequences(self._last_obs, recalled(self._last_memory, starts, self._engine.memory_shape))

    # Learning.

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
        tb_log_name, iteration = tb_log_name or type(self).__name__, 0
        with self._learning(total_timesteps, log_interval) as (total_timesteps, log_interval):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            watched, updated = not is_passive(callback), False
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps):  # type: ignore[arg-type]
                    break
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                # As in SB3, a log holds the newest episodes and the update before them.
                if log_interval and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                logged = bool(log_interval and (iteration + 1) % log_interval == 0)
                if self._measure_rollout():
                    self._update(diagnose=logged or watched or self.num_timesteps >= total_timesteps)
                    updated = True
            if iteration and not updated and self._autoscaler.active:
                self._warn_once(
                    "No update has been made: autoscale has used this rollout to measure the env's units. Raise "
                    "total_timesteps, or call learn again."
                )
            callback.on_training_end()
        return self

    def imitate(
        self: SelfT,
        dataset: Dataset,
        gradient_steps: int = 50_000,
        *,
        batch_size: int = 256,
        learning_rate: float = 2e-3,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool | None = None,
    ) -> SelfT:
        """Fit the policy to the logged actions, until held-out ones become no more likely. Return the model.

        :param dataset: A tenth of it is held out. Its masks apply, and it needs no rewards.
        :param gradient_steps: The most steps to take. Each counts as a timestep.
        :param batch_size: The logged steps in each.
        :param learning_rate: The first rate. It is cut twice, when the fit stalls.
        :param callback: SB3 callbacks.
        :param reset_num_timesteps: ``False`` continues the count.
        :param progress_bar: Show one. By default a terminal does.
        """
        data = require_dataset("dataset", dataset)
        if is_composite(self.action_space):
            raise TypeError(f"A Dataset cannot hold the actions of {self.action_space}, so there are none to imitate")
        batch_size, rate = integer(1)("batch_size", batch_size), POSITIVE("learning_rate", learning_rate)
        with fitting(self, data, data.rewards, gradient_steps, callback, reset_num_timesteps, progress_bar) as fit:
            imitate(self, data, fit, batch_size, rate)
        return self

    def _measure_rollout(self) -> bool:
        """Add to the statistics, for which a few of the rollouts will do if they are very short.

        Returns whether the rollout can be learned from: not if autoscale has changed the networks that collected it.
        """
        scaler, rollout = self._autoscaler, self.last_rollout
        if rollout is None or (rollout.idle is not None and rollout.idle.all()):
            return rollout is None
        scaler.count(rollout.rewards.size)
        every = scaler.statistics.count < SETTLING_STEPS or not scaler.statistics.has_signal
        if not scaler.is_due(0 if every else _MEASURING_INTERVAL):
            return True
        rows = slice(None) if rollout.idle is None else ~flatten(rollout.idle)
        fields = rollout.observations, rollout.rewards, rollout.terminated
        return not self._see(Steps._make(select_rows(flatten(field), rows) for field in fields), wait=True)

    def _exploration(self) -> Exploration | None:
        rollout, rewards = self.last_rollout, self.rollout_buffer.rewards
        if rollout is None or rewards.shape != rollout.rewards.shape:
            return None
        # At a time limit, the buffer's reward holds a value too.
        bonuses = (rewards - rollout.rewards)[rollout.terminated | ~rollout.episode_ends]
        bonus = float(bonuses.mean()) if len(bonuses) and self.current_temperature else 0.0
        family, params = self._engine.family, flatten(rollout.old_params)[-512:]
        return Exploration(bonus, float(family.entropy(params).mean()), pinned=pinned_share(family, params))

    def _update(self, diagnose: bool) -> None:
        sampled, self._diagnose = self.rollout_buffer.generator_ready, diagnose
        try:
            self.train()
        finally:
            self._diagnose = True
            altered = self._squashed or (self.last_rollout is not None and self.last_rollout.masks is not None)
            if (
                (altered or self._remembers)
                and self.rollout_buffer.generator_ready
                and not sampled
                and self._has_own("train")
            ):
                self._warn_once(
                    f"{type(self).__name__}.train samples SB3's rollout buffer, which has no masks and no memory, and "
                    "holds actions before they are squashed, so policy.evaluate_actions gives wrong log-probabilities "
                    "for them. Define loss(self, now, batch) in place of train."
                )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer and ``last_rollout``, with SB3's names in ``locals``. ``False`` if a callback stops it."""
        stepper, passive = self._stepper_for(env), is_passive(callback)
        self.last_rollout = None
        is_complete = self._start_rollout(env, rollout_buffer, n_rollout_steps)
        self._reset_sde(env.num_envs)
        callback.on_rollout_start()
        if not self._undisturbed(passive):
            self._refresh()
        record = Record([], [], [], [], {})
        simple = passive and stepper.is_plain and not (stepper.masked or self.use_sde or self._remembers or is_complete)
        if simple and self.prior is None and type(rollout_buffer) is RolloutBuffer:
            callback.update_locals({**locals(), "action_masks": None})
            listener = None if is_absent(callback) else callback
            rewards = collect_directly(self, stepper, rollout_buffer, listener, record.terminations)
        else:
            rewards = collect_steps(self, stepper, rollout_buffer, callback, is_complete, record)
        if rewards is None:
            return False
        rollout = self._finish_rollout(rollout_buffer, rewards, record)
        for step in record.terminations:
            rollout.terminated[step] = True
        if record.idle:  # Each comes before its episode's first step, so nothing of it flows into another's return.
            idle = np.zeros_like(rollout.terminated)
            idle[list(record.idle)] = list(record.idle.values())
            rollout, rollout_buffer.rewards[idle] = rollout._replace(idle=idle), 0
        last_values = self._engine.values(self._last_inputs())
        self._estimate_advantages(rollout, rollout_buffer, last_values)
        self.last_rollout = rollout
        if not passive:
            callback.update_locals({"values": th.as_tensor(last_values[:, None], device=self.device)})
        callback.update_locals({"n_steps": len(rewards)})
        callback.on_rollout_end()
        return True

    def _reset_sde(self, n_envs: int) -> None:
        if self.use_sde:
            with th.no_grad():
                self.policy.reset_noise(n_envs)

    @property
    def _bootstraps(self) -> bool:
        """Whether the critic stands in for the rewards after a time limit."""
        return True

    def _start_rollout(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> Callable[[np.ndarray], bool] | None:
        """Empty the buffer. Unless the rollout is ``n_steps`` long, return what tells its end from a step's dones."""
        buffer.buffer_size = n_steps
        buffer.reset()
        rollout_buffers.widen_actions(buffer)
        return None

    def _finish_rollout(self, buffer: RolloutBuffer, rewards: np.ndarray, record: Record) -> Rollout:
        """Evaluate all the steps at once, and add ``−τ·log(π/prior)`` to the buffer's rewards."""
        family, shape, temperature = self._engine.family, buffer.rewards.shape, self.current_temperature
        observations = in_shape_of(self.observation_space, buffer.observations)
        actions = family.from_buffer(flatten(buffer.actions))
        masks, memory = (np.array(steps) if steps else None for steps in (record.masks, record.memories))
        allowed, log_priors = None if masks is None else flatten(masks), record.log_priors
        inputs = observations if memory is None else Sequences(observations, flatten(memory), flatten(order_of(memory)))
        params, values = self._engine.evaluate(inputs, allowed)
        log_probs = self._engine.log_probs(params, actions)
        if rollout_buffers.is_stock(buffer):
            buffer.values[:], buffer.log_probs[:] = values.reshape(shape), log_probs.reshape(shape)
        if temperature > 0:
            if family.box and not family.squashed:
                raise ValueError(f"temperature={temperature} needs a tanh-squashed policy, and model.policy is not one")
            log_prior = (
                np.ravel(log_priors) if log_priors else self._prior.log_density(family, observations, allowed, actions)
            )
            buffer.rewards -= temperature * (log_probs - log_prior).reshape(shape)
        self.logger.record("train/temperature", temperature)
        ends = np.concatenate([buffer.episode_starts[1:], np.asarray(self._last_episode_starts)[None]]) > 0
        observations, actions, params = (unflatten(rows, shape[1]) for rows in (observations, actions, params))
        return Rollout(
            observations,
            actions,
            masks,
            rewards,
            buffer.episode_starts,
            ends,
            np.zeros(shape, bool),
            None,
            params,
            memory,
        )

    def _estimate_advantages(self, rollout: Rollout, buffer: RolloutBuffer, last_values: np.ndarray) -> None:
        """Write the advantages and the returns into the buffer."""
        ends = rollout.episode_ends
        if not rollout_buffers.is_stock(buffer):
            tensor = th.as_tensor(last_values[:, None], device=self.device)
            buffer.compute_returns_and_advantage(last_values=tensor, dones=ends[-1])
            return
        values = np.concatenate([buffer.values, last_values[None]])
        buffer.advantages[:] = generalized_advantages(buffer.rewards, values, ends, self.gamma, self.gae_lambda)
        buffer.returns[:] = buffer.advantages + buffer.values

    # The parts of an update.

    def _begin_update(self, used: np.ndarray | None = None) -> RolloutBatch:
        """Set the learning rate, and return the last rollout's steps, or those of them that ``used`` marks."""
        engine, rollout = self._refresh(), self.last_rollout
        self._update_learning_rate(self.policy.optimizer)
        if rollout is not None and rollout.episode_starts is not self.rollout_buffer.episode_starts:
            rollout = used = None  # The buffer has been replaced or refilled since.
        return steps_of(rollout, self.rollout_buffer, engine, used)

    def _descend(self, objective: Surrogate, batch: RolloutBatch) -> Losses | None:
        """One gradient step. ``None`` means that ``objective.max_kl`` prevented it."""
        if type(self).loss is not SoftOnPolicyAlgorithm.loss:
            return self._engine.descend(objective, batch, self.loss)
        return self._engine.descend(objective, batch.normalized() if self.normalize_advantage else batch)

    def _run_epochs(self, objective: Surrogate, batch: RolloutBatch) -> list[Losses]:
        size, rng, losses = self.batch_size or batch.size, self._random.train, list[Losses]()
        for _ in range(self.n_epochs):
            self._n_updates += 1
            if type(self).loss is SoftOnPolicyAlgorithm.loss:
                taken = self._engine.run_epoch(objective, batch, size, self.normalize_advantage, rng)
            else:
                steps: Any = (self._descend(objective, rows) for rows in batch.minibatches(size, rng))
                taken = list(takewhile(bool, steps))
            losses += taken
            if len(taken) * size < batch.size:  # `max_kl` has been passed.
                break
        return losses

    def _log_update(self, batch: RolloutBatch, losses: list[Losses], change: Change | None = None) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._diagnose:
            for name, value in diagnose(
                batch, self._engine, losses, change or change_since(batch, self._engine)
            ).items():
                self.logger.record(f"train/{name}", value)


def with_rms_prop(policy_kwargs: dict[str, Any] | None, eps: float) -> dict[str, Any]:
    """A2C's ``use_rms_prop=True``. An optimizer named in ``policy_kwargs`` wins."""
    policy_kwargs = copy_kwargs("policy_kwargs", policy_kwargs)
    if "optimizer_class" in policy_kwargs:
        return policy_kwargs
    return {**policy_kwargs, "optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": eps}}
