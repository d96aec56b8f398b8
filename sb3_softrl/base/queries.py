"""Asking a model about observations: ``predict`` and the action distribution."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.base.algorithm import EngineT, SoftAlgorithm
from sb3_softrl.common.observations import Observations, arrays_of
from sb3_softrl.policies.distributions import log_softmax
from sb3_softrl.policies.masks import read_masks
from sb3_softrl.policies.torch_distributions import as_distribution


class ExplicitPolicyAlgorithm(SoftAlgorithm[EngineT]):
    """An algorithm whose action distribution has a closed form."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for an observation, or for each of a batch.

        :param observation: As the env gives it.
        :param state: Returned unchanged; it is there for SB3's recurrent policies.
        :param episode_start: Unused, for the same reason.
        :param deterministic: Take the policy's mode instead of a sample.
        :param action_masks: True where an action is allowed, as in sb3-contrib.
        :return: The action, and ``state``.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        if masks is None and self._trained_with_masks:
            self._warn_once(
                "This model was trained with action masks, but predict() got none and may pick a forbidden action. "
                "Pass action_masks=, or use sb3-contrib's maskable evaluate_policy and MaskableEvalCallback."
            )
        actions = self._choose(observations, masks, deterministic)
        return (actions if batched else actions.squeeze(axis=0)), state

    def action_distribution(self, observation: Any, action_masks: Any = None) -> th.distributions.Distribution:
        """π(·|observation), whose event is one whole action. Discrete choices count from 0, whatever the ``start``."""
        observations, masks, batched = self._read_query(observation, action_masks)
        family, params = self._action_params(observations, masks)
        return as_distribution(
            family, self.action_space, th.tensor(params if batched else params[0], device=self.device)
        )

    def action_probabilities(self, observation: Any, action_masks: Any = None) -> np.ndarray:
        """π(·|observation) for Discrete actions: (n_actions,), or (n, n_actions) for a batch."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(
                f"action_probabilities needs Discrete actions, got {self.action_space}; use action_distribution"
            )
        observations, masks, batched = self._read_query(observation, action_masks)
        probabilities = np.exp(log_softmax(self._action_params(observations, masks)[1].astype(np.float64)))
        return probabilities if batched else probabilities[0]

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        """Actions for the env, drawn without touching the generators that training uses."""
        family, params = self._action_params(observations, masks)
        return family.to_env(family.mode(params) if deterministic else family.sample(params, self._random.predict))

    def _read_query(self, observation: Any, action_masks: Any) -> tuple[Observations, np.ndarray | None, bool]:
        """A batch of observations, its masks, and whether the caller passed a batch."""
        observations, batched = self._read_observation(observation)
        if action_masks is None:
            return observations, None, batched
        return observations, read_masks(action_masks, self._mask_parts, len(arrays_of(observations)[0])), batched
