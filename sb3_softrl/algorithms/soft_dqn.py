"""Soft Q-learning for Discrete and MultiDiscrete actions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy, MultiInputPolicy

from sb3_softrl.agent.distributions import by_part
from sb3_softrl.agent.holding import with_holds
from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.algorithms.kl_ppo import imitation_of
from sb3_softrl.base import SoftOffPolicyAlgorithm
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.offline_learning import scarcity, temperature_for
from sb3_softrl.base.replaying import STOCK_BUFFERS
from sb3_softrl.common.arguments import FRACTION, integer, is_auto, number, optional, or_auto
from sb3_softrl.common.arrays import Array, astype, library, like, pick
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.estimators.returns import tree_backup
from sb3_softrl.estimators.soft_maximum import soft_maximum
from sb3_softrl.objectives import adapt_temperature

__all__ = ["SoftDQN"]

# The change in log τ per step of the env, when the entropy is off by its whole range.
_ENTROPY_GAIN = 0.005
# A longer pause between updates changes τ no more than this many steps do.
_STEERED_STEPS = 128
# With temperature="auto", the network's τ is this share of the mean gap between a state's best and worst action. It is
# measured on this many steps, once in this many gradient steps.
_GAP_SHARE, _MEASURED_STEPS, _MEASURING_INTERVAL = 0.1, 256, 32
# Munchausen's term then counts an action as at most this many of the network's τ below the state's value.
_MOST_REGRET = 20.0
# Rewards are rare if under this share of them differs from the rest, and under this share of steps ends an episode.
_RARE = 0.1
# What None stands for, by the kind of temperature.
_WITH_AUTO = {"munchausen": 0.9, "n_steps": 8, "exploration_final_eps": 0.01}
_NETWORK_WITH_AUTO = {"net_arch": [128, 128], "layer_norm": True}
_WITH_A_NUMBER = {"munchausen": 0.0, "n_steps": 1, "exploration_final_eps": 0.0, "exploration_fraction": 0.1}
# With exploration_fraction=None, ε falls over this share of the budget, or over this many steps if they are more.
_EXPLORING_SHARE, _FEWEST_EXPLORING = 0.3, 10_000
_USUAL_BUDGET = 100_000
# It then stays at one random action an episode, or at the share of episodes that are stuck, but at most at this. It
# falls again over this last share of the budget.
_MOST_LASTING, _SETTLING_SHARE = 0.3, 1 / 3
# The share of stuck episodes is a moving mean over about this many.
_STUCK_EPISODES = 20
# In `learn_offline`, weights decay as in AdamW: by this times the dataset's features per step, or at most by this.
_DECAY, _MOST_DECAY = 700.0, 2.0


class SoftDQN(SoftOffPolicyAlgorithm):
    """Regresses Q on ``r + γ·V(s')`` with ``V = τ·log Σₐ prior·exp(Q/τ)``, and acts by ``π = prior·exp((Q − V)/τ)``.

    It takes the arguments of SB3's DQN, and these. ``n_steps > 1`` is a tree backup, and
    ``policy_kwargs`` also takes ``dueling`` and ``layer_norm``. Unless they are given, ``munchausen``, ``n_steps`` and
    ``exploration_final_eps`` are 0.9, 8 and 0.01 with ``temperature="auto"``, and otherwise 0, 1 and 0. Unless
    ``net_arch`` is given, the MLP then has two layers of 128 with LayerNorm, and otherwise is SB3's.

    :param learning_rate: By default it falls in a line from 2e-3 to a twentieth of that, over at least 100,000 steps.
    :param exploration_fraction: With ``"auto"``, by default 30% of the budget, or 10,000 steps if they are more.
        Where episodes are short, ε then stays at about one random action in each, until the budget's last third.
    :param target_entropy: Adapt τ, from ``temperature`` on, so that the policy has this entropy, in nats.
    :param munchausen: α, the weight of the log-policy that Munchausen DQN adds to the reward. 0 turns it off.
    :param double_q: In the targets, take π from the online network, and only Q from the target network.
    :param prioritized_replay: Replay a step more often the larger its last error was.
    :param prioritized_replay_alpha: A step's priority is its error to this power.
    :param prioritized_replay_beta: The power of the importance weights at the start. It rises to 1 by the end.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
        ``"auto"`` is for return alone: τ follows the advantages' scale, and a missing prior is the uniform one.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    _rules = SoftOffPolicyAlgorithm._rules | {
        "exploration_final_eps": FRACTION,
        "exploration_fraction": optional(FRACTION),
        "exploration_initial_eps": FRACTION,
        "munchausen": number("at least 0 and below 1", lambda x: 0 <= x < 1),
        "n_steps": integer(1),
        "temperature": or_auto(SoftOffPolicyAlgorithm._rules["temperature"]),
    }

    # Coarser than the base's: the noise in its Q-values is much of what explores at a small τ.
    _value_span = 20.0
    _first_temperature = 0.3

    policy: DQNPolicy
    munchausen: float
    exploration_fraction: float | None
    exploration_initial_eps: float
    exploration_final_eps: float
    _rewards_are_rare, _weight_decay = True, 0.0
    # What `n_steps=None` stood for, unless a number was given.
    _implied_n_steps: int | None = None
    # For each env: the steps for which it still holds a random action, and that action; or nothing.
    _holds: list[list[Any]] = []  # noqa: RUF012
    # An episode is stuck if its time runs out on a lower reward than the one on which an episode last terminated.
    _stuck_share = 0.0
    _ending_reward: float | None = None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: EnvArgument,
        learning_rate: Schedulable | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 16,
        gradient_steps: int = 4,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int = 128,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = 10.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        temperature: Schedulable = "auto",
        target_entropy: float | None = None,
        munchausen: float | None = None,
        double_q: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        if target_entropy is not None and is_auto(temperature):
            temperature = self._first_temperature
        if n_steps is None and replay_buffer_class not in STOCK_BUFFERS:
            n_steps = 1
        arguments, implied = dict(locals()), _WITH_AUTO if is_auto(temperature) else _WITH_A_NUMBER
        arguments |= {name: value for name, value in implied.items() if arguments[name] is None}
        if exploration_initial_eps is None:
            arguments["exploration_initial_eps"] = 1.0 if arguments["exploration_final_eps"] else 0.0
        self.exploration_schedule, self.exploration_rate = None, 0.0
        self._implied_n_steps = None if n_steps else arguments["n_steps"]
        self._default_network = dict(_NETWORK_WITH_AUTO) if is_auto(temperature) else {}
        super().__init__(**self._keep_own(arguments))

    def _make_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        is_plain = policy_class in (DQNPolicy, MultiInputPolicy) and "features_extractor_class" not in policy_kwargs
        ours = self._default_network if is_plain and "net_arch" not in policy_kwargs else {}
        return super()._make_policy(policy_class, ours | policy_kwargs)

    @property
    def _network_temperature(self) -> float:
        """Munchausen's term multiplies the advantages by 1/(1 − α), so the same factor in τ restores the policy."""
        return self.current_temperature / (1 - self.munchausen)

    # Learning.

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` steps on the squared error between Q and its soft targets, then adapt τ."""
        buffer, n_collected = self.replay_buffer, self._untrained_steps
        if self.n_steps > 1 and buffer is not None and not replay.is_stock(buffer):
            raise ValueError(f"n_steps={self.n_steps} cannot read consecutive steps from a {type(buffer).__name__}")
        super().train(gradient_steps, batch_size)
        if is_auto(self.temperature) and self._offline:
            self._decay_weights(gradient_steps)
        elif is_auto(self.temperature) and self._n_updates % _MEASURING_INTERVAL < gradient_steps:
            self._measure_task()
        if self.target_entropy is not None and n_collected:
            widest = np.log([part.stop - part.start for part in self._agent.layout.parts]).sum()
            error = (self.target_entropy - self._entropy(n_collected)) / widest
            change = _ENTROPY_GAIN * error * min(n_collected, _STEERED_STEPS)
            self._adapted_temperature = adapt_temperature(self.current_temperature, change)

    def _measure_task(self) -> None:
        """Set τ by the scale of the advantages, and note whether rewards are rare."""
        rows = replay.draw_rows(self.replay_buffer, _MEASURED_STEPS, self._random.train)
        agent, steps = self._agent, self._read(rows)
        q = agent.outputs("q", steps.observations)
        allowed = np.isfinite(np.asarray(agent.log_prior(steps.observations, steps.masks)))
        best, worst = np.where(allowed, q, -np.inf), np.where(allowed, q, np.inf)
        gap = np.mean([best[:, part].max(axis=1) - worst[:, part].min(axis=1) for part in agent.layout.parts])
        self._adapted_temperature = _GAP_SHARE * float(gap) * (1 - self.munchausen)
        events = np.array([steps.rewards != np.median(steps.rewards), steps.discounts == 0])
        self._rewards_are_rare = bool(max(events.mean(axis=1)) < _RARE)
        self._inform_agent()

    def _prepare_offline(self, data: Dataset, progress_bar: bool | None) -> None:
        if self.prior is None:
            self.prior = imitation_of(data, self, self.seed, self.device, progress_bar)
        if is_auto(self.temperature):
            self._adapted_temperature = temperature_for(data, self.gamma)
            self._weight_decay = min(_DECAY * scarcity(data), _MOST_DECAY)

    @property
    def _backup_steps(self) -> int:
        """On a dataset, long backups spread the network's errors faster than its steps can correct them."""
        return 1 if self._offline and self.n_steps == self._implied_n_steps else self.n_steps

    def _decay_weights(self, n_steps: int) -> None:
        """With no new steps to correct it, a network would learn a small dataset's noise by heart."""
        share = math.exp(-n_steps * self.policy.optimizer.param_groups[0]["lr"] * self._weight_decay)
        self._engine.set_weights("q", share * self._engine.weights("q"))

    def _bonus(self, advantages: Array) -> Array:
        """Munchausen's term. ``τ·log(π/prior)`` is the advantage, which under a prior can be positive."""
        floor = -_MOST_REGRET * self._agent.temperature if is_auto(self.temperature) else -1
        return self.munchausen * advantages.clip(min=floor)

    def _targets(self, data: replay.Transitions, size: int) -> Array:
        """``y = r + γ·V(s')``, or its tree backup. The loss is ``(Q(s, a) − y)²``."""
        agent, layout, temperature = self._agent, self._agent.layout, self._agent.temperature
        log_prior = agent.log_prior(data.next_observations, data.next_masks)
        q, guide, values = self._bootstrap(data.next_observations, log_prior)
        rewards, discounts = like(q, data.rewards), like(q, data.discounts)
        if data.follows is None and not self.munchausen:
            return astype(rewards + discounts * values, np.float32)
        # Row i of `q` is the state in which the action of row i + size was taken.
        later, n_later = like(q, data.actions[size:]), len(q) - size
        later_q = layout.taken(q[:n_later], later)
        if self.munchausen:
            (first_q,) = self._engine.evaluate(["q_target"], data.observations)
            first_values = self._engine.soft_values(
                first_q, temperature, agent.log_prior(data.observations, data.masks)
            )
            own_values = self._engine.soft_values(q, temperature, log_prior) if self.double_q else values
            advantages = [layout.taken(first_q, data.actions[:size]) - first_values, later_q - own_values[:n_later]]
            rewards = rewards + self._bonus(library(q).concatenate(advantages))
        if data.follows is None:
            return astype(rewards + discounts * values, np.float32)
        shares = pick(layout.policy(guide, temperature, log_prior)[:n_later], later.reshape(n_later, -1)).prod(axis=1)
        by_step = rewards, discounts, values, later_q, shares * like(q, data.follows)
        return astype(tree_backup(*(one.reshape(-1, size) for one in by_step)), np.float32)

    def _plain_q(self, q: np.ndarray, log_prior: np.ndarray | None) -> np.ndarray:
        if not self.munchausen:
            return q
        temperature = self._agent.temperature

        def plain(own: np.ndarray, prior: np.ndarray | None) -> np.ndarray:
            return own - self._bonus(own - soft_maximum(own, temperature, prior)[:, None])

        return by_part(plain, self._agent.layout.parts, q, log_prior).astype(q.dtype)

    # ε-exploration.

    def _choose(self, log_prior: np.ndarray | None, n_envs: int, warming_up: bool) -> np.ndarray:
        """Where rewards are rare, single random actions cancel out, so each is held for a while."""
        if not (self._rewards_are_rare and is_auto(self.temperature)):
            return super()._choose(log_prior, n_envs, warming_up)
        agent, share = self._agent, 1.0 if warming_up else self.exploration_rate
        agent.__dict__["exploration_rate"] = 0.0
        actions = super()._choose(log_prior, n_envs, warming_up)
        if len(self._holds) != n_envs:
            self._holds = [[] for _ in range(n_envs)]
        return with_holds(self._holds, actions, share, agent, log_prior, self._random.train)

    @property
    def exploration_schedule(self) -> Callable[[float], float]:
        """From the remaining progress to ε. Assign a function to replace the three ``exploration_`` arguments."""
        return vars(self)["exploration_schedule"] or self._linear_exploration

    @exploration_schedule.setter
    def exploration_schedule(self, schedule: Callable[[float], float] | None) -> None:
        if not (schedule is None or callable(schedule)):
            raise TypeError(f"exploration_schedule must be a function of the remaining progress, got {schedule!r}")
        # Putting back the built-in one must not put the model itself into its file.
        vars(self)["exploration_schedule"] = None if schedule == self._linear_exploration else schedule

    def _linear_exploration(self, progress_remaining: float) -> float:
        elapsed, fraction = 1 - progress_remaining, self.exploration_fraction
        if fraction is None:
            budget = self._total_timesteps or 1
            if budget == math.inf:  # The progress then stays at its start, and every action would stay random.
                budget, elapsed = _USUAL_BUDGET, self.num_timesteps / _USUAL_BUDGET
            elapsed += self._earlier_steps / budget
            fraction = max(_EXPLORING_SHARE, _FEWEST_EXPLORING / budget)
        ahead = 1 - elapsed / fraction if elapsed < fraction else 0.0
        rate = ahead * self.exploration_initial_eps + (1 - ahead) * self.exploration_final_eps
        if self.exploration_fraction is None and self.exploration_final_eps:
            lasting = min(max(self._agent.normalizer.rewards.ending_share, self._stuck_share), _MOST_LASTING)
            rate = max(rate, lasting * min(progress_remaining / _SETTLING_SHARE, 1))
        return rate

    def _on_step(self) -> None:
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        collector: Any = self._collector
        for env in collector.ended if collector else ():
            if isinstance(self.observation_space, spaces.Discrete):
                _, rewards, _, infos = collector.results
                self._note_ending(float(rewards[env]), infos[env].get("TimeLimit.truncated", False))
            if self._holds:
                self._holds[env] = []
        super()._on_step()

    def _note_ending(self, reward: float, timed_out: bool) -> None:
        """Where some starts never reach the end that others reach, the way there has not been tried yet.

        This is for numbered states, each of which must be tried by itself. On LunarLander it gained nothing.
        """
        if not timed_out:
            self._ending_reward = reward
        stuck = self._ending_reward is not None and reward < self._ending_reward
        self._stuck_share += (stuck - self._stuck_share) / _STUCK_EPISODES

    def _inform_agent(self) -> None:
        settings = self._agent.__dict__  # A module's own `__setattr__` is slow, and this runs at every step.
        settings["temperature"], settings["exploration_rate"] = self._network_temperature, self.exploration_rate

    def dump_logs(self) -> None:
        """Write the logs."""
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()
