"""The engines that run a stock MLP on the CPU by hand, in NumPy, on the memory of its torch weights."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_softrl.common.errors import require_finite
from sb3_softrl.engines.fast.coverage import Snapshot, stacks, trained_networks, weights_of
from sb3_softrl.engines.fast.flat import FlatAdam, FlatWeights
from sb3_softrl.engines.fast.mlp import Layers, Mlp
from sb3_softrl.engines.interface import MAX_LOG_RATIO, Batch, Engine, Losses, PolicyEngine, QEngine, Surrogate
from sb3_softrl.policies.distributions import FORBIDDEN, Categorical, Gaussian

_ACTOR, _CRITIC = 0, 1
# A long batch is evaluated in pieces of this many rows, whose activations stay in the cache.
_PIECE = 512


def _layers(views: Sequence[np.ndarray]) -> Layers:
    return list(zip(views[::2], views[1::2], strict=True))


def _mlp(stack: Sequence[nn.Module], weights: Sequence[np.ndarray], gradients: Sequence[np.ndarray]) -> Mlp:
    return Mlp(_layers(weights), _layers(gradients), relu=any(type(layer) is nn.ReLU for layer in stack))


class _NumpyEngine(Engine):
    name = "numpy"
    _snapshot: Snapshot

    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        networks = trained_networks(policy)
        self._weights = FlatWeights(list(chain(*networks)))
        self._adam = FlatAdam(self._weights, policy.optimizer, list(accumulate(map(len, networks), initial=0)))
        self._discrete = observation_space if isinstance(observation_space, spaces.Discrete) else None
        self._image = policy.normalize_images and is_image_space(observation_space)

    def serves(self, policy: object) -> bool:
        return self._snapshot.matches(policy)

    def _features(self, observations: np.ndarray) -> np.ndarray:
        """What SB3's preprocessing and ``FlattenExtractor`` give."""
        if self._discrete is not None:
            states = (observations.reshape(-1) - self._discrete.start).astype(np.int64)
            if states.min() < 0 or states.max() >= self._discrete.n:
                raise ValueError(f"An observation lies outside {self._discrete}: {np.unique(observations)}")
            one_hot = np.zeros((len(states), self._discrete.n), np.float32)
            one_hot[np.arange(len(states)), states] = 1
            return one_hot
        if observations.ndim != 2:
            observations = observations.reshape(len(observations), -1)
        features = observations.astype(np.float32, copy=False)
        return features / 255 if self._image else features

    def _outputs(self, network: Mlp, observations: np.ndarray) -> np.ndarray:
        if len(observations) <= _PIECE:
            return network.forward(self._features(observations))
        starts = range(0, len(observations), _PIECE)
        return np.concatenate([self._outputs(network, observations[start : start + _PIECE]) for start in starts])


class NumpyPolicyEngine(_NumpyEngine, PolicyEngine):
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
        self._actor = _mlp(actor, weights[first:stop], gradients[first:stop])
        self._critic = _mlp(critic, weights[stop:], gradients[stop:])
        self._actor_span = self._weights.span(0, stop)
        self._snapshot = Snapshot(policy)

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

    def _differentiate_actor(self, objective: Surrogate, batch: Batch, features: np.ndarray) -> float | None:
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

    def _differentiate_critic(self, objective: Surrogate, batch: Batch, features: np.ndarray) -> float:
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

    def descend(self, objective: Surrogate, batch: Batch) -> Losses | None:
        features = self._features(batch.observations)
        policy_loss = self._differentiate_actor(objective, batch, features)
        if policy_loss is None:
            return None
        with_critic = objective.value_weight > 0
        value_loss = self._differentiate_critic(objective, batch, features) if with_critic else 0.0
        self._adam.step(_ACTOR, _CRITIC if with_critic else _ACTOR, objective.max_grad_norm)
        return Losses(policy_loss, value_loss)

    def fit_values(self, batch: Batch) -> float:
        loss = self._differentiate_critic(Surrogate(value_weight=1.0), batch, self._features(batch.observations))
        self._adam.step(_CRITIC, _CRITIC, np.inf)
        return loss

    def actor_weights(self) -> np.ndarray:
        return self._weights.data[self._actor_span].copy()

    def set_actor_weights(self, weights: np.ndarray) -> None:
        self._weights.data[self._actor_span] = weights
        self._weights.mark_changed()

    def actor_gradient(self, objective: Surrogate, batch: Batch) -> np.ndarray:
        self._differentiate_actor(objective, batch, self._features(batch.observations))
        return self._adam.gradient[self._actor_span].copy()

    def fisher(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        # The Gauss-Newton form, Jᵀ·M·J·v, with J the network's Jacobian and M the distribution's Fisher matrix.
        trace: list[np.ndarray] = []
        outputs = self._actor.forward(self._features(batch.observations), trace)
        metric = self.family.fisher(self._head(outputs, self._log_std, batch.masks))
        slopes = self._actor.slopes(trace)

        def product(vector: np.ndarray) -> np.ndarray:
            direction = self._weights.views(vector)
            change = self._actor.tangent(trace, slopes, _layers(direction[self._first :]))
            change = self._head(change, direction[0] if self._first else None, None)
            self._backward_actor(trace, slopes, metric(change))
            return self._adam.gradient[self._actor_span] / batch.size

        return product


class NumpyQEngine(_NumpyEngine, QEngine):
    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        super().__init__(policy, observation_space)
        online, target = stacks(policy)
        self._target_weights = FlatWeights(weights_of(target))
        self._online = _mlp(online, self._weights.views(self._weights.data), self._weights.views(self._adam.gradient))
        self._target = _mlp(target, self._target_weights.views(self._target_weights.data), [])
        self._snapshot = Snapshot(policy)

    def q_values(self, observations: np.ndarray, target: bool = False) -> np.ndarray:
        return self._outputs(self._target if target else self._online, observations)

    def regress(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        targets: np.ndarray,
        included: np.ndarray | None,
        max_grad_norm: float,
    ) -> float:
        trace: list[np.ndarray] = []
        q = self._online.forward(self._features(observations), trace)
        taken = np.arange(len(q)), actions
        errors = q[taken] - targets
        if included is not None:
            errors *= included
        loss = float(errors.dot(errors)) / len(q)
        require_finite("loss", loss)
        gradient = np.zeros(q.shape, np.float32)
        gradient[taken] = errors * (2 / len(q))
        self._online.backward(trace, self._online.slopes(trace), gradient)
        self._adam.step(0, 0, max_grad_norm)
        return loss

    def update_target(self, rate: float) -> None:
        target = self._target_weights.data
        target *= 1 - rate
        target += rate * self._weights.data
        self._target_weights.mark_changed()
