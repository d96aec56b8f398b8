"""What a model, a table or a function really plays: with its masks, its ε and its clipping."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.agent.distributions import FORBIDDEN, Family, discrete_family
from sb3_softrl.agent.played import box_log_likelihood
from sb3_softrl.agent.priors import FunctionPrior, fixed_prior
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.base.prior_model import PriorModel, normalizer_of
from sb3_softrl.common.observations import Observations, arrays_of, map_arrays, select_rows
from sb3_softrl.data.logged import check_fit, in_layout_of
from sb3_softrl.datasets.members import codes_of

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
        self.action_space: Any = (policy if isinstance(policy, BaseAlgorithm) else where).action_space
        self.is_box = isinstance(self.action_space, spaces.Box)
        family: Any = None if self.is_box else discrete_family(self.action_space)
        self.family = family if self.is_box or not hasattr(policy, "_layout") else policy._layout.family
        self._model: Any = policy if isinstance(policy, BaseAlgorithm) else None
        if self._model is not None:
            check_fit(policy, where, name)
            if isinstance(policy.policy, RecurrentActorCriticPolicy):
                raise TypeError(
                    f"{name} is recurrent, so one observation does not tell what it would do. "
                    "To log it, play it with predict(), and read the steps with Dataset.from_table."
                )
            self._normalizer = normalizer_of(policy) or normalizer
            ours = isinstance(policy, SoftAlgorithm)
            explicit = isinstance(policy.policy, ActorCriticPolicy | MaskableActorCriticPolicy)
            self.has_probabilities = explicit or (not self.is_box and (ours or isinstance(policy, DQN)))
            both = {"observation_space": policy.observation_space, "action_space": policy.action_space}
            as_itself: Any = SimpleNamespace(**both, get_vec_normalize_env=lambda: normalizer_of(policy))
            self._peer = None if ours or not self.has_probabilities else PriorModel(policy, as_itself)
        elif self.is_box:
            raise TypeError(f"With Box actions, {name} must be a model, which has a density")
        elif policy is None:
            raise TypeError(f"{name} must be a model, probabilities or a function, got None")
        else:
            parts, self.has_probabilities = self.family.parts, True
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
        observations = in_layout_of(self._model.observation_space, observations)
        return observations if self._normalizer is None else self._normalizer.normalize_obs(observations)

    def params(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if not self.has_probabilities or (self.is_box and self.deterministic):
            what = "deterministic Box actions" if self.has_probabilities else f"a {type(self._model).__name__}"
            raise TypeError(f"{self._name} must give the density of an action, and there is none for {what}")
        n_rows, rate = len(arrays_of(observations)[0]), np.zeros(1)
        if self._model is None:
            logits = self._renamed(lambda: self._table.log_probs(map_arrays(np.array, observations), masks))
            logits = np.broadcast_to(logits, (n_rows, logits.shape[1]))
        else:
            family, logits, rate = self._outputs(self._inputs(observations), masks)
            if self.is_box:
                self.family = family
                return logits
        # Column-major order makes NumPy's reductions over the short action axis several times faster.
        logits = np.array(logits, np.float64, order="F")
        probabilities = np.empty_like(logits)
        for part in self.family.parts:
            best = logits[:, part].max(axis=1, keepdims=True)
            if self.deterministic:
                weights = np.arange(part.stop - part.start) == logits[:, part].argmax(axis=1)[:, None]
            else:
                weights = np.exp(logits[:, part] - best)
            probabilities[:, part] = weights / weights.sum(axis=1, keepdims=True)
        if self.deterministic:
            return probabilities
        return probabilities * (1 - np.sum(rate, axis=-1, keepdims=True) / len(self.family.parts)) + rate

    def _outputs(self, inputs: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray, Any]:
        """The model's family and params, and the probability that each action gets from exploring at random."""
        model, is_dqn = self._model, isinstance(self._model, DQN)
        if is_dqn:  # As a prior it has its final ε. Here it has the present one, as in its `predict`.
            q = model.q_net(model.policy.obs_to_tensor(inputs)[0]).detach().cpu().numpy()
            allowed = np.ones(q.shape, bool) if masks is None else masks
            greedy = np.arange(q.shape[1]) == np.where(allowed, q, -np.inf).argmax(axis=1)[:, None]
            family, params = self.family, np.where(greedy, 0, FORBIDDEN)
        else:
            family, params = (self._peer or model._action_params)(inputs, masks)
        if not (rate := getattr(model, "exploration_rate", 0.0)):
            return family, params, np.zeros(1)
        if not is_dqn:
            log_prior = model._log_prior(inputs, masks)
            allowed = np.broadcast_to(True if log_prior is None else log_prior > -np.inf, params.shape)
        shares = [allowed[:, part] / allowed[:, part].sum(axis=1, keepdims=True) for part in family.parts]
        return family, params, rate * np.concatenate(shares, axis=1)

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """Where the probabilities of discrete actions stand in the params, (n, parts)."""
        return self.family.columns(codes_of(self.action_space, actions))

    def log_likelihood(self, params: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if self.is_box:
            return box_log_likelihood(self.family, params, actions)
        with np.errstate(divide="ignore"):
            return np.log(np.take_along_axis(params, self.columns(actions), axis=1)).sum(axis=1)

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self.family.to_env(self.family.sample(params if self.is_box else np.log(params), rng))

    def act(
        self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Actions for the env, and their probabilities if those are known."""
        if not self.has_probabilities or (self.is_box and self.deterministic):
            return self._model.predict(self._inputs(observations), deterministic=self.deterministic)[0], None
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
