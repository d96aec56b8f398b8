"""The base of the Q-learning algorithms: soft targets, and gradient steps on a loss."""

from collections import deque
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_softrl.agent.batches import ReplayBatch
from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.edges import last_layer
from sb3_softrl.agent.outputs import QOutputs
from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.agent.q_actions import QActions
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.agent.q_networks import extend
from sb3_softrl.base.fitting import Fit
from sb3_softrl.base.model import EnvArgument, given
from sb3_softrl.base.offline_learning import hold_to_logs
from sb3_softrl.base.replaying import ReplayingAlgorithm
from sb3_softrl.base.symptoms import Exploration
from sb3_softrl.common.arguments import FRACTION, GRADIENT_NORM, flag, is_auto
from sb3_softrl.common.arrays import Array, as_numpy, astype, like
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, in_shape_of, map_arrays, network_space, select_rows
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.data.priorities import Priorities
from sb3_softrl.data.replay import Transitions
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.interface import checked

# The targets of several gradient steps are computed together, up to about this many numbers of input.
_TARGET_BLOCK = 2**15
# The entropy is measured over at most this many steps for the logs, and over this many for a warning.
_RECENT_STEPS, _FEW_STEPS = 2048, 256
# Each update of the target network carries the rewards one step further, so a fit to a dataset has at least this many.
_FEWEST_BACKUPS = 200
# Its level is fitted on this many steps, except in this last share of the fit, where their noise would stay in it.
_LEVEL_STEPS, _SETTLING = 1024, 0.2
_LONGEST_CALL = 50


