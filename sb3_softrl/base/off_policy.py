"""The base of the Q-learning algorithms: soft targets, and gradient steps on a loss."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_softrl.agent.distributions import FORBIDDEN, Family
from sb3_softrl.agent.dueling import make_dueling
from sb3_softrl.agent.outputs import QOutputs
from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.agent.q_actions import QActions
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.base.fitting import fitting
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.offline_learning import check_result, hold_to_logs, learn_offline
from sb3_softrl.base.prior_model import normalizer_of
from sb3_softrl.base.replaying import ReplayingAlgorithm
from sb3_softrl.base.symptoms import Exploration
from sb3_softrl.common.arguments import FRACTION, GRADIENT_NORM, copy_kwargs, flag, integer, train_frequency
from sb3_softrl.common.observations import Observations, arrays_of, in_shape_of, map_arrays, network_space, select_rows
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.data.logged import require_dataset
from sb3_softrl.data.priorities import Priorities
from sb3_softrl.data.replay import ReplayBatch, Transitions
from sb3_softrl.data.replay_masks import plain_class
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.interface import QEngine, checked
from sb3_softrl.engines.selection import q_engine

SelfT = TypeVar("SelfT", bound="SoftOffPolicyAlgorithm")

# The targets of several gradient steps are computed together, up to about this many numbers of input.
_TARGET_BLOCK = 2**15
# The entropy is measured over at most this many steps for the logs, and over this many for a warning.
_RECENT_STEPS, _FEW_STEPS = 2048, 256
_MEASURING_INTERVAL = 2048


class SoftOffPolicyAlgorithm(ReplayingAlgorithm):
    """Fits Q for discrete actions to :meth:`loss` on a replay buffer, and acts by ``π = prior·exp((Q − V)/τ)``.

    The arguments are DQN's for the buffer, the target network and the optimizer, with SoftDQN's defaults, and these:

    :param learning_rate: By default it falls in a line from 2e-3 to a twentieth of that, over at least 100,000 steps.
    :param double_q: In the targets, take π from the online network, and only Q from the target network.
    :param prioritized_replay: Replay a step more often the larger its last error was.
    :param prioritized_replay_alpha: A step's priority is its error to this power.
    :param prioritized_replay_beta: The power of the importance weights at the start. It rises to 1 by the end.
    :param temperature: τ. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Train in standardised coordinates if the env's units are too large or small for a network.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces: ClassVar[tuple[type, ...]] = (spaces.Discrete, spaces.MultiDiscrete)
    _default_rate = 2e-3
    _value_span = 100.0
    # Whether the loss depends on the env's rewards.
    _reads_rewards: ClassVar[bool] = True
    _rules = SoftAlgorithm._rules | {
        "batch_size": integer(1),
        "buffer_size": integer(1),
        "double_q": flag,
        "gradient_steps": integer(-1),
        "learning_starts": integer(0),
        "max_grad_norm": GRADIENT_NORM,
        "optimize_memory_usage": flag,
        "prioritized_replay": flag,
        "prioritized_replay_alpha": FRACTION,
        "prioritized_replay_beta": FRACTION,
        "target_update_interval": integer(1),
        "tau": FRACTION,
        "train_freq": train_frequency,
    }
    _built_into = SoftAlgorithm._built_into | dict.fromkeys(
        ["buffer_size", "optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs"], "replay_buffer"
    )

    policy: Any
    action_space: Any
    target_update_interval: int
    max_grad_norm: float
    double_q: bool
    prioritized_replay: bool
    prioritized_replay_alpha: float
    prioritized_replay_beta: float
    _priorities: Priorities | None = None
    # During `learn_offline`, the gradient steps between two updates of the target network.
    _offline_interval: int | None = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: EnvArgument,
        *,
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
        target_update_interval: int = 500,
        max_grad_norm: float = 10.0,
        double_q: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        temperature: Schedulable = 0.3,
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
            replay_buffer_kwargs=copy_kwargs("replay_buffer_kwargs", replay_buffer_kwargs),
            optimize_memory_usage=optimize_memory_usage,
            temperature=temperature,
            prior=prior,
            engine=engine,
            autoscale=autoscale,
            settings={
                "target_update_interval": target_update_interval,
                "max_grad_norm": max_grad_norm,
                "double_q": double_q,
                "prioritized_replay": prioritized_replay,
                "prioritized_replay_alpha": prioritized_replay_alpha,
                "prioritized_replay_beta": prioritized_replay_beta,
            },
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self._n_calls = 0
        # The Q-values and log prior of the states last acted in, and how many of them no log or update has seen.
        self._recent: deque[tuple[np.ndarray, np.ndarray | None]] = deque(maxlen=_RECENT_STEPS)
        self._unlogged_steps = self._untrained_steps = 0
        if _init_setup_model:
            self._setup_model()

    # What a subclass writes.

    def loss(self, now: QOutputs, batch: ReplayBatch) -> th.Tensor:
        """What one gradient step minimises: a tensor with a number for each row, whose mean is taken, or with one.

        Here, and so in SoftDQN, it is the squared error.

        :param now: The Q-network's present outputs, with gradients.
        :param batch: The steps, as tensors.
        """
        return (now.q - batch.targets).square()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` steps on the loss. Extend it to do something once per update.

        Called on its own, on a filled buffer, it counts ``target_update_interval`` in gradient steps.
        """
        buffer = self._begin_update()
        # The target network stands still meanwhile, so one pass through it serves a block of steps.
        block = 1
        if gradient_steps > 1 and replay.is_stock(buffer):
            row_size = sum(array[0, 0].size for array in arrays_of(buffer.observations))
            block = max(1, _TARGET_BLOCK // (batch_size * self.n_steps * row_size))
        loss, done, interval = 0.0, 0, self._offline_interval or self.target_update_interval
        while done < gradient_steps:
            n_steps = min(
                block, gradient_steps - done, block if self._collecting else interval - self._n_calls % interval
            )
            loss += self._replay(batch_size * n_steps, batch_size)
            done += n_steps
            if not self._collecting:
                self._n_calls += n_steps
                if self._n_calls % interval == 0:
                    self._update_target(self.tau)
        self._n_updates += gradient_steps
        self._untrained_steps = 0
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", loss / max(gradient_steps, 1))

    # The parts of an update.

    def _begin_update(self) -> ReplayBuffer:
        self._refresh(acting=self._unwatched)
        if self.replay_buffer is None or self.replay_buffer.size() == 0:
            raise ValueError("The replay buffer is empty: call learn() or load_replay_buffer() before train()")
        if not hasattr(self, "_logger"):
            self._logger = Logger(None, [])
        scaler = self._autoscaler
        if not self._offline_interval and scaler.is_due(_MEASURING_INTERVAL) and replay.has_arrays(self.replay_buffer):
            # A buffer that was filled in another way is measured whole.
            n_steps = scaler.unseen_steps if scaler.statistics.count else math.inf
            if self._see(replay.newest(self.replay_buffer, n_steps, self._vec_normalize_env)):
                self._after_rescaling()
        self._update_learning_rate(self.policy.optimizer, whole=bool(self._offline_interval))
        return self.replay_buffer

    def _after_rescaling(self) -> None:
        self._update_target(1.0)

    def _update_target(self, rate: float) -> None:
        self._engine.update_target(rate)

    def _replay(self, size: int, batch_size: int) -> float:
        """Draw ``size`` steps, and take a gradient step on each ``batch_size`` of them. Returns the summed loss."""
        if not self.prioritized_replay:
            data = self._sample(size)
            return self._descend(data, self._targets(data, size), batch_size)[0]
        if self._priorities is None or not self._priorities.serves(self.replay_buffer):
            self._check_priorities(plain_class(self.replay_buffer), self.replay_buffer.optimize_memory_usage)
            self._priorities = Priorities(self.replay_buffer)
        beta = 1 - (1 - self.prioritized_replay_beta) * self._current_progress_remaining
        rows, weights = self._priorities.draw(size, beta, self._random.train)
        data = self._sample(size, rows)
        weighted = data._replace(weights=weights if data.weights is None else weights * data.weights)
        loss, errors = self._descend(weighted, self._targets(data, size), batch_size)
        errors = errors if data.weights is None else errors * data.weights
        self._priorities.update(rows, errors, self.prioritized_replay_alpha)
        return loss

    def _sample(self, size: int, rows: np.ndarray | None = None) -> Transitions:
        """Steps whose actions are columns of Q."""
        normalizer, rng = normalizer_of(self) if self._offline_interval else self._vec_normalize_env, self._random.train
        data = replay.sample(self.replay_buffer, size, self.n_steps, self.gamma, normalizer, rng, rows)
        return data if data.actions.ndim == 1 else data._replace(actions=self._layout.columns(data.actions))

    @cached_property
    def _layout(self) -> QActions:
        return QActions(self.action_space)

    def _log_prior(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray | None:
        """For each column of Q. Masks, and most priors, go by the components of an action."""
        log_prior = self._prior.log_probs(observations, masks)
        if log_prior is None or self._layout.joint is None or len(self._prior.parts) == 1:
            return log_prior
        return self._layout.joint.spread(log_prior)

    @property
    def _network_temperature(self) -> float:
        """The τ that turns the network's Q into π."""
        return self.current_temperature

    def _targets(self, data: Transitions, size: int) -> np.ndarray:
        """``y = r + γ·V(s')``, from the target network."""
        log_prior = self._log_prior(data.next_observations, data.next_masks)
        if self.double_q or self._layout.factored:
            values = self._bootstrap(data.next_observations, log_prior)[2]
        else:
            values = self._engine.target_values(data.next_observations, self._network_temperature, log_prior)
        return (data.rewards + data.discounts * values).astype(np.float32, copy=False)

    def _bootstrap(self, observations: Observations, log_prior: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The target network's Q, the Q that gives π, and ``V = E_π[Q_target − τ·log(π/prior)]``."""
        layout, temperature = self._layout, self._network_temperature
        q = self._engine.q_values(observations, target=True)
        if not self.double_q:
            return q, q, layout.values(q, temperature, log_prior)
        online = self._engine.q_values(observations)  # For its π, τ·log(π/prior) = Q_online − V_online.
        gap = np.einsum("ij,ij->i", layout.policy(online, temperature, log_prior), q - online)
        return q, online, layout.values(online, temperature, log_prior) + gap

    def _descend(self, data: Transitions, targets: np.ndarray, batch_size: int) -> tuple[float, np.ndarray]:
        """A gradient step on each ``batch_size`` rows. Returns the summed loss, and each row's ``Q(s, a) − target``."""
        if type(self).loss is SoftOffPolicyAlgorithm.loss:
            actions = data.actions[: len(targets)]
            return self._engine.regress(
                data.observations, actions, targets, data.weights, self.max_grad_norm, batch_size
            )
        starts = range(0, len(targets), batch_size)
        steps = [self._descend_own_loss(data, targets, slice(start, start + batch_size)) for start in starts]
        return sum(loss for loss, _ in steps), np.concatenate([errors for _, errors in steps])

    def _descend_own_loss(self, data: Transitions, targets: np.ndarray, rows: slice) -> tuple[float, np.ndarray]:
        engine, weights = self._engine, None if data.weights is None else data.weights[rows]
        # A loss need not know of weights, so it never sees a row that cannot be used.
        errors = np.zeros(rows.stop - rows.start, np.float32)
        usable = np.arange(len(errors)) if weights is None else np.flatnonzero(weights)
        kept = rows.start + usable
        here, there = (
            in_shape_of(self.observation_space, select_rows(one, kept))
            for one in (data.observations, data.next_observations)
        )
        fields = here, data.actions[kept], data.rewards[kept], data.discounts[kept], there, targets[kept]
        batch = ReplayBatch._make(map_arrays(engine.tensor, field) for field in fields)

        def loss(q_of: Callable[[Observations], th.Tensor]) -> th.Tensor:
            def outputs(observations: Observations, masks: np.ndarray | None) -> tuple[th.Tensor, th.Tensor | None]:
                log_prior = self._log_prior(observations, None if masks is None else masks[kept])
                return q_of(observations), None if log_prior is None else engine.tensor(log_prior)

            sources = partial(outputs, here, data.masks), partial(outputs, there, data.next_masks)
            now = QOutputs(*sources, batch.actions, self._network_temperature, self._layout.parts)
            total = checked(
                self.loss(now, batch), len(kept), None if weights is None else engine.tensor(weights[usable])
            )
            errors[usable] = now.q.detach().cpu().numpy() - targets[kept]
            return total

        return engine.descend(loss, self.max_grad_norm) if len(kept) else 0.0, errors

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._update_target(self.tau)

    def _recent_states(self, n_steps: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The Q-values and the log prior of the last steps."""
        recent = list(islice(reversed(self._recent), n_steps))
        q = np.concatenate([values for values, _ in recent])
        if recent[0][1] is None:
            return q, None
        return q, np.concatenate([np.zeros_like(one) + (0 if log is None else log) for one, log in recent])

    def _entropy(self, n_steps: int) -> float:
        """The policy's mean entropy over the last steps."""
        return float(self._family.entropy(self._logits(*self._recent_states(n_steps))).mean())

    def _exploration(self) -> Exploration | None:
        if len(self._recent) < _FEW_STEPS:
            return None
        q, log_prior = self._recent_states(_FEW_STEPS)
        logits = self._logits(q, log_prior)
        entropy, initial = (float(self._family.entropy(one).mean()) for one in (logits, self._logits(0 * q, log_prior)))
        pull = 0.0 if log_prior is None else self._layout.policy(logits, 1, None) * np.maximum(log_prior, FORBIDDEN)
        bonus = self.current_temperature * (entropy + float(np.sum(pull)) / len(q))
        return Exploration(bonus, None if getattr(self, "exploration_rate", 0) else entropy, initial)

    def dump_logs(self) -> None:
        """Write the logs."""
        self.logger.record("train/temperature", self.current_temperature)
        if self._unlogged_steps:
            self.logger.record("train/entropy", self._entropy(self._unlogged_steps))
        self._unlogged_steps = 0
        super().dump_logs()

    # Set-up.

    def _excluded_save_params(self) -> list[str]:
        passing = ["_family", "_last_masks", "_recent", "_unlogged_steps", "_untrained_steps"]
        passing += ["_collecting", "_offline_interval", "_unwatched", "_layout", "_priorities"]
        return [*super()._excluded_save_params(), *passing]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if (type(self).loss, type(self).train) == (SoftOffPolicyAlgorithm.loss, SoftOffPolicyAlgorithm.train):
            raise TypeError(f"{type(self).__name__} must define loss(self, now, batch)")
        if self.prioritized_replay:
            self._check_priorities(self.replay_buffer_class or ReplayBuffer, self.optimize_memory_usage)

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name.endswith("LstmPolicy") and policy_name not in self.policy_aliases:
            raise ValueError(
                f"{type(self).__name__} replays single steps, so it has no {policy_name}. Use KLPPO, TRPO, SoftPG or "
                "REINFORCE, or stack frames with VecFrameStack."
            )
        return super()._get_policy_from_name(policy_name)

    def _check_priorities(self, buffer_class: type, compact: bool) -> None:
        if buffer_class not in (ReplayBuffer, DictReplayBuffer) or compact:
            other = "optimize_memory_usage=True" if compact else f"replay_buffer_class={buffer_class.__name__}"
            raise ValueError(f"prioritized_replay=True draws from SB3's plain buffers: leave out either it or {other}")

    def _build_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        if isinstance(self.action_space, spaces.Box):
            return super()._build_policy(policy_class, policy_kwargs)
        others = {name: value for name, value in policy_kwargs.items() if name != "dueling"}
        both = network_space(self.observation_space), spaces.Discrete(self._layout.width)
        policy = policy_class(*both, self.lr_schedule, **others)
        if flag("dueling", policy_kwargs.get("dueling", False)):
            make_dueling(policy, self.lr_schedule(1))
        return policy

    def _prior_parts(self, model: Any) -> Sequence[slice]:
        both_joint = self._layout.joint is not None and getattr(getattr(model, "_layout", None), "joint", None)
        return self._layout.parts if both_joint else super()._prior_parts(model)

    def _build_engine(self) -> QEngine:
        if self.n_envs > self.target_update_interval:
            self._warn_once(
                f"The number of environments used is greater than target_update_interval ({self.n_envs} against "
                f"{self.target_update_interval}), so the target network is updated every {self.n_envs} steps."
            )
        self._family: Family = self._layout.family
        return q_engine(self.policy, self.observation_space, self.engine)

    def _run_networks(self, observations: Any) -> Any:
        return self.q_net(observations)

    def _value_networks(self) -> list[th.nn.Module]:
        return [self.q_net]

    @property
    def _value_terms(self) -> int:
        return 1 if isinstance(self.action_space, spaces.Box) else len(self._layout.parts)

    @property
    def q_net(self) -> QNetwork:
        """The Q-network."""
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        """The target network."""
        return self.policy.q_net_target

    # Learning without an env.

    def learn_offline(
        self: SelfT,
        dataset: Dataset,
        gradient_steps: int = 20_000,
        *,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool | None = None,
    ) -> SelfT:
        """Train on a dataset alone, and return the model. Give it as ``prior`` a model that has imitated the dataset.

        From then on that prior forbids the actions that are too rare in the dataset to be judged. The target network is
        updated every ``target_update_interval`` gradient steps, and at least 200 times.

        :param dataset: Steps with rewards. The model's own replay buffer is left as it is.
        :param gradient_steps: How many to take. Each counts as a timestep, for schedules and callbacks.
        :param callback: SB3 callbacks.
        :param reset_num_timesteps: ``False`` continues the count.
        :param progress_bar: Show one. By default a terminal does.
        """
        data = require_dataset("dataset", dataset)
        if isinstance(self.action_space, spaces.Box):
            raise TypeError(
                f"{type(self).__name__} takes no prior, so nothing would hold it to the logged actions. For Box "
                "actions, use KLPPO's imitate."
            )
        if self._reads_rewards and data.rewards is None:
            raise ValueError("The dataset has no rewards: name their column with reward=, or use imitate")
        if getattr(normalizer_of(self), "norm_reward", False) and self._reads_rewards:
            raise ValueError("learn_offline takes rewards in their own units: pass VecNormalize norm_reward=False")
        rewards, collecting = data.rewards if self._reads_rewards else None, self._collecting
        with fitting(self, data, rewards, gradient_steps, callback, reset_num_timesteps, progress_bar) as fit:
            hold_to_logs(self, data)
            try:
                self._collecting = False
                learn_offline(
                    self, data, fit, type(self).loss is SoftOffPolicyAlgorithm.loss and not self._has_own("train")
                )
            finally:
                self._collecting = collecting
        if self._reads_rewards and self.num_timesteps:
            check_result(self, data)
        return self

    # Acting.

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        log_prior = self._log_prior(self._last_obs, self._last_masks)
        rng = self._random.train
        if self.num_timesteps < learning_starts:
            actions = self._any_allowed(log_prior, n_envs, rng)
        else:
            q = self._engine.q_values(self._last_obs)
            self._recent.append((q, log_prior))
            self._untrained_steps += 1
            self._unlogged_steps += 1
            actions = self._explore(q, log_prior, rng)
        joint = self._layout.joint
        return self._family.to_env(actions), actions if joint is None else joint.codes[actions]

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if deterministic:
            return super()._choose(observations, masks, deterministic)
        q, log_prior = self._refresh(acting=True).q_values(observations), self._log_prior(observations, masks)
        return self._family.to_env(self._explore(q, log_prior, self._random.predict))

    def _explore(self, q: np.ndarray, log_prior: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Sample π."""
        if (temperature := self._network_temperature) > 0 and not self._layout.factored:
            return self._engine.sample(q if log_prior is None else q + temperature * log_prior, temperature, rng)
        return self._family.sample(self._logits(q, log_prior), rng)

    def _any_allowed(self, log_prior: np.ndarray | None, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        draws = rng.random((n_rows, self._layout.width))
        return self._family.mode(draws if log_prior is None else np.where(log_prior > -np.inf, draws, -1))

    def _logits(self, q: np.ndarray, log_prior: np.ndarray | None) -> np.ndarray:
        """``log π`` up to a constant."""
        return np.maximum(
            self._layout.logits(q.astype(np.float64), self._network_temperature, log_prior), FORBIDDEN
        ).astype(np.float32)

    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        q = self._refresh(acting=True).q_values(observations)
        return self._family, self._logits(q, self._log_prior(observations, masks))

    def q_values(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """Q(observation, ·): (n_actions,), or (n, n_actions) for a batch. A masked action has ``-inf``.

        A MultiDiscrete action's combinations are in C order. Over 1,024 of them, Q is a sum of one term for each
        component, and these are the terms, laid out like a mask.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        q = self._refresh(acting=True).q_values(observations)
        if masks is not None:
            q = np.where(masks if self._layout.joint is None else self._layout.joint.spread(~masks) == 0, q, -np.inf)
        return q if batched else q[0]

    def soft_value(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """``V = τ·log Σₐ prior·exp(Q/τ)``: a scalar, or (n,) for a batch."""
        observations, masks, batched = self._read_query(observation, action_masks)
        q = self._refresh(acting=True).q_values(observations)
        values = self._layout.values(q, self._network_temperature, self._log_prior(observations, masks))
        return values if batched else values[0]
