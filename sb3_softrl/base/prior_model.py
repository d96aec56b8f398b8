"""From the argument ``prior`` to the prior of an agent."""

import io
import warnings
from typing import Any

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.critics import CriticAgent
from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.priors import FunctionPrior, ModelPrior, Prior, PriorArgument, fixed_prior
from sb3_softrl.agent.q_agent import QAgent
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.spaces import same_observations
from sb3_softrl.common.vec_normalize import describe_normalizer, detached_normalizer, fits
from sb3_softrl.engines.selection import agent_of
from sb3_softrl.storage.stock_file import load_any


def frozen_copy(model: Any, device: th.device | str) -> BaseAlgorithm:
    """A model that shares nothing with ``model``, and has no env and no experience."""
    if (agent := agent_of(model)) is None or isinstance(agent, MixtureAgent):
        raise TypeError(
            "prior must be one of this package's models other than SoftQL, a DQN, a MaskablePPO, or a model with an "
            f"ActorCriticPolicy such as PPO, got a {type(model).__name__}"
        )
    setting = "temperature" if isinstance(agent, QAgent) else "exploration_final_eps"
    if getattr(agent if isinstance(agent, QAgent) else model, setting, None) == 0:
        warnings.warn(
            f"The prior is a {type(model).__name__} at {setting} 0, so it forbids every action but its greedy one and "
            f"nothing can be learned. Soften it with load(path, {setting}=...).",
            stacklevel=5,
        )
    file = io.BytesIO()
    model.save(file)
    small: dict[str, Any] = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    with preserved_globals(model.device):
        frozen = load_any(type(model), file, False, device=device, **(small if hasattr(model, "replay_buffer") else {}))
    statistics = describe_normalizer(model.get_vec_normalize_env())
    if statistics is not None:
        frozen._vec_normalize_env = detached_normalizer(statistics)
    return frozen


def prior_for(learner: Agent, argument: PriorArgument, cutoff: float) -> Prior:
    """:param cutoff: As in ``ModelPrior``."""
    if not (callable(argument) or isinstance(argument, BaseAlgorithm)):
        return fixed_prior(argument, learner.parts, learner.observation_space)
    if not isinstance(argument, BaseAlgorithm):
        _check_shapes(learner)
        return FunctionPrior(learner.parts, argument)
    for name in ("observation_space", "action_space"):
        theirs, ours = getattr(argument, name), getattr(learner, name)
        if not (theirs == ours or (name == "observation_space" and same_observations(theirs, ours))):
            raise ValueError(f"prior has the {name} {theirs}, but the env has {ours}")
    agent: Any = agent_of(argument)
    _check_shapes(learner, agent)
    if isinstance(argument, DQN):
        agent.exploration_rate = argument.exploration_final_eps
    if agent.memory_shape and isinstance(learner, QAgent | CriticAgent):
        raise ValueError(
            "prior is recurrent, and Q-learning replays single steps, which do not tell what it would do. Use KLPPO, "
            "TRPO, SoftPG or REINFORCE, or a prior without memory."
        )
    if len(agent.family.parts) < len(learner.family.parts):
        raise ValueError(
            f"prior is a {type(argument).__name__}, which ties the components of a MultiDiscrete action together, and "
            "this class draws them independently. Let a KLPPO imitate it, and pass that as prior."
        )
    return ModelPrior(agent.family.parts, agent, cutoff)


def _check_shapes(*agents: Agent) -> None:
    if not all(fits(agent.vec_normalizer, agent.observation_space) for agent in agents):
        raise ValueError(
            "With a model or a function as the prior, no wrapper outside VecNormalize may change the observations' "
            "shape. Put VecFrameStack inside it."
        )
