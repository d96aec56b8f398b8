"""A trained model or a function in the role of a prior. Each sees observations in its own units."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.agent.distributions import Family, discrete_family
from sb3_softrl.agent.torch_distributions import peer_logits
from sb3_softrl.common.observations import Observations, in_shape_of, map_arrays
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.spaces import same_observations
from sb3_softrl.common.vec_normalize import describe_normalizer, detached_normalizer, fits
from sb3_softrl.engines.autograd.networks import AutogradEngine
from sb3_softrl.engines.selection import policy_engine
from sb3_softrl.engines.sequences import Sequences, recalled
from sb3_softrl.storage.stock_file import load_any

_SHAPE_CHANGED = (
    "With a model or a function as the prior, no wrapper outside VecNormalize may change the observations' shape. "
    "Put VecFrameStack inside it."
)


def frozen_copy(model: Any, device: th.device) -> BaseAlgorithm:
    """A model that shares nothing with ``model``, and has no env and no experience."""
    is_q = hasattr(model, "q_net") if _is_ours(model) else isinstance(model, DQN)
    if not (is_q or isinstance(model.policy, ActorCriticPolicy | MaskableActorCriticPolicy)):
        raise TypeError(
            "prior must be one of this package's models other than SoftQL, a DQN, a MaskablePPO, or a model with an "
            f"ActorCriticPolicy such as PPO, got a {type(model).__name__}"
        )
    if is_q and (model.current_temperature if _is_ours(model) else model.exploration_final_eps) == 0:
        setting = "temperature" if _is_ours(model) else "exploration_final_eps"
        warnings.warn(
            f"The prior is a {type(model).__name__} at {setting} 0, so it forbids every action but its greedy one and "
            f"nothing can be learned. Soften it with load(path, {setting}=...).",
            stacklevel=5,
        )
    file = io.BytesIO()
    model.save(file)
    small: dict[str, Any] = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    with preserved_globals(device):
        frozen = load_any(type(model), file, False, device=device, **(small if hasattr(model, "replay_buffer") else {}))
    statistics = describe_normalizer(model.get_vec_normalize_env())
    if statistics is not None:
        frozen._vec_normalize_env = detached_normalizer(statistics)
    return frozen


def _is_ours(model: BaseAlgorithm) -> bool:
    return hasattr(model, "_action_params")


def normalizer_of(model: Any) -> VecNormalize | None:
    live = model.get_vec_normalize_env()
    return model._normalizer.current(live) if _is_ours(model) else live


class PriorModel:
    """Gives ``model``'s action distribution for the observations of ``learner``, normalised as ``model`` saw them."""

    def __init__(self, model: Any, learner: BaseAlgorithm) -> None:
        for name in ("observation_space", "action_space"):
            theirs, ours = getattr(model, name), getattr(learner, name)
            if not (theirs == ours or (name == "observation_space" and same_observations(theirs, ours))):
                raise ValueError(f"prior has the {name} {theirs}, but the env has {ours}")
        if not all(fits(normalizer_of(one), learner.observation_space) for one in (model, learner)):
            raise ValueError(_SHAPE_CHANGED)
        self._model, self._learner = model, learner
        self._engine: Any = None
        self.remembers = isinstance(model.policy, RecurrentActorCriticPolicy)
        if self.remembers and hasattr(learner, "replay_buffer"):
            raise ValueError(
                f"prior is recurrent, and {type(learner).__name__} replays single steps, which do not tell what it "
                "would do. Use KLPPO, TRPO, SoftPG or REINFORCE, or a prior without memory."
            )
        if _is_ours(model):
            return
        if isinstance(model.policy, ActorCriticPolicy):
            self._engine = policy_engine(model.policy, model.observation_space, model.action_space, "autograd")
        else:
            self._engine = AutogradEngine(model.policy, model.observation_space)

    def __call__(
        self, observations: Observations, masks: np.ndarray | None, advance: bool = False
    ) -> tuple[Family, np.ndarray]:
        """``advance`` takes the learner's next step with the prior's memory. Otherwise a recurrent prior has none."""
        ours, theirs = normalizer_of(self._learner), normalizer_of(self._model)
        if ours is not None:
            observations = ours.unnormalize_obs(observations)
        if theirs is not None:
            observations = theirs.normalize_obs(observations)
        if not advance:
            return self._params(observations, masks)
        learner: Any = self._learner
        shape = 2, *(self._engine or self._model._refresh()).memory_shape[1:]
        steps = Sequences(observations, recalled(learner._prior_memory, learner._last_episode_starts, shape))
        result, learner._prior_memory = self._params(steps, masks), steps.after
        return result

    def _params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        if self._engine is None:
            return self._model._action_params(observations, masks)
        if isinstance(self._model.policy, ActorCriticPolicy):
            return self._engine.family, self._engine.params(observations, masks)
        with th.no_grad():
            allowed = None if masks is None else self._engine.tensor(masks)
            logits = peer_logits(self._model, self._engine.inputs(observations, training=False), allowed)
        return discrete_family(self._model.action_space), logits.cpu().numpy()


class PriorFunction:
    """Calls a user's function on the observations of ``learner`` as its env gave them."""

    def __init__(self, function: Callable[[Observations], Any], learner: BaseAlgorithm) -> None:
        if not fits(normalizer_of(learner), learner.observation_space):
            raise ValueError(_SHAPE_CHANGED)
        self._function, self._learner = function, learner

    def __call__(self, observations: Observations) -> Any:
        observations = in_shape_of(self._learner.observation_space, observations)
        if (normalizer := normalizer_of(self._learner)) is not None:
            return self._function(normalizer.unnormalize_obs(observations))
        return self._function(map_arrays(np.array, observations))  # a copy, which it may write to
