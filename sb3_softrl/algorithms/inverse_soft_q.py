"""Inverse soft Q-learning: a reward and a policy from demonstrations, in one Q-network."""

import io
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_softrl.base import QOutputs, ReplayBatch, SoftOffPolicyAlgorithm
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.common.arguments import POSITIVE, number, schedulable
from sb3_softrl.common.arrays import Array, like
from sb3_softrl.common.observations import select_rows
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data import replay
from sb3_softrl.data.logged import as_buffer, check_fit, require_dataset
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import as_members, codes_of

__all__ = ["InverseSoftQ"]

_PULLS = np.array([1, -1], np.float32)
# The weight of the pulls beside the likelihood. At 1 they undo what it teaches about states near the demonstrated ones.
_PULL_WEIGHT = 0.02


class InverseSoftQ(SoftOffPolicyAlgorithm):
    """IQ-Learn with the χ² regulariser (Garg et al. 2021), and LS-IQ's terminal states (Al-Hafez et al. 2023).

    Q implies the reward ``r = Q(s, a) − γ·V(s')``, for which ``π = prior·exp((Q − V)/τ)`` is soft-optimal. It is fitted
    so that π makes the demonstrations likely, while r is drawn to +1 on them and to −1 on the model's own steps.
    ``learn`` never reads the env's reward, and ``learn_offline`` needs no env.

    It takes the arguments of ``SoftOffPolicyAlgorithm``, and these.

    :param demonstrations: What ``learn`` imitates. They are saved with the model.
    :param temperature: τ > 0, in the units of a reward between −1 and 1. A smaller one regularises less.
    :param buffer_size: It is small, so that the model's own steps are recent ones.
    """

    _rules = SoftOffPolicyAlgorithm._rules | {
        "gamma": number("at least 0 and below 1", lambda x: 0 <= x < 1),
        "temperature": schedulable(POSITIVE),
    }
    _action_spaces = (spaces.Discrete,)
    _reads_rewards = False

    _demonstrations: Dataset | None
    _demonstration_file: th.Tensor

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: EnvArgument,
        demonstrations: Dataset | None = None,
        *,
        temperature: Schedulable = 0.2,
        learning_rate: Schedulable | None = "lin_2e-3",
        buffer_size: int = 20_000,
        **kwargs: Any,
    ) -> None:
        self.demonstrations = demonstrations
        # The Discrete observations at which an episode has been seen to terminate.
        self._terminal_states: list[int] = []
        super().__init__(
            policy, env, temperature=temperature, learning_rate=learning_rate, buffer_size=buffer_size, **kwargs
        )

    def loss(self, now: QOutputs, batch: ReplayBatch) -> th.Tensor:
        """``−τ·log π(a|s)`` on the demonstrated steps, plus ``weight·(r − pull)²/2`` on all."""
        demonstrated, weight = batch.rewards >= 0, 1 if self._offline else _PULL_WEIGHT
        log_probs = th.where(demonstrated, now.log_probs, 0)
        return -self.current_temperature * log_probs + weight * (now.q - batch.targets).square() / 2

    def _check_priorities(self, buffer_class: type, compact: bool) -> None:
        raise ValueError("InverseSoftQ draws demonstrated and own steps in fixed shares: leave out prioritized_replay")

    def _sample(self, size: int, rows: np.ndarray | None = None) -> replay.Transitions:
        """Demonstrated and own steps in turn, with their pull in place of a reward. With no own steps it is 0."""
        own = super()._sample(size if self._offline else size // 2)
        if self._offline:
            data, pull = own, np.zeros(size, np.float32)
        else:
            rows = replay.draw_rows(self._shown(), size - size // 2, self._random.train)
            shown = replay.read(self._shown(), rows, 1, self.gamma, self._agent.vec_normalizer)
            data, pull = replay.interleaved(shown, own), np.resize(_PULLS, size)
        ended = (data.discounts == 0) & (self.gamma > 0)
        if isinstance(self.observation_space, spaces.Discrete) and ended.any():
            last = np.ravel(data.next_observations)[
                ended & (np.ravel(data.observations) != np.ravel(data.next_observations))
            ]
            self._terminal_states = sorted({*self._terminal_states, *last.tolist()})
        return data._replace(rewards=pull)

    def _targets(self, data: replay.Transitions, size: int) -> Array:
        """An ending is a step that repeats for ever, so that it is worth ``pull/(1 − γ)``, and no escape or loss."""
        targets, ended = super()._targets(data, size), np.flatnonzero(data.discounts == 0)
        if len(ended):
            (q,) = self._engine.evaluate(["q_target"], select_rows(data.observations, ended))
            targets[like(q, ended)] += self.gamma * self._agent.layout.taken(q, data.actions[ended])
        return targets

    def reward(
        self, observations: Any, actions: Any, next_observations: Any, terminated: Any = None, next_masks: Any = None
    ) -> np.ndarray:
        """The learned reward ``Q(s, a) − γ·V(s')`` of a step, or of each of a batch.

        :param observations: As the env gives them.
        :param actions: As the env takes them.
        :param next_observations: What followed.
        :param terminated: True where the episode ended, so that ``V(s')`` is 0. By default that is at the Discrete
            observations where one was seen to.
        :param next_masks: The actions that were allowed next.
        """
        q, later = np.atleast_2d(self.q_values(observations)), self.soft_value(next_observations, next_masks)
        chosen = codes_of(self.action_space, as_members("actions", self.action_space, np.ravel(actions), len(q)))[:, 0]
        if terminated is None:
            terminated = bool(self._terminal_states) and np.isin(next_observations, self._terminal_states)
        return (q[np.arange(len(q)), chosen] - self.gamma * np.where(terminated, 0, later)).reshape(np.shape(later))[()]

    # The demonstrations. In a file they are a tensor, which holds the bytes of their own file.

    @property
    def demonstrations(self) -> Dataset | None:
        """Assign others to it, or ``None`` to keep them out of the saved model."""
        if self._demonstrations is None and len(self._demonstration_file):
            self._demonstrations = Dataset.load(io.BytesIO(self._demonstration_file.cpu().numpy().tobytes()))
        return self._demonstrations

    @demonstrations.setter
    def demonstrations(self, data: Dataset | None) -> None:
        file = io.BytesIO()
        if data is not None:
            data = require_dataset("demonstrations", data)
            data.save(file)
        self._demonstrations = data
        self._demonstration_file = th.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))
        self._shown_buffer: ReplayBuffer | None = None

    def _shown(self) -> ReplayBuffer:
        if self._shown_buffer is None:
            if (data := self.demonstrations) is None:
                raise ValueError(
                    "InverseSoftQ has nothing to imitate: pass demonstrations=, or assign them to the model"
                )
            check_fit(self, data)
            self._shown_buffer = as_buffer(data, self.observation_space, self.action_space, self.gamma)
        return self._shown_buffer

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._shown()
        return super()._setup_learn(*args, **kwargs)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return super()._get_torch_save_params()[0], ["_demonstration_file"]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_demonstrations", "_shown_buffer"]

    def _measure_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """The values are those of the pulls."""
        super()._measure_rewards(np.resize(_PULLS, len(rewards)), terminated)
