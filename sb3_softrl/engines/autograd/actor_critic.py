"""An actor and a critic through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_softrl.agent import torch_distributions
from sb3_softrl.agent.distributions import FORBIDDEN, Family
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, map_arrays, select_rows
from sb3_softrl.engines.autograd.networks import AutogradEngine
from sb3_softrl.engines.interface import Losses, PolicyEngine, PolicyLoss, RolloutBatch
from sb3_softrl.objectives.policy_gradient import Surrogate

# A long batch is evaluated in pieces of about this many input numbers, to bound the memory that activations take.
_PIECE = 2**21
_PLAIN_HEADS = (CategoricalDistribution, DiagGaussianDistribution, SquashedDiagGaussianDistribution)
_POLICY_METHODS = ("get_distribution", "predict_values", "extract_features", "_get_action_dist_from_latent")


class AutogradPolicyEngine(AutogradEngine, PolicyEngine):
    def __init__(self, policy: ActorCriticPolicy, observation_space: spaces.Space, family: Family) -> None:
        super().__init__(policy, observation_space)
        self.family = family
        # Unless a subclass has its own way, the heads are read directly: building SB3's distribution is slow.
        self._stock = not any(_overrides(policy, name) for name in _POLICY_METHODS)
        self._own_forward = _overrides(policy, "forward")
        self._own_evaluation = self._own_forward or _overrides(policy, "evaluate_actions")
        self._actor: list[th.Tensor] | None = None
        self._sample: Observations = map_arrays(lambda part: part[None], _any_element(observation_space))
        self._trainable = self._trainable_ids()

    def serves(self, policy: object, acting: bool = False) -> bool:
        return super().serves(policy) and (acting or self._actor is None or self._trainable == self._trainable_ids())

    def _trainable_ids(self) -> list[int]:
        return [id(parameter) for parameter in self._policy.parameters() if parameter.requires_grad]

    def _pieces(self, observations: Observations) -> list[slice]:
        arrays = arrays_of(observations)
        count = len(arrays[0])
        rows = max(1, _PIECE * count // sum(array.size for array in arrays))
        return [slice(start, start + rows) for start in range(0, count, rows)]

    def _forward(self, inputs: Any, masks: np.ndarray | None, actor: bool, critic: bool) -> tuple[Any, Any]:
        """The params and the values; ``None`` for the one not asked for."""
        policy = self._policy
        params = values = None
        if actor and self._own_forward:
            policy.action_dist.distribution = None
            actions, values, _ = policy(inputs, deterministic=True)
            params, values = self._last_params("forward", actions), values.flatten()
        elif self._stock and policy.share_features_extractor:
            features = policy.extract_features(inputs)
            if actor and critic:
                latent_pi, latent_vf = policy.mlp_extractor(features)
            else:
                latent_pi = policy.mlp_extractor.forward_actor(features) if actor else None
                latent_vf = policy.mlp_extractor.forward_critic(features) if critic else None
            params = self._head(latent_pi) if actor else None
            values = policy.value_net(latent_vf).flatten() if critic else None
        else:
            params = torch_distributions.params_of(policy.get_distribution(inputs)) if actor else None
            values = policy.predict_values(inputs).flatten() if critic else None
        return self._masked(params, masks), values

    def _masked(self, params: Any, masks: np.ndarray | None) -> Any:
        if params is None or masks is None:
            return params
        return th.where(self.tensor(self.family.covering(masks)), params, FORBIDDEN)

    def _evaluate_actions(self, inputs: Any, batch: RolloutBatch) -> tuple[th.Tensor, th.Tensor]:
        """The params and the values, from the method through which SB3 trains a policy."""
        actions = self.tensor(batch.actions)
        self._policy.action_dist.distribution = None
        values, _, _ = self._policy.evaluate_actions(inputs, actions if actions.ndim == 1 else actions.float())
        return self._masked(self._last_params("evaluate_actions"), batch.masks), values.flatten()

    def _last_params(self, method: str, actions: th.Tensor | None = None) -> th.Tensor:
        """The params that a policy's own method has just left in ``action_dist``."""
        left = self._policy.action_dist
        if left.distribution is None or not (actions is None or th.equal(actions.flatten(), left.mode().flatten())):
            raise TypeError(
                f"{type(self._policy).__name__}.{method} must take its actions from self.action_dist, whose exact "
                "entropy and KL the algorithms use. Override _get_action_dist_from_latent to change the distribution."
            )
        return torch_distributions.params_of(left)

    def _head(self, latent: th.Tensor) -> th.Tensor:
        policy = self._policy
        if type(policy.action_dist) not in _PLAIN_HEADS:
            return torch_distributions.params_of(policy._get_action_dist_from_latent(latent))
        outputs = policy.action_net(latent)
        return outputs if self.family.parts else th.cat([outputs, policy.log_std.expand_as(outputs)], dim=1)

    @th.no_grad()
    def _evaluate(self, observations: Observations, masks: np.ndarray | None, actor: bool, critic: bool) -> list[Any]:
        pieces = [
            self._forward(
                self.inputs(select_rows(observations, piece), training=False),
                None if masks is None else masks[piece],
                actor,
                critic,
            )
            for piece in self._pieces(observations)
        ]
        return [None if parts[0] is None else th.cat(parts).cpu().numpy() for parts in zip(*pieces, strict=True)]

    def params(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return self._evaluate(observations, masks, actor=True, critic=False)[0]

    def values(self, observations: Observations) -> np.ndarray:
        return self._evaluate(observations, None, actor=False, critic=True)[1]

    def evaluate(self, observations: Observations, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        params, values = self._evaluate(observations, masks, actor=True, critic=True)
        return params, values

    def act(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        if not isinstance(self._policy.action_dist, StateDependentNoiseDistribution):
            return self.family.sample(self.params(observations, masks), rng)
        with th.no_grad():
            sde = self._policy.get_distribution(self.inputs(observations, training=False))
            return (sde.distribution.mean + sde.get_noise(sde._latent_sde)).cpu().numpy()

    def _loss(
        self, objective: Surrogate, batch: RolloutBatch, training: bool, loss: PolicyLoss | None = None
    ) -> tuple[th.Tensor, Losses] | None:
        inputs = self.inputs(batch.observations, training)
        if self._own_evaluation:
            params, values = self._evaluate_actions(inputs, batch)
        else:
            params, values = self._forward(inputs, batch.masks, actor=True, critic=bool(loss or objective.value_weight))
        self._weigh_critic(values)
        return self._loss_at(params, values, objective, batch, loss)

    def _weigh_critic(self, values: th.Tensor | None) -> None:
        """Under autoscale, keep the critic's gradient from swamping the actor's in layers that they share."""
        policy, coordinates = self._policy, self.coordinates
        if coordinates is None or values is None or not values.requires_grad or not policy.share_features_extractor:
            return
        if any(parameter.requires_grad for parameter in policy.features_extractor.parameters()):
            values.register_hook(lambda gradient: gradient * coordinates.critic_weight)

    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        result = self._loss(objective, batch, True, loss)
        if result is None:
            return None
        self.step(result[0], objective.max_grad_norm)
        return result[1]

    # The methods below serve a trust region. They stay in evaluation mode, because dropout or a change in
    # batch-norm statistics would move the policy without regard to the bound.

    def actor_parameters(self) -> list[th.Tensor]:
        if self._actor is None:
            self._trainable = self._trainable_ids()
            trainable = [parameter for parameter in self._policy.parameters() if parameter.requires_grad]
            params, _ = self._forward(self.inputs(self._sample, training=False), None, actor=True, critic=False)
            if not params.requires_grad:
                self._actor = []
                return self._actor
            reached = th.autograd.grad(params.sum(), trainable, allow_unused=True)
            self._actor = [parameter for parameter, grad in zip(trainable, reached, strict=True) if grad is not None]
        return self._actor

    def fit_values(self, batch: RolloutBatch) -> float:
        spared = self.actor_parameters()
        _, values = self._forward(self.inputs(batch.observations, training=False), None, actor=False, critic=True)
        loss = th.nn.functional.mse_loss(values, self.tensor(batch.returns))
        self._weigh_critic(values)
        self.step(loss, np.inf, spared)
        return loss.item()

    def actor_weights(self) -> np.ndarray:
        if not self.actor_parameters():
            raise ValueError("Every weight of the actor is frozen, so there is no policy to train")
        return _flatten(self.actor_parameters()).detach().cpu().numpy()

    def set_actor_weights(self, weights: np.ndarray) -> None:
        actor = self.actor_parameters()
        with th.no_grad():
            for parameter, part in zip(actor, self.tensor(weights).split([p.numel() for p in actor]), strict=True):
                parameter.copy_(part.view_as(parameter))

    def actor_gradient(self, objective: Surrogate, batch: RolloutBatch) -> np.ndarray:
        actor = self.actor_parameters()
        objective = objective._replace(divisor=objective.divisor or batch.size)
        gradient = np.zeros_like(self.actor_weights())
        for piece in self._pieces(batch.observations):
            loss, _ = self._loss(objective, batch.rows(piece), training=False)  # type: ignore[misc]
            require_finite("loss", loss.item())
            gradient += _flatten(th.autograd.grad(loss, actor)).cpu().numpy()
        return gradient

    def fisher(self, batch: RolloutBatch) -> Callable[[np.ndarray], np.ndarray]:
        actor = self.actor_parameters()
        params, _ = self._forward(self.inputs(batch.observations, False), batch.masks, actor=True, critic=False)
        kl = torch_distributions.kl(self.family, params.detach(), params).mean()
        slope = _flatten(th.autograd.grad(kl, actor, create_graph=True))

        def product(vector: np.ndarray) -> np.ndarray:
            curvature = th.autograd.grad(slope, actor, self.tensor(vector), retain_graph=True, materialize_grads=True)
            return _flatten(curvature).cpu().numpy()

        return product


def _overrides(policy: ActorCriticPolicy, method: str) -> bool:
    return getattr(getattr(policy, method), "__func__", None) is not getattr(ActorCriticPolicy, method)


def _flatten(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.reshape(-1) for tensor in tensors])


def _any_element(space: Any) -> Observations:
    """An observation to trace the graph with. Sampling one would advance the space's generator."""
    if isinstance(space, spaces.Dict):
        return {key: _any_element(part) for key, part in space.items()}
    return np.asarray(getattr(space, "start", np.zeros(space.shape, space.dtype)))
