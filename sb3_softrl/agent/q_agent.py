"""The agent of a Q-network for discrete actions: ``π = prior·exp((Q − V)/τ)``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy, MultiInputPolicy
from torch import nn

from sb3_softrl.agent.actor_critic import warn_of_own_predict
from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.distributions import FORBIDDEN, by_part
from sb3_softrl.agent.edges import last_layer
from sb3_softrl.agent.networks import Stack
from sb3_softrl.agent.priors import Prior
from sb3_softrl.agent.q_actions import QActions
from sb3_softrl.common.arrays import Array, astype, is_numpy, largest
from sb3_softrl.common.observations import Observations


class QAgent(Agent):
    """Its networks are ``"q"`` and ``"q_target"``."""

    acting = "q"
    #: The τ that turns the network's Q into π.
    temperature = 0.0
    #: ε: the chance of any allowed action in place of π's. Where Q is a sum, each component explores by itself.
    exploration_rate = 0.0

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        if not (hasattr(policy, "q_net") and hasattr(policy, "q_net_target")):
            raise TypeError(f"policy must be a DQNPolicy, with a q_net and a q_net_target; got {type(policy).__name__}")
        warn_of_own_predict(policy, DQNPolicy)
        layout = QActions(action_space)
        super().__init__(policy, observation_space, action_space, layout.family)
        self.layout, self.value_terms = layout, len(layout.parts)

    def _modules_by_name(self) -> dict[str, nn.Module]:
        return {"q": self.policy.q_net, "q_target": self.policy.q_net_target}

    def _givers(self) -> dict[nn.Module, str]:
        return {layer: "value" for network in self._modules_by_name().values() for layer in last_layer(network)}

    def _stacks(self) -> dict[str, Stack] | str:
        if type(self.policy) not in (DQNPolicy, MultiInputPolicy):
            return super()._stacks()
        bodies: dict[str, Any] = {name: getattr(one, "q_net", one) for name, one in self._modules_by_name().items()}
        return {name: Stack(list(body) if type(body) is nn.Sequential else [body]) for name, body in bodies.items()}

    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]:
        return [self._modules_by_name()[name](inputs) for name in names]

    def log_prior(self, observations: Observations, masks: Array | None) -> Array | None:
        """For each column of Q. Masks, and most priors, go by the components of an action."""
        prior: Any = self._modules["prior"]
        if masks is None and type(prior) is Prior:
            return None
        log_prior = prior.log_probs(self.for_prior(observations), masks)
        return log_prior if self.layout.joint is None or len(prior.parts) == 1 else self.layout.joint.spread(log_prior)

    def logits(self, q: Array, log_prior: Array | None) -> Array:
        """``log π`` up to a constant. A large Q/τ must not round the prior away."""
        q = q.astype(np.float64) if is_numpy(q) else by_part(lambda own: own - largest(own), self.layout.parts, q)
        return astype(self.layout.logits(q, self.temperature, log_prior).clip(min=FORBIDDEN), np.float32)

    def params(self, observations: Observations, masks: Array | None) -> Array:
        return self.logits(self.outputs("q", observations), self.log_prior(observations, masks))

    def played(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        params, rate = self.params(observations, masks), self.exploration_rate
        if not rate:
            return params
        log_prior = self.log_prior(observations, masks)
        allowed = np.zeros(params.shape) if log_prior is None else np.where(log_prior > -np.inf, 0.0, -np.inf)
        own, uniform = (np.exp(self.family.normalized(one.astype(np.float64))) for one in (params, allowed))
        with np.errstate(divide="ignore"):
            return np.log((1 - rate) * own + rate * uniform).clip(min=FORBIDDEN)

    def sample(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        return self.draw(self.engine.outputs("q", observations), self.log_prior(observations, masks), rng)

    def draw(self, q: np.ndarray, log_prior: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """:meth:`sample`, where Q and the prior are known."""
        rate, temperature, single = self.exploration_rate, self.temperature, len(q) == 1 and not self.layout.factored
        if rate and single and rng.random() < rate:
            return self.any_allowed(log_prior, 1, rng)
        if temperature > 0 and not self.layout.factored:
            actions = self.engine.sample(q if log_prior is None else q + temperature * log_prior, rng, temperature)
        else:
            actions = self.family.sample(self.logits(q, log_prior), rng)
        if rate and not single and (at_random := rng.random(actions.shape) < rate).any():
            return np.where(at_random, self.any_allowed(log_prior, len(q), rng), actions)
        return actions

    def any_allowed(self, log_prior: np.ndarray | None, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        draws = rng.random((n_rows, self.layout.width))
        return self.family.mode(draws if log_prior is None else np.where(log_prior > -np.inf, draws, -1))
