"""What the two bases share: a model that can be queried, exported, saved and loaded."""

import copy
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_softrl.agent.action_distribution import as_distribution
from sb3_softrl.agent.distributions import Categorical
from sb3_softrl.agent.masks import masks_of_evaluation, read_masks, with_observed
from sb3_softrl.agent.outputs import require_declared
from sb3_softrl.agent.q_actions import MOST_COMBINATIONS
from sb3_softrl.agent.sequences import Sequences, as_state, from_state
from sb3_softrl.base.saving import SavingModel
from sb3_softrl.common.arrays import as_numpy, log_softmax
from sb3_softrl.common.mismatches import check_finite, check_keys
from sb3_softrl.common.observations import (
    Observations,
    arrays_of,
    count_rows,
    in_shape_of,
    map_arrays,
    with_scalars_as_vectors,
)
from sb3_softrl.common.structures import is_composite, unnested
from sb3_softrl.common.vec_normalize import fits, normalized
from sb3_softrl.datasets.columns import encode
from sb3_softrl.datasets.members import as_members, codes_of

_MOST_STATELESS_CALLS = 100


class SoftAlgorithm(SavingModel):
    """Comes before one of SB3's two bases in a class's list of parents."""

    _stateless_calls = 0
    # What the last call of `predict` returned, if it was told where episodes start but was given no state.
    _unclaimed_state: Any = None

    # Queries.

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
        :param action_masks: True where an action is allowed, as in sb3-contrib. A model that was trained with masks
            needs them.
        :return: The action, and the next state. A batch of Dict or Tuple actions is an array with one for each env.
        """
        if action_masks is None and self._trained_with_masks:
            action_masks = masks_of_evaluation()
        agent, observations, masks, batched = self._read_query(observation, action_masks)
        if remembers := agent.memory_shape is not None:
            observations = self._recall(
                observations, self._state_for(observations, state, episode_start), episode_start
            )
        chosen = (
            agent.mode(observations, masks)
            if deterministic
            else agent.sample(observations, masks, self._random.predict)
        )
        actions = agent.to_env(chosen)
        if remembers:
            unclaimed, state = state is None and episode_start is not None, as_state(observations.after)
            self._unclaimed_state = state if unclaimed else None
        return (actions if batched else actions[0] if actions.dtype.hasobject else actions.squeeze(axis=0)), state

    def _state_for(self, observations: Observations, state: Any, episode_start: Any) -> Any:
        """sb3-contrib's maskable evaluation says where episodes start, but never passes the state back."""
        self._stateless_calls = self._stateless_calls + 1 if state is None and episode_start is None else 0
        if self._stateless_calls == _MOST_STATELESS_CALLS:
            self._warn_once(
                f"predict() has had no state {_MOST_STATELESS_CALLS} times in a row, so this recurrent policy "
                "remembers nothing. Pass it back: action, state = model.predict(observation, state)."
            )
        kept = self._unclaimed_state
        goes_on = state is None and episode_start is not None and kept and kept[0].shape[1] == count_rows(observations)
        return kept if goes_on else state

    def _recall(self, observations: Observations, state: Any, episode_start: Any = None) -> Any:
        if (shape := self._agent.memory_shape) is None:
            return observations
        return Sequences(observations, from_state(state, episode_start, count_rows(observations), *shape[1:]))

    def action_distribution(
        self, observation: Any, action_masks: Any = None, *, state: Any = None
    ) -> th.distributions.Distribution:
        """π(·|observation), whose event is one whole action. Discrete choices count from 0, whatever the ``start``.

        It leaves out SoftDQN's ε and the clipping of Box actions. ``Dataset.collect`` and ``evaluate_offline`` use the
        probability of what is really played. ``state`` is as in ``predict``.
        """
        agent, observations, masks, batched = self._read_query(observation, action_masks)
        family, params = agent.family, agent.params(self._recall(observations, state), masks)
        return as_distribution(
            family, self.action_space, th.tensor(params if batched else params[0], device=self.device)
        )

    def action_probabilities(self, observation: Any, action_masks: Any = None, *, state: Any = None) -> np.ndarray:
        """π(·|observation) for Discrete actions: (n_actions,), or (n, n_actions) for a batch.

        Where SoftDQN lists a MultiDiscrete action's combinations, these are theirs, in C order. It leaves out SoftDQN's
        ε. ``Dataset.collect`` records the probability of what is really played.
        """
        agent, observations, masks, batched = self._read_query(observation, action_masks)
        family, params = agent.family, agent.params(self._recall(observations, state), masks)
        if not isinstance(family, Categorical):
            raise ValueError(
                f"action_probabilities needs Discrete actions, or a SoftDQN with at most {MOST_COMBINATIONS:,} "
                f"combinations, got {self.action_space}; use action_distribution"
            )
        probabilities = np.exp(log_softmax(params.astype(np.float64)))
        return probabilities if batched else probabilities[0]

    def network_outputs(self, name: str, observations: Any, actions: Any = None) -> np.ndarray:
        """The outputs of one of :meth:`networks`: (outputs,), or (n, outputs) for a batch.

        :param name: Its name, or that of its target network.
        :param observations: As for ``predict``.
        :param actions: For a network that takes one: an action of the env's for each observation.
        """
        agent, observations, _, batched = self._read_query(observations)
        require_declared(agent, name)
        if (actions is not None) != agent.takes_action(name):
            raise ValueError(f"The network {name!r} {'needs' if actions is None else 'takes no'} actions")
        if actions is not None:
            space, family = self.action_space, agent.family
            if is_composite(space):
                raise ValueError(f"network_outputs takes no Dict or Tuple actions, got the space {space}")
            actions = np.reshape(actions, (-1, *space.shape))  # type: ignore[misc]
            rows = as_members("actions", space, actions, count_rows(observations)).reshape(len(actions), -1)
            actions = family.box.unit(rows) if family.box else family.encoded(family.from_buffer(codes_of(space, rows)))
            actions = actions.astype(np.float32)
        outputs = as_numpy(agent.engine.evaluate([name], observations, actions)[0])
        return outputs if batched else outputs[0]

    @property
    def labels(self) -> dict[str, list[str]]:
        """Those of the table that the model has learned from: for each column of labels, the label of each code."""
        return copy.deepcopy((self._table or {}).get("labels", {}))

    def encode(self, table: Any, *, decimal: str | None = None) -> np.ndarray:
        """New rows of the table that the model has learned from, as a batch of observations for ``predict``.

        :param table: As for ``Dataset.encode``.
        :param decimal: Likewise.
        """
        return encode(table, (self._table or {}).get("columns", {}), self.labels, self.observation_space, decimal)

    def _read_query(self, observation: Any, action_masks: Any = None) -> tuple[Any, Observations, Any, bool]:
        """The agent, what a caller passed as a batch of observations for it, its masks, and whether it was a batch."""
        agent, space = self._refresh(acting=True).agent, self.observation_space
        observation = np.asarray(observation) if isinstance(observation, int | np.integer) else observation
        if isinstance(observation, np.ndarray) and (shape := space.shape) in (observation.shape, observation.shape[1:]):
            batched = observation.shape != shape
            observations = observation if batched else observation[None]
        else:
            observations, batched = self._convert(observation)
        check_finite("observation", observations)
        if self._ranges.parts:
            self._ranges.check("observation", observations)
        if agent.vec_normalizer is not None and not self._random.is_installed:
            if self.raw_observations is None:
                self._kept_normalizer.require_normalized(observations)
            elif self.raw_observations:
                if not fits(agent.vec_normalizer, space):
                    raise ValueError(
                        "raw_observations=True needs VecNormalize outermost, but a wrapper stood outside it"
                    )
                observations = normalized(agent.vec_normalizer, observations)
        masks = None if action_masks is None else read_masks(action_masks, agent.parts, count_rows(observations))
        masks = masks if type(observations) is np.ndarray else with_observed(masks, observations, agent.parts)
        return agent, observations, masks, batched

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
        if self._table and isinstance(observation, dict):
            raise TypeError("Pass rows of a table through encode first: model.predict(model.encode(rows))")
        if isinstance(space, spaces.Dict):
            check_keys("observation", space, observation)
            observation = {key: observation[key] for key in space}
        # SB3's method makes tensors on its policy's device, and MPS has no float64.
        on_cpu: Any = SimpleNamespace(observation_space=self.policy.observation_space, device="cpu")
        tensors, batched = BasePolicy.obs_to_tensor(on_cpu, with_scalars_as_vectors(space, observation))
        observations = in_shape_of(space, map_arrays(as_numpy, tensors))
        if len(counts := {len(part) for part in arrays_of(observations)}) > 1:
            raise ValueError(f"The parts of observation are batches of different sizes: {sorted(counts)}")
        return observations, batched

    # Deployment. Its modules are imported on first use, since most runs need none of them.

    def as_module(self) -> th.nn.Module:
        """A frozen copy of the whole agent: from raw observations, and masks, to ``predict(deterministic=True)``."""
        from sb3_softrl.deployment.module import checked_module

        return checked_module(self.get_agent(), self._trained_with_masks, self._predict_normalized)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write :meth:`as_module` as a file that runs without this package.

        :param path: It ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
        """
        from sb3_softrl.deployment.files import export_agent

        export_agent(self.get_agent(), self._trained_with_masks, self._predict_normalized, path)

    def _predict_normalized(self, observations: Observations, **options: Any) -> Any:
        """What an export is held against. A warning that is hidden meanwhile is still due."""
        before, self.raw_observations = (self.raw_observations, set(self._warned)), False
        try:
            return self.predict(observations, deterministic=True, **options)
        finally:
            self.raw_observations, self._warned = before

    def _excluded_save_params(self) -> list[str]:
        parts = [
            "_agent",
            "_assignments",
            "_blueprint",
            "_collector",
            "_engine",
            "_kept_normalizer",
            "_last_infos",
            "_prices",
            "_random",
            "_symptoms",
        ]
        passing = [
            "_auto_device",
            "_games",
            "_ranges",
            "_stateless_calls",
            "_unclaimed_state",
            "_unwatched",
            "_warned",
        ]
        return [*super()._excluded_save_params(), "lr_schedule", "raw_observations", *parts, *passing]
