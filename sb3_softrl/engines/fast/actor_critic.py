"""An actor and a critic by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.coverage import Fingerprint, stacks, weights_of
from sb3_softrl.engines.fast.networks import Cut, NumpyEngine, layers, mlp_of
from sb3_softrl.engines.interface import Losses, PolicyEngine, PolicyLoss, RolloutBatch
from sb3_softrl.objectives.policy_gradient import MAX_LOG_RATIO, Surrogate
from sb3_softrl.policies.distributions import FORBIDDEN, Categorical, Gaussian

_ACTOR, _CRITIC = 0, 1


class NumpyPolicyEngine(NumpyEngine, PolicyEngine):
    family: Categorical | Gaussian

    def __init__(self, policy: Any, observation_space: spaces.Space, family: Categorical | Gaussian) -> None:
        super().__init__(policy, observation_space)
        self.family = family
        actor, critic = stacks(policy)
        weights, gradients = self._weights.views(self._weights.data), self._weights.views(self._adam.gradient)
        # The vector holds log σ, if there is one, then the actor's layers, then the critic's.
        self._first = first = int(isinstance(family, Gaussian))
        stop = first + len(weights_of(actor))
        self._log_std: np.ndarray | None = weights[0] if first else None
        self._log_std_gradient: np.ndarray | None = gradients[0] if first else None
        self._actor = mlp_of(actor, weights[first:stop], gradients[first:stop])
        self._critic = mlp_of(critic, weights[stop:], gradients[stop:])
        self._actor_parameters = self._weights.parameters[:stop]
        self._actor_span = self._weights.span(0, stop)
        self._fingerprint = Fingerprint(policy)

    def _head(self, outputs: np.ndarray, log_std: np.ndarray | None, masks: np.ndarray | None) -> np.ndarray:
        if log_std is None:
            return outputs if masks is None else np.where(masks, outputs, np.float32(FORBIDDEN))
        params = np.empty((len(outputs), 2 * len(log_std)), np.float32)
        params[:, : len(log_std)] = outputs
        params[:, len(log_std) :] = log_std
        return params

    def _backward_actor(self, trace: list[np.ndarray], slopes: list[np.ndarray], gradient: np.ndarray) -> None:
        if self._log_std_gradient is not None:
            size = len(self._log_std_gradient)
            np.add.reduce(gradient[:, size:], axis=0, out=self._log_std_gradient)
            gradient = np.ascontiguousarray(gradient[:, :size])
        self._actor.backward(trace, slopes, gradient)

    def params(self, observations: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return self._head(self._outputs(self._actor, observations), self._log_std, masks)

    def values(self, observations: np.ndarray) -> np.ndarray:
        return self._outputs(self._critic, observations)[:, 0]

    def act(self, observations: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        return self.family.sample(self.params(observations, masks), rng)

    def _differentiate_actor(self, objective: Surrogate, batch: RolloutBatch, features: np.ndarray) -> float | None:
        """Write the actor's gradient and return the policy loss, unless ``max_kl`` forbids a step."""
        trace: list[np.ndarray] = []
        params = self._head(self._actor.forward(features, trace), self._log_std, batch.masks)
        log_probs, pullback = self.family.differentiate(params, batch.actions)
        log_ratio = np.minimum(log_probs - batch.old_log_probs, MAX_LOG_RATIO)
        ratio = np.exp(log_ratio)
        if objective.max_kl is not None and (ratio - 1 - log_ratio).mean() > objective.max_kl:
            return None
        gains = ratio * batch.advantages
        flowing = log_ratio < MAX_LOG_RATIO
        if objective.clip_range is not None:
            bounded = np.minimum(np.maximum(ratio, 1 - objective.clip_range), 1 + objective.clip_range)
            clipped = bounded * batch.advantages
            flowing &= gains <= clipped
            gains = np.minimum(gains, clipped)
        scale = 1 / (objective.divisor or batch.size)
        loss = -scale * float(np.add.reduce(gains))
        require_finite("loss", loss)
        weights = gains * flowing * -scale  # ∂(ρ·A)/∂log π = ρ·A
        gradient = pullback(weights, batch.old_params, scale * objective.kl_weight, -scale * objective.entropy_weight)
        self._backward_actor(trace, self._actor.slopes(trace), gradient)
        return loss

    def _differentiate_critic(self, objective: Surrogate, batch: RolloutBatch, features: np.ndarray) -> float:
        trace: list[np.ndarray] = []
        values = self._critic.forward(features, trace)[:, 0]
        scale = 1 / (objective.divisor or batch.size)
        if objective.value_clip_range is None:
            errors = flowing = values - batch.returns
        else:
            change, limit = values - batch.old_values, objective.value_clip_range
            errors = batch.old_values + np.clip(change, -limit, limit) - batch.returns
            flowing = errors * (np.abs(change) <= limit)
        loss = scale * float(errors.dot(errors))
        require_finite("loss", loss)
        gradient = flowing[:, None] * (2 * scale * objective.value_weight)
        self._critic.backward(trace, self._critic.slopes(trace), gradient)
        return loss

    def descend(self, objective: Surrogate, batch: RolloutBatch, loss: PolicyLoss | None = None) -> Losses | None:
        features = self._features(batch.observations)
        if loss is not None:
            return self._descend_by_autograd(objective, batch, features, loss)
        policy_loss = self._differentiate_actor(objective, batch, features)
        if policy_loss is None:
            return None
        with_critic = objective.value_weight > 0
        value_loss = self._differentiate_critic(objective, batch, features) if with_critic else 0.0
        self._adam.step(_ACTOR, _CRITIC if with_critic else _ACTOR, objective.max_grad_norm, self.coordinates)
        return {"policy_loss": policy_loss, "value_loss": value_loss}

    def _descend_by_autograd(
        self, objective: Surrogate, batch: RolloutBatch, features: np.ndarray, loss: PolicyLoss
    ) -> Losses | None:
        actor: list[np.ndarray] = []
        critic: list[np.ndarray] = []
        params = th.from_numpy(self._head(self._actor.forward(features, actor), self._log_std, batch.masks))
        values = th.from_numpy(self._critic.forward(features, critic)[:, 0])
        result = self._loss_at(params.requires_grad_(), values.requires_grad_(), objective, batch, loss)
        if result is None:
            return None
        cuts: list[Cut] = [
            (_ACTOR, params, lambda slope: self._backward_actor(actor, self._actor.slopes(actor), slope)),
            (_CRITIC, values, lambda slope: self._critic.backward(critic, self._critic.slopes(critic), slope[:, None])),
        ]
        self._step_through(result[0], cuts, objective.max_grad_norm)
        return result[1]

    def fit_values(self, batch: RolloutBatch) -> float:
        loss = self._differentiate_critic(Surrogate(value_weight=1.0), batch, self._features(batch.observations))
        self._adam.step(_CRITIC, _CRITIC, np.inf, self.coordinates)
        return loss

    def actor_parameters(self) -> list[th.Tensor]:
        return self._actor_parameters

    def actor_weights(self) -> np.ndarray:
        return self._weights.data[self._actor_span].copy()

    def set_actor_weights(self, weights: np.ndarray) -> None:
        self._weights.data[self._actor_span] = weights
        self._weights.mark_changed()

    def actor_gradient(self, objective: Surrogate, batch: RolloutBatch) -> np.ndarray:
        self._differentiate_actor(objective, batch, self._features(batch.observations))
        return self._adam.gradient[self._actor_span].copy()

    def fisher(self, batch: RolloutBatch) -> Callable[[np.ndarray], np.ndarray]:
        # The Gauss-Newton form, Jᵀ·M·J·v, with J the network's Jacobian and M the distribution's Fisher matrix.
        trace: list[np.ndarray] = []
        outputs = self._actor.forward(self._features(batch.observations), trace)
        metric = self.family.fisher(self._head(outputs, self._log_std, batch.masks))
        slopes = self._actor.slopes(trace)

        def product(vector: np.ndarray) -> np.ndarray:
            direction = self._weights.views(vector)
            change = self._actor.tangent(trace, slopes, layers(direction[self._first :]))
            change = self._head(change, direction[0] if self._first else None, None)
            self._backward_actor(trace, slopes, metric(change))
            return self._adam.gradient[self._actor_span] / batch.size

        return product
