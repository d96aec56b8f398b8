"""A trained model in the role of a prior."""

import io
import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.common.observations import Observations
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.engines.selection import policy_engine
from sb3_softrl.policies.distributions import Family
from sb3_softrl.storage.normalizer import describe_normalizer, detached_normalizer, fits


def frozen_copy(model: Any, device: th.device) -> BaseAlgorithm:
    """A model that shares nothing with ``model``, and has no env and no experience."""
    if not (isinstance(model.policy, ActorCriticPolicy) or (_is_ours(model) and hasattr(model, "q_net"))):
        raise TypeError(
            "prior must be one of this package's models other than SoftQL, or a model with an ActorCriticPolicy such "
            f"as PPO, got a {type(model).__name__}"
        )
    if hasattr(model, "q_net") and model.current_temperature == 0:
        warnings.warn(
            "The prior is a SoftDQN at temperature 0, so it forbids every action but its greedy one and nothing can be "
            "learned. Soften it with load(path, temperature=...).",
            stacklevel=5,
        )
    file = io.BytesIO()
    model.save(file)
    small: dict[str, Any] = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    with preserved_globals(device):
        frozen = type(model).load(file, device=device, **(small if hasattr(model, "replay_buffer") else {}))
    statistics = describe_normalizer(model.get_vec_normalize_env())
    if statistics is not None:
        frozen._vec_normalize_env = detached_normalizer(statistics)
    return frozen


def _is_ours(model: BaseAlgorithm) -> bool:
    return hasattr(model, "_action_params")


def _normalizer_of(model: Any) -> VecNormalize | None:
    live = model.get_vec_normalize_env()
    return model._normalizer.current(live) if _is_ours(model) else live


class PriorModel:
    """Gives ``model``'s action distribution for the observations of ``learner``, normalised as ``model`` saw them."""

    def __init__(self, model: Any, learner: BaseAlgorithm) -> None:
        for name in ("observation_space", "action_space"):
            if getattr(model, name) != getattr(learner, name):
                raise ValueError(
                    f"prior has the {name} {getattr(model, name)}, but the env has {getattr(learner, name)}"
                )
        if not all(fits(_normalizer_of(one), learner.observation_space) for one in (model, learner)):
            raise ValueError(
                "With a model as the prior, no wrapper outside VecNormalize may change the observations' shape. "
                "Put VecFrameStack inside it."
            )
        self._model, self._learner = model, learner
        self._engine = None
        if not _is_ours(model):
            self._engine = policy_engine(model.policy, model.observation_space, model.action_space, "autograd")

    def __call__(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        ours, theirs = _normalizer_of(self._learner), _normalizer_of(self._model)
        if ours is not None:
            observations = ours.unnormalize_obs(observations)
        if theirs is not None:
            observations = theirs.normalize_obs(observations)
        if self._engine is None:
            return self._model._action_params(observations, masks)
        return self._engine.family, self._engine.params(observations, masks)
