"""What the two bases share: a model that can be queried, exported, saved and loaded."""

import copy
import os
from abc import abstractmethod
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.agent.action_distribution import as_distribution
from sb3_softrl.agent.distributions import Categorical, Family, log_softmax
from sb3_softrl.agent.masks import read_masks
from sb3_softrl.agent.q_actions import MOST_COMBINATIONS
from sb3_softrl.base.model import EngineT
from sb3_softrl.base.saving import SavingModel
from sb3_softrl.common.mismatches import check_keys
from sb3_softrl.common.observations import (
    Observations,
    arrays_of,
    count_rows,
    in_shape_of,
    map_arrays,
    with_scalars_as_vectors,
)
from sb3_softrl.common.structures import unnested
from sb3_softrl.data.stepping import check_finite
from sb3_softrl.datasets.columns import encode
from sb3_softrl.engines.sequences import Sequences, as_state, from_state

_MOST_STATELESS_CALLS = 100


class SoftAlgorithm(SavingModel[EngineT]):
    """Comes before one of SB3's two bases in a class's list of parents."""

    _stateless_calls = 0

    # Queries.

    @abstractmethod
    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        """π(·|s) for a batch, with the masks and the prior's support applied."""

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
        :param state: For a recurrent policy, what the last call returned. ``None`` starts an episode.
        :param episode_start: For a recurrent policy, True where the state is to be forgotten.
        :param deterministic: Take the policy's mode instead of a sample.
        :param action_masks: True where an action is allowed, as in sb3-contrib.
        :return: The action, and the next state. A batch of Dict or Tuple actions is an array with one for each env.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        if masks is None and self._trained_with_masks:
            self._warn_once(
                "This model was trained with action masks, but predict() got none and may pick a forbidden action. "
                "Pass action_masks=, or use sb3-contrib's maskable evaluate_policy and MaskableEvalCallback."
            )
        if self._remembers:
            self._stateless_calls = self._stateless_calls + 1 if state is None and episode_start is None else 0
            if self._stateless_calls == _MOST_STATELESS_CALLS:
                self._warn_once(
                    f"predict() has had no state {_MOST_STATELESS_CALLS} times in a row, so this recurrent policy "
                    "remembers nothing. Pass it back: action, state = model.predict(observation, state)."
                )
            actions = self._choose(steps := self._recall(observations, state, episode_start), masks, deterministic)
            state = as_state(steps.after)
        else:
            actions = self._choose(observations, masks, deterministic)
        return (actions if batched else actions[0] if actions.dtype.hasobject else actions.squeeze(axis=0)), state

    def _recall(self, observations: Observations, state: Any, episode_start: Any = None) -> Any:
        if not self._remembers:
            return observations
        shape = self._refresh(acting=True).memory_shape  # type: ignore[attr-defined]
        return Sequences(observations, from_state(state, episode_start, count_rows(observations), *shape[1:]))

    def action_distribution(
        self, observation: Any, action_masks: Any = None, *, state: Any = None
    ) -> th.distributions.Distribution:
        """π(·|observation), whose event is one whole action. Discrete choices count from 0, whatever the ``start``.

        It leaves out SoftDQN's ε and the clipping of Box actions. ``Dataset.collect`` and ``evaluate_offline`` use the
        probability of what is really played. ``state`` is as in ``predict``.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        family, params = self._action_params(self._recall(observations, state), masks)
        return as_distribution(
            family, self.action_space, th.tensor(params if batched else params[0], device=self.device)
        )

    def action_probabilities(self, observation: Any, action_masks: Any = None, *, state: Any = None) -> np.ndarray:
        """π(·|observation) for Discrete actions: (n_actions,), or (n, n_actions) for a batch.

        Where SoftDQN lists a MultiDiscrete action's combinations, these are theirs, in C order. It leaves out SoftDQN's
        ε. ``Dataset.collect`` records the probability of what is really played.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        family, params = self._action_params(self._recall(observations, state), masks)
        if not isinstance(family, Categorical):
            raise ValueError(
                f"action_probabilities needs Discrete actions, or a SoftDQN with at most {MOST_COMBINATIONS:,} "
                f"combinations, got {self.action_space}; use action_distribution"
            )
        probabilities = np.exp(log_softmax(params.astype(np.float64)))
        return probabilities if batched else probabilities[0]

    @property
    def labels(self) -> dict[str, list[str]]:
        """Those of the table that the model has learned from: for each column of labels, the label of each code."""
        return copy.deepcopy((self._table or {}).get("labels", {}))

    def encode(self, table: Any) -> np.ndarray:
        """New rows of the table that the model has learned from, as a batch of observations for ``predict``.

        :param table: As for ``Dataset.encode``.
        """
        return encode(table, (self._table or {}).get("columns", {}), self.labels, self.observation_space)

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        """Actions for the env, drawn without touching the generators that training uses."""
        family, params = self._action_params(observations, masks)
        return family.to_env(family.mode(params) if deterministic else family.sample(params, self._random.predict))

    def _read_query(self, observation: Any, action_masks: Any = None) -> tuple[Observations, np.ndarray | None, bool]:
        """What a caller passed as a batch of observations, its masks, and whether it was a batch."""
        space = self.observation_space
        if isinstance(observation, np.ndarray) and (shape := space.shape) in (observation.shape, observation.shape[1:]):
            batched = observation.shape != shape
            observations = observation if batched else observation[None]
        else:
            observations, batched = self._convert(observation)
        check_finite("observation", observations)
        if self._ranges.parts:
            self._ranges.check("observation", observations)
        if self._normalizer.current(self._vec_normalize_env) is not None:
            self._warn_once(*self._normalizer.doubts_about(self._vec_normalize_env, observations))
        if action_masks is None:
            return observations, None, batched
        return observations, read_masks(action_masks, self._mask_parts, count_rows(observations)), batched

    def _convert(self, observation: Any) -> tuple[Observations, bool]:
        space = self.observation_space
        if isinstance(space, spaces.Dict) and isinstance(observation, dict | tuple):
            parts = unnested(observation, space.spaces)
            observation = parts if isinstance(observation, dict) or parts.keys() == space.keys() else observation
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "The observation is a tuple, which comes of mixing Gym API and VecEnv API: a Gymnasium env's reset() "
                "returns (observation, info), where a VecEnv's returns the observation alone."
            )
        if isinstance(space, spaces.Dict):
            check_keys("observation", space, observation)
            observation = {key: observation[key] for key in space}
        tensors, batched = self.policy.obs_to_tensor(with_scalars_as_vectors(space, observation))
        observations = in_shape_of(space, map_arrays(lambda tensor: tensor.cpu().numpy(), tensors))
        if len(counts := {len(part) for part in arrays_of(observations)}) > 1:
            raise ValueError(f"The parts of observation are batches of different sizes: {sorted(counts)}")
        return observations, batched

    # Deployment. Its modules are imported on first use, since most runs need none of them.

    def as_module(self) -> th.nn.Module:
        """A frozen copy of the whole agent: from raw observations, and masks, to ``predict(deterministic=True)``."""
        from sb3_softrl.deployment.agent import build_agent

        self._refresh()
        return build_agent(self)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write :meth:`as_module` as a file that runs without this package.

        :param path: It ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
        """
        from sb3_softrl.deployment.files import export_model

        self._refresh()
        export_model(self, path)

    def _excluded_save_params(self) -> list[str]:
        parts = ["_assignments", "_blueprint", "_engine", "_normalizer", "_prior", "_random", "_stepper", "_warned"]
        return [
            *super()._excluded_save_params(),
            "lr_schedule",
            "_mask_parts",
            "_ranges",
            "_remembers",
            "_stateless_calls",
            "_scaling",
            "_symptoms",
            *parts,
        ]
