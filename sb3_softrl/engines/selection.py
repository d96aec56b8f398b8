"""Building the engine for a policy."""

import warnings
from typing import Any

from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_softrl.agent.product import family_of
from sb3_softrl.agent.product_head import ProductDistribution
from sb3_softrl.agent.torch_distributions import SUPPORTED
from sb3_softrl.engines.autograd.actor_critic import AutogradPolicyEngine
from sb3_softrl.engines.autograd.q_network import AutogradQEngine
from sb3_softrl.engines.autograd.recurrent import RecurrentEngine
from sb3_softrl.engines.fast.coverage import obstacle
from sb3_softrl.engines.interface import PolicyEngine, QEngine


def _use_autograd(policy: Any, choice: str) -> bool:
    """Only otherwise is the fast engine imported, and with it Numba."""
    return choice == "autograd" or obstacle(policy) is not None


def _warn_of_own_predict(policy: Any, stock: Any) -> None:
    if isinstance(policy, stock) and type(policy)._predict is not stock._predict:
        warnings.warn(
            f"{type(policy).__name__}._predict is not used: actions come from the distribution that is trained.",
            stacklevel=2,
        )


def policy_engine(
    policy: Any, observation_space: spaces.Space, action_space: spaces.Space, choice: str
) -> PolicyEngine:
    """The engine for an actor-critic policy: the fast one where it applies, unless ``choice`` is ``"autograd"``."""
    distribution = getattr(policy, "action_dist", None)
    recurrent = isinstance(policy, RecurrentActorCriticPolicy)
    if not recurrent:
        _warn_of_own_predict(policy, ActorCriticPolicy)
    # A subclass may compute the parameters in its own way, but the engines sample and score by themselves.
    if not isinstance(distribution, SUPPORTED) or any(
        not getattr(distribution, name).__module__.startswith(("stable_baselines3.", ProductDistribution.__module__))
        for name in ("sample", "mode", "log_prob", "entropy")
    ):
        raise TypeError(
            f"policy must be an ActorCriticPolicy with one of SB3's action distributions, whose KL is known exactly; "
            f"got {type(policy).__name__} with {type(distribution).__name__}"
        )
    family = family_of(
        action_space, bool(policy.squash_output) or isinstance(distribution, SquashedDiagGaussianDistribution)
    )
    if recurrent:
        return RecurrentEngine(policy, observation_space, family)
    if _use_autograd(policy, choice):
        return AutogradPolicyEngine(policy, observation_space, family)
    from sb3_softrl.engines.fast.actor_critic import FastPolicyEngine

    return FastPolicyEngine(policy, observation_space, family)


def q_engine(policy: Any, observation_space: spaces.Space, choice: str) -> QEngine:
    """The same for a policy with a ``q_net`` and a ``q_net_target``."""
    if not (hasattr(policy, "q_net") and hasattr(policy, "q_net_target")):
        raise TypeError(f"policy must be a DQNPolicy, with a q_net and a q_net_target; got {type(policy).__name__}")
    _warn_of_own_predict(policy, DQNPolicy)
    if _use_autograd(policy, choice):
        return AutogradQEngine(policy, observation_space)
    from sb3_softrl.engines.fast.q_network import FastQEngine

    return FastQEngine(policy, observation_space)
