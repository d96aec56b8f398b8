"""The base of the policy-gradient algorithms: rollouts of the soft reward, and epochs on a loss.

The loop only acts. Values, log-probabilities and the term in τ are computed for the whole rollout afterwards, and for
one step only if a callback reads them. The update reads SB3's buffer, where a callback may have changed the advantages.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.recurrent import policies as recurrent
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

from sb3_softrl.agent.actor_critic import ActorCriticAgent
from sb3_softrl.agent.batches import RolloutBatch, Steps
from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.outputs import PolicyOutputs
from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.agent.product import Product
from sb3_softrl.agent.product_head import give_product_head, output_space
from sb3_softrl.agent.recurrent import lstm_arguments
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.base.average_policy import AveragePolicy
from sb3_softrl.base.callbacks import Locals, is_absent, is_passive, relays_locals
from sb3_softrl.base.diagnostics import Change, change_since, diagnose
from sb3_softrl.base.fitting import fitting
from sb3_softrl.base.imitation import imitate
from sb3_softrl.base.model import EnvArgument, given
from sb3_softrl.base.symptoms import Exploration, pinned_share
from sb3_softrl.common.arguments import FRACTION, GRADIENT_NORM, POSITIVE, Rule, copy_kwargs, flag, integer, is_auto
from sb3_softrl.common.arrays import pick
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.mismatches import SpaceError
from sb3_softrl.common.observations import map_arrays, network_space, select_rows
from sb3_softrl.common.schedules import Schedulable, ever_positive, is_schedule
from sb3_softrl.common.structures import has_box, is_composite
from sb3_softrl.data import rollout_buffers
from sb3_softrl.data.collector import Record
from sb3_softrl.data.logged import require_dataset
from sb3_softrl.data.rollout import Actor, Rollout, flatten
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.interface import Losses
from sb3_softrl.engines.selection import actor_critic_agent
from sb3_softrl.estimators.exploration import barrier_advantages
from sb3_softrl.estimators.returns import generalized_advantages
from sb3_softrl.objectives import standardized
from sb3_softrl.objectives.policy_gradient import Surrogate
from sb3_softrl.storage.archive import saved_state

SelfT = TypeVar("SelfT", bound="SoftOnPolicyAlgorithm")

# Steps between two looks for the symptoms of a run that does not learn.
_CHECKING_INTERVAL = 512
# A policy that circles must be able to return to an action. This is the first weight of the log barrier that sees to
# it, and the most that any barrier gives an action, both in deviations of the advantages.
_CIRCLING_BARRIER, _MOST_BONUS = 0.1, 10.0
# Every policy takes masks here, so sb3-contrib's maskable ones stand for the plain ones.
_UNMASKED = {
    maskable.MaskableActorCriticPolicy: "MlpPolicy",
    maskable.MaskableActorCriticCnnPolicy: "CnnPolicy",
    maskable.MaskableMultiInputActorCriticPolicy: "MultiInputPolicy",
}


class SoftOnPolicyAlgorithm(SoftAlgorithm, OnPolicyAlgorithm):
    """Collects rollouts of the reward ``r − τ·log(π/prior)``, and takes ``n_epochs`` passes over each on :meth:`loss`.

    The arguments are PPO's for the rollout and the optimizer, with its defaults, and these:

    :param batch_size: ``None`` takes the whole rollout as one batch.
    :param temperature: τ. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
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
    _rules: ClassVar[dict[str, Rule]] = SoftAlgorithm._rules | {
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
    _agent: ActorCriticAgent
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
        limits: dict[str, float] | None = None,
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
        arguments = given(locals())
        for name in {"batch_size", "n_epochs"} - {name for name, value in arguments.items() if value is not None}:
            del arguments[name]
        super().__init__(**arguments, ent_coef=0.0, vf_coef=0.0)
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
        self._end_update(batch, self._run_epochs(self._objective(), batch))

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

    def _policy_for(self, space: spaces.Space, policy: Any) -> Any:
        if isinstance(policy, type) and issubclass(policy, maskable.MaskableActorCriticPolicy):
            if policy not in _UNMASKED:
                raise TypeError(f"{policy.__name__} must extend ActorCriticPolicy, which takes masks as MlpPolicy does")
            policy = _UNMASKED[policy]
        return super()._policy_for(space, policy)

    def _make_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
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
            policy = super()._make_policy(policy_class, policy_kwargs)
        if self._squashed and isinstance(getattr(policy, "action_dist", None), DiagGaussianDistribution):
            if type(policy.action_dist) is DiagGaussianDistribution:
                policy.action_dist = SquashedDiagGaussianDistribution(policy.action_dist.action_dim)
            policy._squash_output = True
            # A policy saved on its own then refuses to load, where it would otherwise load unsquashed.
            policy.dist_kwargs = {"squash_output": True, "full_std": True, "use_expln": False}
        if self.device.type != "cpu" and policy_class is ActorCriticPolicy:
            self._warn_once("An MlpPolicy usually trains faster on the CPU than on the GPU; try device='cpu'.")
        return policy

    @property
    def current_n_steps(self) -> int:
        """The steps that each env takes in the next rollout."""
        return self.n_steps

    def _build_buffer(self) -> None:
        space: Any = self.observation_space
        stock = DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer
        self.rollout_buffer_class = kind = self.rollout_buffer_class or stock
        settings = {"device": self.device, "gamma": self.gamma, "gae_lambda": self.gae_lambda, "n_envs": self.n_envs}
        actions = Product(self.action_space, False).flat_space if is_composite(self.action_space) else self.action_space
        self.rollout_buffer = kind(self.current_n_steps, space, actions, **settings, **self.rollout_buffer_kwargs)  # type: ignore[arg-type]

    def _build_agent(self, policy: Any) -> ActorCriticAgent:
        return actor_critic_agent(policy, self.observation_space, self.action_space)

    def _take_assignments(self, changed: set[str]) -> None:
        super()._take_assignments(changed)
        for name in changed & {"gamma", "gae_lambda"}:
            setattr(self.rollout_buffer, name, getattr(self, name))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        source = load_path_or_dict
        if not isinstance(source, dict) and bool(saved_state(source).get("_squashed")) != self._squashed:
            raise ValueError(
                "One of the two models has Box actions at temperature > 0, and so a tanh-squashed policy, and the "
                "other has not. The same weights would give other actions. Build this model with the other's "
                "temperature, which is 0 for SB3's, or pass the other as prior=."
            )
        super().set_parameters(source, exact_match, device)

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
            callback.on_training_start(Locals(locals()), globals())
            watched = not is_passive(callback)
            average = AveragePolicy(total_timesteps - self.num_timesteps, self._random.train)
            while self.num_timesteps < total_timesteps:
                n_steps = self.current_n_steps
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=n_steps):  # type: ignore[arg-type]
                    break
                iteration += 1
                if self._bluffs:
                    steps = rollout_buffers.steps_of(self.last_rollout, self.rollout_buffer, self._agent, None)
                    average.add(steps, total_timesteps - self.num_timesteps)
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                # As in SB3, a log holds the newest episodes and the update before them.
                if log_interval and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                logged = bool(log_interval and (iteration + 1) % log_interval == 0)
                self._update(diagnose=logged or watched or self.num_timesteps >= total_timesteps)
            else:
                average.teach(self._refresh(), self.policy.optimizer.param_groups)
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
            settings = batch_size, rate, self.max_grad_norm, self._random.train
            self.held_out_log_likelihood = imitate(lambda: self._refresh().agent, data, fit, *settings)
        return self

    def _exploration(self, rollout: Rollout, log_ratios: np.ndarray | float) -> Exploration:
        family, params = self._agent.family, flatten(rollout.old_params)[-512:]
        bonus = -self.current_temperature * float(np.mean(log_ratios))
        return Exploration(bonus, float(family.entropy(params).mean()), pinned=pinned_share(family, params))

    def _update(self, diagnose: bool) -> None:
        sampled, self._diagnose = self.rollout_buffer.generator_ready, diagnose
        try:
            self.train()
        finally:
            self._diagnose = True
            altered = self._squashed or (self.last_rollout is not None and self.last_rollout.masks is not None)
            if (
                (altered or self._agent.memory_shape)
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
        collector, passive, absent = self._collector_for(env), is_passive(callback), is_absent(callback)
        self.last_rollout, is_complete = None, self._start_rollout(env, n_rollout_steps)
        record, starts = Record(self._last_obs, n_rollout_steps, self._kept_info), self._last_episode_starts
        rollout_buffers.empty(rollout_buffer, n_rollout_steps, record)
        self._reset_sde(env.num_envs)
        callback.on_rollout_start()
        if not (unwatched := self._undisturbed(passive)):
            self._refresh()
        memories = self._last_memory, self._prior_memory
        actor = Actor(self._agent, record, starts, memories, self._random.train)
        if not absent:
            callback.locals = seen = callback.locals if isinstance(callback.locals, Locals) else Locals(callback.locals)
            seen.lazy = {name: partial(actor.tensor, name) for name in ("obs_tensor", "values", "log_probs")}
            seen.lazy["action_masks"] = lambda: actor.last_allowed
            relayed = relays_locals(callback)
            callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        n_envs, sde_period, stopped, answering = env.num_envs, self.sde_sample_freq * self.use_sde, False, False
        try:
            for step in collector.run(record, actor.act, detailed=not absent, lent=not passive):
                self.num_timesteps += n_envs
                if not absent:
                    seen["new_obs"], seen["rewards"], seen["dones"], seen["infos"] = results = collector.results
                    seen["actions"], seen["clipped_actions"] = record.actions[step], collector.played
                    seen["n_steps"], answering = step, True
                    if relayed:
                        callback.update_locals(seen.stored())
                    stopped, answering = not callback.on_step(), False
                    if stopped:
                        break
                    self._last_obs, self._last_episode_starts = results[0], results[2]
                    if not passive:
                        if self._refresh(acting=True).agent is not actor.agent:
                            actor.follow(self._agent)
                        rollout_buffers.write(rollout_buffer, record, starts, step + 1)
                if collector.eventful:
                    collector.report(self._update_info_buffer)
                if step + 1 == n_rollout_steps if is_complete is None else is_complete(step + 1, collector.ended):
                    break
                if sde_period > 0 and (step + 1) % sde_period == 0:
                    self._reset_sde(n_envs)
        except (NonFiniteError, SpaceError):
            # The message names the step that failed, unless a callback has raised.
            self.num_timesteps += n_envs * (not answering)
            raise
        finally:
            if done := record.n_steps:  # The env has moved on.
                self._last_obs, self._last_episode_starts = (
                    map_arrays(np.array, record.seen(done)),
                    record.ends[done - 1].copy(),
                )
                self._last_memory, self._prior_memory = actor.memories(done)
        if stopped:
            rollout_buffers.write(rollout_buffer, record, starts, step)
            return False
        last_values = self._finish_rollout(actor, rollout_buffer, starts)
        if not absent:
            seen.lazy["values"] = lambda: self._engine.tensor(last_values[:, None])
            callback.update_locals({"n_steps": record.n_steps})
        callback.on_rollout_end()
        self._unwatched = unwatched
        return True

    def _reset_sde(self, n_envs: int) -> None:
        if self.use_sde:
            with th.no_grad():
                self.policy.reset_noise(n_envs)

    @property
    def _bootstraps(self) -> bool:
        """Whether the critic stands in for the rewards after a time limit."""
        return True

    def _start_rollout(self, env: VecEnv, n_steps: int) -> Callable[[int, Sequence[int]], bool] | None:
        """Unless the rollout is ``n_steps`` long: what tells its end, from its length and the envs just ended."""
        return None

    def _finish_rollout(self, actor: Actor, buffer: RolloutBuffer, starts: Any) -> np.ndarray:
        """Evaluate all the steps at once, and give the buffer their soft rewards. Returns the values that follow."""
        record, temperature, normalizer = actor.record, self.current_temperature, self._agent.normalizer
        rewards = rollout_buffers.write(buffer, record, starts, record.n_steps, last=True)
        normalizer.unseen_steps += rewards.size
        is_first = not normalizer.rewards.count
        due = normalizer.is_due or normalizer.rewards.is_surprised_by(rewards)
        if due and (real := record.real_rows()).size:
            self._measure_features(select_rows(flatten(select_rows(record.observations, slice(len(rewards)))), real))
        rollout = actor.rollout()
        if self._changes_rewards:
            fields = (
                rollout.observations,
                rollout.actions,
                rewards,
                record.next_observations(),
                rollout.terminated,
                rollout.info,
            )
            rewards = self._checked_rewards(Steps._make(map(flatten, fields))).reshape(rewards.shape)
        if due := due and real.size > 0:
            self._measure_rewards(rewards.ravel()[real], rollout.terminated.ravel()[real])

        actor.agent = self._agent
        rollout, values, log_probs, last_values = actor.evaluate(rollout)
        log_ratios = log_probs - actor.log_priors(rollout) if temperature > 0 else 0.0
        rewards = rewards - temperature * log_ratios
        if self._bootstraps:
            actor.add_final_values(rewards, self.gamma)
        if rollout.idle is not None:  # Each comes before its episode's first step, so no return includes it.
            rewards[rollout.idle] = 0
        self.last_rollout = rollout = rollout_buffers.complete(buffer, rollout, rewards, values, log_probs)
        self._estimate_advantages(rollout, buffer, last_values)
        if self._circles and (not temperature or is_auto(self.temperature)):
            fading = self._default_decay**2 if self.limits else (1 + self.num_timesteps / 1000) ** -0.5
            self._favour_rare_actions(rollout, buffer, _CIRCLING_BARRIER * fading)
        self.logger.record("train/temperature", temperature)
        if normalizer.rewards.count and (is_first or self.num_timesteps % _CHECKING_INTERVAL < rewards.size):
            self._check_symptoms(self._exploration(rollout, log_ratios))
        return last_values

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

    def _favour_rare_actions(self, rollout: Rollout, buffer: RolloutBuffer, weight: float) -> None:
        """Add the gradient of a log barrier, with this weight in deviations of the advantages."""
        if not (family := self._agent.family).parts:
            return
        log_probs = family.normalized(flatten(rollout.old_params)[:, : family.n_logits])
        n_allowed = np.stack([(log_probs[:, part] > FORBIDDEN / 2).sum(axis=1) for part in family.parts], axis=1)
        bonuses = barrier_advantages(pick(log_probs, family.columns(flatten(rollout.actions))), n_allowed)
        bonuses = (weight * bonuses).clip(max=_MOST_BONUS).sum(axis=1)
        buffer.advantages += buffer.advantages.std() * bonuses.reshape(buffer.advantages.shape)

    # The parts of an update.

    def _begin_update(self, used: np.ndarray | None = None) -> RolloutBatch:
        """Set the learning rate, and return the last rollout's steps, or those of them that ``used`` marks."""
        engine, rollout = self._engine_for_update(), self.last_rollout
        self._update_learning_rate(self.policy.optimizer)
        if rollout is not None and rollout.episode_starts is not self.rollout_buffer.episode_starts:
            rollout = used = None  # The buffer has been replaced or refilled since.
        # The critic's loss is in units of the reward squared, and the actor's in those of its advantages.
        scale = self._agent.normalizer.frame.value_scale or 1.0
        vars(self._agent)["critic_weight"] = scale ** (-2 if self.normalize_advantage else -1)
        return rollout_buffers.steps_of(rollout, self.rollout_buffer, engine.agent, used)

    def _fit_critic(self, batch: RolloutBatch, size: int | None = None) -> list[float]:
        """A step on the critic's squared error for each minibatch, which changes no weight that the actor uses."""
        if size is not None and self._agent.memory_shape:
            return [loss for rows in batch.minibatches(size, self._random.train) for loss in self._fit_critic(rows)]
        rows = slice(None) if size is None else self._random.train.permutation(batch.size)
        observations, returns = select_rows(batch.observations, rows), batch.returns[rows]
        return self._engine.regress("critic", observations, returns, size or batch.size, spared="actor")[0]

    def _check_step(self, kl: float, target: float, advice: str) -> None:
        slowed = is_schedule(self.learning_rate) and self._current_progress_remaining < 0.25
        self._symptoms.check_step(kl, target, advice, slowed, self._agent.memory_shape is not None)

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

    def _end_update(self, batch: RolloutBatch, losses: list[Losses], change: Change | None = None) -> None:
        """Ends an update."""
        if self._agent.declared:
            self._engine.update_targets(1.0)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._diagnose:
            for name, value in diagnose(
                batch, self._agent.family, losses, change or change_since(batch, self._engine)
            ).items():
                self.logger.record(f"train/{name}", value)


def with_rms_prop(policy_kwargs: dict[str, Any] | None, eps: float) -> dict[str, Any]:
    """A2C's ``use_rms_prop=True``. An optimizer named in ``policy_kwargs`` wins."""
    policy_kwargs = copy_kwargs("policy_kwargs", policy_kwargs)
    if "optimizer_class" in policy_kwargs:
        return policy_kwargs
    return {**policy_kwargs, "optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": eps}}
