"""Giving an agent its engine, and finding the agent of any model."""

from typing import Any

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_softrl.agent.actor_critic import ActorCriticAgent
from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.peers import GreedyAgent, MaskableAgent
from sb3_softrl.agent.recurrent import RecurrentAgent
from sb3_softrl.engines.autograd import AutogradEngine
from sb3_softrl.engines.coverage import obstacle
from sb3_softrl.engines.interface import Engine


def engine_for(agent: Agent, choice: str, balanced: bool) -> Engine:
    """The fast engine where it applies, unless ``choice`` is ``"autograd"``. Only then is Numba imported."""
    if choice == "autograd" or obstacle(agent) is not None:
        return AutogradEngine(agent, balanced)
    from sb3_softrl.engines.fast.engine import FastEngine

    return FastEngine(agent, balanced)


def actor_critic_agent(policy: Any, observation_space: Any, action_space: Any) -> ActorCriticAgent:
    kind = RecurrentAgent if isinstance(policy, RecurrentActorCriticPolicy) else ActorCriticAgent
    return kind(policy, observation_space, action_space)


def agent_of(model: Any) -> Agent | None:
    """Of one of our models or one of SB3's. ``None`` if its distribution is not known, as SAC's is not."""
    if hasattr(model, "get_agent"):
        return model.get_agent()
    agent: Any
    arguments = model.policy, model.observation_space, model.action_space
    if isinstance(model, DQN):
        agent = GreedyAgent(*arguments)
        agent.exploration_rate = model.exploration_rate
    elif isinstance(model.policy, MaskableActorCriticPolicy):
        agent = MaskableAgent(*arguments)
    elif isinstance(model.policy, ActorCriticPolicy):
        agent = actor_critic_agent(*arguments)
    else:
        return None
    agent.engine, agent.vec_normalizer = AutogradEngine(agent), model.get_vec_normalize_env()
    return agent
