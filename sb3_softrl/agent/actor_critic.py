"""The agent of SB3's actor-critic policies. Its networks are ``"actor"``, which gives params, and ``"critic"``."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from torch import distributions as td
from torch import nn

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.edges import last_layer
from sb3_softrl.agent.networks import Stack
from sb3_softrl.agent.priors import Prior
from sb3_softrl.agent.product import family_of
from sb3_softrl.agent.product_head import ProductDistribution
from sb3_softrl.common.arrays import Array, as_numpy
from sb3_softrl.common.observations import Observations

_GAUSSIANS = (sb3.DiagGaussianDistribution, sb3.SquashedDiagGaussianDistribution, ProductDistribution)
_CHOICES = (sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution)
_PLAIN = (*_GAUSSIANS, *_CHOICES, sb3.BernoulliDistribution)
_POLICY_METHODS = ("get_distribution", "predict_values", "extract_features", "_get_action_dist_from_latent")


class ActorCriticAgent(Agent):
    acting = "actor"
    #: What scales the critic's gradient on its way into layers that the actor uses too.
    critic_weight = 1.0
    _stock_class: Any = ActorCriticPolicy

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        distribution = getattr(policy, "action_dist", None)
        # A subclass may compute the params in its own way, but the agent samples and scores by itself.
        if not isinstance(distribution, (*_PLAIN, sb3.StateDependentNoiseDistribution)) or any(
            not getattr(distribution, name).__module__.startswith(("stable_baselines3.", "sb3_softrl."))
            for name in ("sample", "mode", "log_prob", "entropy")
        ):
            raise TypeError(
                f"policy must be an ActorCriticPolicy with one of SB3's action distributions, whose KL is known "
                f"exactly; got {type(policy).__name__} with {type(distribution).__name__}"
            )
        squashed = bool(policy.squash_output) or isinstance(distribution, sb3.SquashedDiagGaussianDistribution)
        super().__init__(policy, observation_space, action_space, family_of(action_space, squashed))
        warn_of_own_predict(policy, self._stock_class)
        # Unless a subclass has its own way, the heads are read directly: building SB3's distribution is slow.
        self._direct = policy.share_features_extractor and not any(map(self._overrides, _POLICY_METHODS))
        self._own_forward, self._own_head = self._overrides("forward"), self._overrides(_POLICY_METHODS[-1])
        self._own_evaluation = self._own_forward or self._overrides("evaluate_actions")
        self._shares_weights = policy.share_features_extractor and bool([*policy.features_extractor.parameters()])
        self.uses_sde = isinstance(distribution, sb3.StateDependentNoiseDistribution)

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self.policy, method), "__func__", None) is not getattr(self._stock_class, method)

    def _modules_by_name(self) -> dict[str, nn.Module]:
        return {"actor": self.policy.action_net, "critic": self.policy.value_net}

    def _givers(self) -> dict[nn.Module, str]:
        unsquashed = self.family.box and not self.family.squashed and hasattr(self.policy, "log_std")
        means = dict.fromkeys(last_layer(self.policy.action_net) if unsquashed else (), "action")
        return means | dict.fromkeys(last_layer(self.policy.value_net), "value")

    def _stacks(self) -> dict[str, Stack] | str:
        policy = self.policy
        if type(policy) not in (ActorCriticPolicy, MultiInputActorCriticPolicy):
            return super()._stacks()
        if type(policy.action_dist) not in _PLAIN:
            return f"the actions come from a {type(policy.action_dist).__name__}, not from choices or a Gaussian"
        body, binary = policy.mlp_extractor, isinstance(self.action_space, spaces.MultiBinary)
        actor = Stack(
            [*getattr(body, "policy_net", ()), policy.action_net], 0, getattr(policy, "log_std", None), binary
        )
        return {"actor": actor, "critic": Stack([*getattr(body, "value_net", ()), policy.value_net])}

    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]:
        """``actions`` are those of the batch that is being trained on, if there is one."""
        params, values = self._forward(inputs, "actor" in names, "critic" in names, actions)
        if self._shares_weights and self.critic_weight != 1 and values is not None and values.requires_grad:
            values.register_hook(lambda gradient: gradient * self.critic_weight)
        return [params if name == "actor" else values.reshape(-1, 1) for name in names]

    def _forward(self, inputs: Any, actor: bool, critic: bool, actions: th.Tensor | None) -> tuple[Any, Any]:
        policy: Any = self._modules["policy"]
        if actor and self._own_evaluation and actions is not None:  # SB3 trains a policy through this method.
            policy.action_dist.distribution = None
            values, _, _ = policy.evaluate_actions(inputs, actions if actions.ndim == 1 else actions.float())
            return self._params_left_by("evaluate_actions"), values
        if actor and self._own_forward:
            policy.action_dist.distribution = None
            chosen, values, _ = policy(inputs, deterministic=True)
            return self._params_left_by("forward", None if th.compiler.is_compiling() else chosen), values
        if not self._direct:
            params = params_of(policy.get_distribution(inputs)) if actor else None
            return params, policy.predict_values(inputs) if critic else None
        features, body = policy.extract_features(inputs), policy.mlp_extractor
        if actor and critic:
            latents = body(features)
        else:
            latents = body.forward_actor(features) if actor else None, body.forward_critic(features) if critic else None
        return self._head(latents[0]) if actor else None, policy.value_net(latents[1]) if critic else None

    def _params_left_by(self, method: str, actions: th.Tensor | None = None) -> th.Tensor:
        left = self.policy.action_dist
        if left.distribution is None or not (actions is None or th.equal(actions.flatten(), left.mode().flatten())):
            raise TypeError(
                f"{type(self.policy).__name__}.{method} must take its actions from self.action_dist, whose exact "
                "entropy and KL the algorithms use. Override _get_action_dist_from_latent to change the distribution."
            )
        return params_of(left)

    def _head(self, latent: th.Tensor) -> th.Tensor:
        policy: Any = self._modules["policy"]
        if type(policy.action_dist) not in (*_GAUSSIANS, *_CHOICES) or self._own_head:
            return params_of(policy._get_action_dist_from_latent(latent))
        outputs = policy.action_net(latent)
        return th.cat([outputs, policy.log_std.expand(outputs.shape[0], -1)], dim=1) if self.family.box else outputs

    # An actor has learned its prior's weights, so only the prior's zeros are left to apply.

    def allowed(self, observations: Observations, masks: Array | None) -> Array | None:
        """The choices that both the masks and the prior permit. One row may stand for all."""
        prior = self._modules["prior"]
        return masks if type(prior) is Prior or not self.parts else prior.allowed(self.for_prior(observations), masks)  # type: ignore[union-attr, operator]

    def params(self, observations: Observations, masks: Array | None) -> Array:
        allowed = self.allowed(observations, masks)
        return self.family.masked(self.outputs("actor", observations), allowed)

    def sample(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        return self.draw(observations, self.allowed(observations, masks), rng)

    def draw(self, observations: Observations, allowed: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """:meth:`sample`, where it is known what is allowed."""
        params = self.family.masked(self.engine.outputs("actor", observations), allowed)
        if not self.uses_sde:
            return self.engine.sample(params, rng)
        with th.no_grad():
            return self.family.mode(params) + as_numpy((sde := self.policy.action_dist).get_noise(sde._latent_sde))


def params_of(distribution: sb3.Distribution) -> th.Tensor:
    """The params of one of SB3's distributions."""
    inner = distribution.distribution
    if isinstance(inner, th.Tensor):
        return inner
    if isinstance(inner, list):
        return th.cat([part.logits for part in inner], dim=1)  # type: ignore[attr-defined]
    if isinstance(inner, td.Bernoulli):
        return th.stack([th.zeros_like(inner.logits), inner.logits], dim=2).flatten(1)
    if isinstance(inner, td.Categorical):
        return inner.logits
    if not isinstance(inner, td.Normal):
        raise TypeError(f"The policy's Box actions must come from a Normal, whose KL is known exactly; got {inner}")
    return th.cat([inner.mean, inner.stddev.log()], dim=1)


def warn_of_own_predict(policy: Any, stock: Any) -> None:
    if isinstance(policy, stock) and type(policy)._predict is not stock._predict:
        warnings.warn(
            f"{type(policy).__name__}._predict is not used: actions come from the distribution that is trained.",
            stacklevel=2,
        )