class SoftOffPolicyAlgorithm(ReplayingAlgorithm):
    """Fits Q for discrete actions to :meth:`loss` on a replay buffer, and acts by ``π = prior·exp((Q − V)/τ)``.

    The arguments are DQN's for the buffer, the target network and the optimizer, and these:

    :param learning_rate: By default it falls in a line from 2e-3 to a twentieth of that, over at least 100,000 steps.
    :param double_q: In the targets, take π from the online network, and only Q from the target network.
    :param prioritized_replay: Replay a step more often the larger its last error was.
    :param prioritized_replay_alpha: A step's priority is its error to this power.
    :param prioritized_replay_beta: The power of the importance weights at the start. It rises to 1 by the end.
    :param temperature: τ. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces: ClassVar[tuple[type, ...]] = (spaces.Discrete, spaces.MultiDiscrete)
    _default_rate = 2e-3
    _rules = ReplayingAlgorithm._rules | {
        "double_q": flag,
        "max_grad_norm": GRADIENT_NORM,
        "prioritized_replay": flag,
        "prioritized_replay_alpha": FRACTION,
        "prioritized_replay_beta": FRACTION,
    }

    policy: Any
    action_space: Any
    _agent: QAgent
    max_grad_norm: float
    double_q: bool
    prioritized_replay: bool
    prioritized_replay_alpha: float
    prioritized_replay_beta: float
    _priorities: Priorities | None = None
    # During `learn_offline`, the gradient steps between two updates of the target network.
    _offline_interval = 0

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
        super().__init__(**given(locals()))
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
        buffer = self._begin_update(whole=self._offline)
        # The target network stands still meanwhile, so one pass through it serves a block of steps.
        block = 1
        if gradient_steps > 1 and replay.is_stock(buffer):
            row_size = sum(array[0, 0].size for array in arrays_of(buffer.observations))
            block = max(1, _TARGET_BLOCK // (batch_size * self._backup_steps * row_size))
        loss, done, interval = 0.0, 0, self._offline_interval if self._offline else self.target_update_interval
        while done < gradient_steps:
            n_steps = min(
                block, gradient_steps - done, block if self._collecting else interval - self._n_calls % interval
            )
            loss += self._replay(batch_size * n_steps, batch_size)
            done += n_steps
            if not self._collecting:
                self._n_calls += n_steps
                if self._n_calls % interval == 0:
                    self._engine.update_targets(self.tau)
        self._n_updates += gradient_steps
        self._untrained_steps = 0
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", loss / max(gradient_steps, 1))

    # The parts of an update.

    def _replay(self, size: int, batch_size: int) -> float:
        """Draw ``size`` steps, and take a gradient step on each ``batch_size`` of them. Returns the summed loss."""
        if not self.prioritized_replay:
            data = self._sample(size)
            return self._descend(data, self._targets(data, size), batch_size)[0]
        if self._priorities is None or not self._priorities.serves(self.replay_buffer):
            self._check_priorities(replay.plain_class(self.replay_buffer), self.replay_buffer.optimize_memory_usage)
            self._priorities = Priorities(self.replay_buffer)
        beta = 1 - (1 - self.prioritized_replay_beta) * self._current_progress_remaining
        rows, weights = self._priorities.draw(size, beta, self._random.train)
        data = self._sample(size, rows)
        weighted = data._replace(weights=weights if data.weights is None else weights * data.weights)
        loss, errors = self._descend(weighted, self._targets(data, size), batch_size)
        errors = as_numpy(errors) if data.weights is None else as_numpy(errors) * data.weights
        self._priorities.update(rows, errors, self.prioritized_replay_alpha)
        return loss

    @property
    def _backup_steps(self) -> int:
        return self.n_steps

    def _sample(self, size: int, rows: np.ndarray | None = None) -> Transitions:
        """Steps whose actions are columns of Q."""
        rows = replay.draw_rows(self.replay_buffer, size, self._random.train) if rows is None else rows
        data = self._read(rows, self._backup_steps)
        return data if data.actions.ndim == 1 else data._replace(actions=self._agent.layout.columns(data.actions))

    def _as_played(self, actions: np.ndarray) -> np.ndarray:
        return super()._as_played(self._agent.family.from_buffer(actions))

    @property
    def _network_temperature(self) -> float:
        """The τ that turns the network's Q into π."""
        return self.current_temperature

    def _inform_agent(self) -> None:
        self._agent.__dict__["temperature"] = self._network_temperature

    def _targets(self, data: Transitions, size: int) -> Array:
        """``y = r + γ·V(s')``, from the target network."""
        values = self._bootstrap(
            data.next_observations, self._agent.log_prior(data.next_observations, data.next_masks)
        )[2]
        return astype(like(values, data.rewards) + like(values, data.discounts) * values, np.float32)

    def _bootstrap(self, observations: Observations, log_prior: np.ndarray | None) -> tuple[Array, ...]:
        """The target network's Q, the Q that gives π, and ``V = E_π[Q_target − τ·log(π/prior)]``."""
        engine, temperature = self._engine, self._agent.temperature
        q, *online = engine.evaluate(["q_target", "q"] if self.double_q else ["q_target"], observations)
        guide = online[0] if online else q
        values = engine.soft_values(guide, temperature, log_prior)
        if online:  # For its π, τ·log(π/prior) = Q_online − V_online.
            values = values + (self._agent.layout.policy(guide, temperature, log_prior) * (q - guide)).sum(axis=1)
        return q, guide, values if self._value_bounds is None else values.clip(*self._value_bounds)

    def _descend(self, data: Transitions, targets: Array, batch_size: int) -> tuple[float, Array]:
        """A gradient step on each ``batch_size`` rows. Returns the summed loss, and each row's ``Q(s, a) − target``."""
        if type(self).loss is SoftOffPolicyAlgorithm.loss:
            picks, norm = data.actions[: len(targets)], self.max_grad_norm
            losses, errors = self._engine.regress(
                "q", data.observations, targets, batch_size, norm, picks, data.weights
            )
            return sum(losses), errors
        starts, targets = range(0, len(targets), batch_size), th.as_tensor(targets)
        steps = [self._descend_own_loss(data, targets, slice(start, start + batch_size)) for start in starts]
        return sum(loss for loss, _ in steps), th.cat([errors for _, errors in steps])

    def _descend_own_loss(self, data: Transitions, targets: th.Tensor, rows: slice) -> tuple[float, th.Tensor]:
        engine, weights, errors = (
            self._engine,
            None if data.weights is None else data.weights[rows],
            th.zeros_like(targets[rows]),
        )
        # A loss need not know of weights, so it never sees a row that cannot be used.
        usable = np.arange(len(errors)) if weights is None else np.flatnonzero(weights)
        if not len(kept := rows.start + usable):
            return 0.0, errors
        steps = Transitions._make(
            None if field is None else select_rows(field, kept) for field in data._replace(follows=None)
        )
        states = tuple(
            in_shape_of(self.observation_space, one) for one in (steps.observations, steps.next_observations)
        )
        fields = {
            name: getattr(steps, name) for name in ("actions", "rewards", "discounts", "masks", "next_masks", "info")
        }
        tensors = {name: None if field is None else map_arrays(engine.tensor, field) for name, field in fields.items()}
        here, there = map(engine.shown, states)
        batch = ReplayBatch(observations=here, next_observations=there, targets=targets[kept], **tensors)
        now = QOutputs(self._agent, engine.forward, states, (steps.masks, steps.next_masks), batch.actions)
        loss = checked(self.loss(now, batch), len(kept), None if weights is None else engine.tensor(weights[usable]))
        errors[usable] = now.q.detach() - batch.targets
        engine.step(loss, self.max_grad_norm)
        return loss.item(), errors

    def _on_step(self) -> None:
        self._n_calls += 1
        self._inform_agent()
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._engine.update_targets(self.tau)

    def _recent_states(self, n_steps: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The Q-values and the log prior of the last steps."""
        recent = list(islice(reversed(self._recent), n_steps))
        q = np.concatenate([values for values, _ in recent])
        if recent[0][1] is None:
            return q, None
        return q, np.concatenate([np.zeros_like(one) + (0 if log is None else log) for one, log in recent])

    def _entropy(self, n_steps: int) -> float:
        """The policy's mean entropy over the last steps."""
        return float(self._agent.family.entropy(self._agent.logits(*self._recent_states(n_steps))).mean())

    def _exploration(self) -> Exploration | None:
        if len(self._recent) < _FEW_STEPS:
            return None
        q, log_prior = self._recent_states(_FEW_STEPS)
        logits = self._agent.logits(q, log_prior)
        entropy, initial = (
            float(self._agent.family.entropy(one).mean()) for one in (logits, self._agent.logits(0 * q, log_prior))
        )
        pull = (
            0.0 if log_prior is None else self._agent.layout.policy(logits, 1, None) * np.maximum(log_prior, FORBIDDEN)
        )
        bonus = self.current_temperature * (entropy + float(np.sum(pull)) / len(q))
        return Exploration(bonus, None if getattr(self, "exploration_rate", 0) else entropy, initial)

    def dump_logs(self) -> None:
        """Write the logs."""
        self.logger.record("train/temperature", self.current_temperature)
        if self._unlogged_steps and (self.logger.output_formats or self._custom_logger):
            self.logger.record("train/entropy", self._entropy(self._unlogged_steps))
        self._unlogged_steps = 0
        super().dump_logs()

    # Set-up.

    def _excluded_save_params(self) -> list[str]:
        passing = ["_offline_interval", "_priorities", "_recent", "_unlogged_steps", "_untrained_steps"]
        return [*super()._excluded_save_params(), *passing]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if (type(self).loss, type(self).train) == (SoftOffPolicyAlgorithm.loss, SoftOffPolicyAlgorithm.train):
            raise TypeError(f"{type(self).__name__} must define loss(self, now, batch)")
        if self.prioritized_replay:
            self._check_priorities(self.replay_buffer_class or ReplayBuffer, self.optimize_memory_usage)

    def _check_priorities(self, buffer_class: type, compact: bool) -> None:
        if buffer_class not in (ReplayBuffer, DictReplayBuffer) or compact:
            other = "optimize_memory_usage=True" if compact else f"replay_buffer_class={buffer_class.__name__}"
            raise ValueError(f"prioritized_replay=True draws from SB3's plain buffers: leave out either it or {other}")

    def _make_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        others = dict(policy_kwargs)
        own = {name: flag(name, others.pop(name, False)) for name in ("dueling", "layer_norm")}
        both = network_space(self.observation_space), spaces.Discrete(QActions(self.action_space).width)
        policy = policy_class(*both, self.lr_schedule, **others)
        if any(own.values()):
            extend(policy, self.lr_schedule(1), **own)
        return policy

    def _build_agent(self, policy: Any) -> QAgent:
        if self.n_envs > self.target_update_interval:
            self._warn_once(
                f"The number of environments used is greater than target_update_interval ({self.n_envs} against "
                f"{self.target_update_interval}), so the target network is updated every {self.n_envs} steps."
            )
        return QAgent(policy, self.observation_space, self.action_space)

    @property
    def q_net(self) -> QNetwork:
        """The Q-network."""
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        """The target network."""
        return self.policy.q_net_target

    # Learning without an env.

    def _fit_offline(self, fit: Fit, data: Dataset) -> None:
        self._prior_cutoff = hold_to_logs(self.get_agent(), data)
        total, regresses = (
            self._total_timesteps,
            not (self._has_own("train") or type(self).loss is not SoftOffPolicyAlgorithm.loss),
        )
        self._offline_interval = interval = min(self.target_update_interval, max(total // _FEWEST_BACKUPS, 1))
        while n_steps := fit.claim(min(_LONGEST_CALL, interval - self._n_calls % interval)):
            self.train(gradient_steps=n_steps, batch_size=self.batch_size)
            if regresses and self._n_calls % interval == 0 and self._current_progress_remaining > _SETTLING:
                self._fit_level()
            fit.log_at_intervals("train/loss", n_steps)

    @th.no_grad()
    def _fit_level(self) -> None:
        """Move the last layer's bias by the mean error against the new targets, which is its least-squares step.

        Gradient steps would build the values' common level in the hidden layers. Their noise then grows with it, the
        soft maximum turns noise into a higher level, and with no new steps to correct it that can go on without bound.
        """
        agent, steps = self._agent, self._sample(_LEVEL_STEPS)
        q = agent.layout.taken(agent.outputs("q", steps.observations), steps.actions[:_LEVEL_STEPS])
        require_finite("mean error", error := float((as_numpy(self._targets(steps, _LEVEL_STEPS)) - q).mean()))
        for layer in last_layer(self.q_net):
            if (bias := layer.get_parameter("bias")).requires_grad:
                bias.add_(error / agent.value_terms / (agent.normalizer.frame.value_scale or 1))

    @property
    def _step_bonus(self) -> float:
        """Under a prior, a soft value lies between the mean and the maximum of Q, whatever τ is."""
        return self.current_temperature if self.prior is None and not is_auto(self.temperature) else 0.0

    # Acting.

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        agent = self._agent
        log_prior, joint = agent.log_prior(self._last_obs, self._last_masks), agent.layout.joint
        actions = self._choose(log_prior, n_envs, self.num_timesteps < learning_starts)
        return agent.family.to_env(actions), actions if joint is None else joint.codes[actions]

    def _choose(self, log_prior: np.ndarray | None, n_envs: int, warming_up: bool) -> np.ndarray:
        if warming_up:
            return self._agent.any_allowed(log_prior, n_envs, self._random.train)
        q = self._engine.outputs("q", self._last_obs)
        self._recent.append((q, log_prior))
        self._untrained_steps += 1
        self._unlogged_steps += 1
        return self._agent.draw(q, log_prior, self._random.train)

    def _plain_q(self, q: np.ndarray, log_prior: np.ndarray | None) -> np.ndarray:
        """``r + γ·V(s')``, from the network's outputs."""
        return q

    def q_values(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """Q(observation, ·): (n_actions,), or (n, n_actions) for a batch. A masked action has ``-inf``.

        A MultiDiscrete action's combinations are in C order. Over 1,024 of them, Q is a sum of one term for each
        component, and these are the terms, laid out like a mask.
        """
        agent, observations, masks, batched = self._read_query(observation, action_masks)
        q = self._plain_q(agent.outputs("q", observations), agent.log_prior(observations, masks))
        joint = agent.layout.joint
        if masks is not None:
            q = np.where(masks if joint is None else joint.spread(~masks) == 0, q, -np.inf)
        return q if batched else q[0]

    def soft_value(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """``V = τ·log Σₐ prior·exp(Q/τ)``: a scalar, or (n,) for a batch."""
        agent, observations, masks, batched = self._read_query(observation, action_masks)
        q, log_prior = agent.outputs("q", observations), agent.log_prior(observations, masks)
        values = agent.layout.values(q, agent.temperature, log_prior)
        return values if batched else values[0]
