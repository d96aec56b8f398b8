"""What a model, a table or a function really plays: with its masks, its ε and its clipping."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.agent.distributions import discrete_family
from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.priors import FunctionPrior, fixed_prior
from sb3_softrl.common.observations import Observations, arrays_of, count_rows, select_rows
from sb3_softrl.common.vec_normalize import normalized
from sb3_softrl.data.logged import check_fit, in_layout_of
from sb3_softrl.datasets.members import codes_of
from sb3_softrl.engines.selection import agent_of

# A batch has about this many numbers of input.
_BATCH = 2**17


class Player:
    """A policy on raw observations. Its ``params`` are probabilities for discrete actions, and a Gaussian's for a Box.

    :param name: The argument that it came as, for messages.
    :param normalizer: For a model that keeps none of its own.
    """

    def __init__(
        self,
        name: str,
        policy: Any,
        where: Any,
        deterministic: bool = False,
        normalizer: VecNormalize | None = None,
    ) -> None:
        self._name, self._policy, self.deterministic = name, policy, deterministic
        self._is_model = isinstance(policy, BaseAlgorithm)
        self.action_space: Any = (policy if self._is_model else where).action_space
        self.is_box = isinstance(self.action_space, spaces.Box)
        self.family: Any = None if self.is_box else discrete_family(self.action_space)
        self._agent: Any = None
        if self._is_model:
            check_fit(policy, where, name)
            if (agent := agent_of(policy)) is not None and agent.memory_shape:
                raise TypeError(
                    f"{name} is recurrent, so one observation does not tell what it would do. "
                    "To log it, play it with predict(), and read the steps with Dataset.from_table."
                )
            self._agent, self.family = agent, getattr(agent, "family", self.family)
            self._normalizer = (policy.get_vec_normalize_env() if agent is None else agent.vec_normalizer) or normalizer
            self._has_probabilities = agent is not None and not isinstance(agent, MixtureAgent)
        elif self.is_box:
            raise TypeError(f"With Box actions, {name} must be a model, which has a density")
        elif policy is None:
            raise TypeError(f"{name} must be a model, probabilities or a function, got None")
        else:
            parts, self._has_probabilities = discrete_family(self.action_space).parts, True
            self._table: Any = self._renamed(
                lambda: (
                    FunctionPrior(parts, policy)
                    if callable(policy)
                    else fixed_prior(policy, parts, where.observation_space)
                )
            )

    def _renamed(self, call: Any) -> Any:
        """A policy is given as a prior is, and checked by the same code."""
        try:
            return call()
        except ValueError as error:
            if "prior" not in str(error):
                raise
            raise ValueError(str(error).replace("None, ", "").replace("prior", self._name)) from None

    def _inputs(self, observations: Observations) -> Observations:
        return normalized(self._normalizer, in_layout_of(self._policy.observation_space, observations))

    def params(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if not self._has_probabilities:
            what = type(self._policy).__name__
            raise TypeError(f"{self._name} must give the density of an action, and there is none for a {what}")
        if self._is_model:
            params = (self._agent.params if self.deterministic else self._agent.played)(
                self._inputs(observations), masks
            )
            if self.is_box:
                return params
        else:
            params = self._renamed(lambda: self._table.log_probs(observations, masks))
            params = np.broadcast_to(params, (count_rows(observations), params.shape[1]))
        if self.deterministic:
            return self.family.encoded(self.family.mode(params)).astype(np.float64)
        return np.exp(self.family.normalized(params.astype(np.float64)))

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """Where the probabilities of discrete actions stand in the params, (n, parts)."""
        return self.family.columns(self.family.from_buffer(codes_of(self.action_space, actions)))

    def log_likelihood(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if self.is_box:  # A mode has no density, so there all actions count alike.
            return np.zeros(len(params)) if self.deterministic else self.family.played_log_prob(params, actions)
        with np.errstate(divide="ignore"):
            return np.log(np.take_along_axis(params, self.columns(actions), axis=1)).sum(axis=1)

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.is_box and self.deterministic:
            return self.family.to_env(self.family.mode(params))
        with np.errstate(divide="ignore"):
            return self.family.to_env(self.family.sample(params if self.is_box else np.log(params), rng))

    def act(
        self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Actions for the env, and their probabilities if those are known."""
        if (agent := self._agent) is None and self._is_model:
            return self._policy.predict(self._inputs(observations), deterministic=self.deterministic)[0], None
        if not self._has_probabilities or (self.is_box and self.deterministic):
            inputs = self._inputs(observations)
            return agent.to_env(
                agent.mode(inputs, None) if self.deterministic else agent.sample(inputs, None, rng)
            ), None
        actions = self.sample(params := self.params(observations, masks), rng)
        return actions, np.exp(self.log_likelihood(params, actions))

    def batches(self, data: Any) -> Iterator[tuple[slice, np.ndarray]]:
        """The params at each step of a dataset, some rows at a time."""
        width = sum(array[0].size for array in arrays_of(data.observations))
        size = max(1, _BATCH // max(width, 8))
        for start in range(0, len(data), size):
            rows = slice(start, start + size)
            yield (
                rows,
                self.params(select_rows(data.observations, rows), None if data.masks is None else data.masks[rows]),
            )
