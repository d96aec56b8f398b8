"""What KLPPO and TRPO choose by default: a rollout's length, how far an update may move, and how they explore."""

import math
from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim

from sb3_softrl.agent.networks import flattened
from sb3_softrl.base.on_policy import SoftOnPolicyAlgorithm
from sb3_softrl.common.arguments import integer, is_auto, optional
from sb3_softrl.common.observations import for_network, map_arrays
from sb3_softrl.data.rollout import Rollout, flatten
from sb3_softrl.estimators.exploration import novelty_advantages

# A rollout of less than an episode makes the networks forget the rest of the task. So by default it holds about this
# many, within these numbers of steps over all envs. Each env takes a multiple of the last number.
_EPISODES, _SHORTEST, _LONGEST, _PIECE = 4, 512, 4096, 32
# The default KL is this for the shortest rollout. More steps can be trusted further, by this power of their number.
_KL, _KL_POWER = 0.015, 0.7
# Novelty is not measured in larger observations, which are pictures.
_MOST_FEATURES = 2048
# The log barrier's first weight, in deviations of the advantages. One-hot states share only
# the biases, so a network soon drops an action in all of them; there the barrier is stronger.
_BARRIER, _ONE_HOT_BARRIER = 0.05, 0.4


class TrustRegionAlgorithm(SoftOnPolicyAlgorithm):
    _rules = SoftOnPolicyAlgorithm._rules | {"n_steps": optional(integer(1))}
    _adapted = SoftOnPolicyAlgorithm._adapted | {"n_steps": "_adapted_n_steps"}
    # The argument that holds the KL per update.
    _kl_argument: ClassVar[str]

    # The steps that the next rollout should hold, over all envs.
    _adapted_n_steps: float | None = None

    @property
    def current_n_steps(self) -> int:
        """The steps that each env takes in the next rollout."""
        return self.n_steps or _PIECE * max(round((self._adapted_n_steps or _SHORTEST) / self.n_envs / _PIECE), 1)

    def _kl_for(self, n_steps: int) -> float:
        if not is_auto(getattr(self, self._kl_argument)):
            return self.scheduled_value(self._kl_argument, 0)
        settling = self._default_decay**2 if self.limits else 1.0  # Only ever smaller steps come to rest at a limit.
        return settling * _KL * (min(max(n_steps, _SHORTEST), _LONGEST) / _SHORTEST) ** _KL_POWER

    def _estimate_advantages(self, rollout: Rollout, buffer: RolloutBuffer, last_values: np.ndarray) -> None:
        super()._estimate_advantages(rollout, buffer, last_values)
        ends = rollout.episode_ends
        self._adapted_n_steps = min(max(ends.size * math.sqrt(_EPISODES / max(ends.sum(), 1)), _SHORTEST), _LONGEST)
        # A temperature explores by itself, and an imitated policy is not to be talked out of what it was shown.
        imitated = self.held_out_log_likelihood is not None
        if not is_auto(getattr(self, self._kl_argument)) or self.current_temperature or imitated:
            return
        if not self._agent.normalizer.rewards.has_signal:  # The advantages are only the critic's noise.
            if int(get_flattened_obs_dim(self.policy.observation_space)) <= _MOST_FEATURES:
                buffer.advantages[:] = self._novelty(rollout)
        elif not self._circles:
            weight = _ONE_HOT_BARRIER if isinstance(self.observation_space, spaces.Discrete) else _BARRIER
            self._favour_rare_actions(rollout, buffer, weight * self._current_progress_remaining)

    def _novelty(self, rollout: Rollout) -> np.ndarray:
        inputs = map_arrays(th.tensor, for_network(self.observation_space, flatten(rollout.observations)))
        features = flattened(inputs, self.policy.observation_space).numpy().reshape(*rollout.rewards.shape, -1)
        return novelty_advantages(features, rollout.episode_ends, self.gae_lambda)
