"""The engines that run any policy, on any device, through PyTorch."""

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
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.observations import Observations, arrays_of, map_arrays, select_rows, start_of
from sb3_softrl.engines.interface import MAX_LOG_RATIO, Batch, Engine, Losses, PolicyEngine, QEngine, Surrogate
from sb3_softrl.policies import torch_distributions
from sb3_softrl.policies.distributions import FORBIDDEN, Family

# A long batch is evaluated in pieces of about this many input numbers, to bound the memory that activations take.
_PIECE = 2**21
_PLAIN_HEADS = (CategoricalDistribution, DiagGaussianDistribution, SquashedDiagGaussianDistribution)
_POLICY_METHODS = ("get_distribution", "predict_values", "extract_features", "_get_action_dist_from_latent")


class AutogradEngine(Engine):
    """What every autograd engine needs: tensors on the policy's device, and a guarded optimizer step."""

    name = "autograd"

    def __init__(self, policy: Any, observation_space: spaces.Space) -> None:
        self._policy = policy
        self._device = policy.device
        self._start = start_of(observation_space)

    def serves(self, policy: object) -> bool:
        return self._policy.device == self._device and policy is self._policy

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        # A copy is always aligned alike, and BLAS rounds by alignment: a view would make runs irreproducible.
        return th.tensor(np.ascontiguousarray(array), device=self._device)

    def _inputs(self, observations: Observations, training: bool) -> Any:
        if self._policy.training != training:
            self._policy.set_training_mode(training)
        if self._start is not None:
            observations = map_arrays(np.subtract, observations, self._start)
        return map_arrays(self._tensor, observations)

    def _step(self, loss: th.Tensor, max_grad_norm: float, spared: Sequence[th.Tensor] = ()) -> None:
        require_finite("loss", loss.item())
        optimizer = self._policy.optimizer
        optimizer.zero_grad()
        if not loss.requires_grad:
            return
        loss.backward()
        for parameter in spared:
            parameter.grad = None
        trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = th.nn.utils.get_total_norm([p.grad for p in trained])
        require_finite("gradient", norm.item())
        if norm > max_grad_norm:
            th.nn.utils.clip_grads_with_norm_(trained, max_grad_norm, norm)
        # On the CPU, Adam defaults to a slow loop. The flag is set for this step only, so it is never saved.
        fusable = type(optimizer) is th.optim.Adam and self._device.type == "cpu"
        groups = [g for g in optimizer.param_groups if fusable and g["fused"] is None and g["foreach"] is None]
        try:
            for group in groups:
                group["fused"] = True
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = None


def _pieces(observations: Observations) -> list[slice]:
    arrays = arrays_of(observations)
    count = len(arrays[0])
    rows = max(1, _PIECE * count // sum(array.size for array in arrays))
    return [slice(start, start + rows) for start in range(0, count, rows)]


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

    def serves(self, policy: object) -> bool:
        return super().serves(policy) and (self._actor is None or self._trainable == self._trainable_ids())

    def _trainable_ids(self) -> list[int]:
        return [id(parameter) for parameter in self._policy.parameters() if parameter.requires_grad]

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
        return params if params is None or masks is None else th.where(self._tensor(masks), params, FORBIDDEN)

    def _evaluate_actions(self, inputs: Any, batch: Batch) -> tuple[th.Tensor, th.Tensor]:
        """The params and the values, from the method through which SB3 trains a policy."""
        actions = self._tensor(batch.actions)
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
                self._inputs(select_rows(observations, piece), training=False),
                None if masks is None else masks[piece],
                actor,
                critic,
            )
            for piece in _pieces(observations)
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
            sde = self._policy.get_distribution(self._inputs(observations, training=False))
            return (sde.distribution.mean + sde.get_noise(sde._latent_sde)).cpu().numpy()

    def _loss(self, objective: Surrogate, batch: Batch, training: bool) -> tuple[th.Tensor, Losses] | None:
        inputs = self._inputs(batch.observations, training)
        critic = objective.value_weight > 0
        if self._own_evaluation:
            params, values = self._evaluate_actions(inputs, batch)
        else:
            params, values = self._forward(inputs, batch.masks, actor=True, critic=critic)
        log_probs = torch_distributions.log_prob(self.family, params, self._tensor(batch.actions))
        log_ratio = (log_probs - self._tensor(batch.old_log_probs)).clamp(max=MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        if objective.max_kl is not None and (ratio - 1 - log_ratio).mean() > objective.max_kl:
            return None
        advantages = self._tensor(batch.advantages)
        gains = ratio * advantages
        if objective.clip_range is not None:
            gains = th.min(gains, ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range) * advantages)
        loss = policy_loss = -gains.sum()
        if objective.kl_weight:
            kl = torch_distributions.kl(self.family, self._tensor(batch.old_params), params)
            loss = loss + objective.kl_weight * kl.sum()
        if objective.entropy_weight:
            loss = loss - objective.entropy_weight * torch_distributions.entropy(self.family, params).sum()
        value_loss = loss.new_zeros(())
        if critic:
            if objective.value_clip_range is not None:
                old = self._tensor(batch.old_values)
                values = old + (values - old).clamp(-objective.value_clip_range, objective.value_clip_range)
            value_loss = th.nn.functional.mse_loss(values, self._tensor(batch.returns), reduction="sum")
            loss = loss + objective.value_weight * value_loss
        divisor = objective.divisor or batch.size
        return loss / divisor, Losses(policy_loss.item() / divisor, value_loss.item() / divisor)

    def descend(self, objective: Surrogate, batch: Batch) -> Losses | None:
        result = self._loss(objective, batch, training=True)
        if result is None:
            return None
        self._step(result[0], objective.max_grad_norm)
        return result[1]

    # The methods below serve a trust region. They stay in evaluation mode, because dropout or a change in
    # batch-norm statistics would move the policy without regard to the bound.

    def _actor_parameters(self) -> list[th.Tensor]:
        """The trainable parameters that the graph of the action distribution reaches."""
        if self._actor is None:
            self._trainable = self._trainable_ids()
            trainable = [parameter for parameter in self._policy.parameters() if parameter.requires_grad]
            params, _ = self._forward(self._inputs(self._sample, training=False), None, actor=True, critic=False)
            if not params.requires_grad:
                self._actor = []
                return self._actor
            reached = th.autograd.grad(params.sum(), trainable, allow_unused=True)
            self._actor = [parameter for parameter, grad in zip(trainable, reached, strict=True) if grad is not None]
        return self._actor

    def fit_values(self, batch: Batch) -> float:
        spared = self._actor_parameters()
        _, values = self._forward(self._inputs(batch.observations, training=False), None, actor=False, critic=True)
        loss = th.nn.functional.mse_loss(values, self._tensor(batch.returns))
        self._step(loss, np.inf, spared)
        return loss.item()

    def actor_weights(self) -> np.ndarray:
        if not self._actor_parameters():
            raise ValueError("Every weight of the actor is frozen, so there is no policy to train")
        return _flatten(self._actor_parameters()).detach().cpu().numpy()

    def set_actor_weights(self, weights: np.ndarray) -> None:
        actor = self._actor_parameters()
        with th.no_grad():
            for parameter, part in zip(actor, self._tensor(weights).split([p.numel() for p in actor]), strict=True):
                parameter.copy_(part.view_as(parameter))

    def actor_gradient(self, objective: Surrogate, batch: Batch) -> np.ndarray:
        actor = self._actor_parameters()
        objective = objective._replace(divisor=objective.divisor or batch.size)
        gradient = np.zeros_like(self.actor_weights())
        for piece in _pieces(batch.observations):
            loss, _ = self._loss(objective, batch.rows(piece), training=False)  # type: ignore[misc]
            require_finite("loss", loss.item())
            gradient += _flatten(th.autograd.grad(loss, actor)).cpu().numpy()
        return gradient

    def fisher(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        actor = self._actor_parameters()
        params, _ = self._forward(self._inputs(batch.observations, False), batch.masks, actor=True, critic=False)
        kl = torch_distributions.kl(self.family, params.detach(), params).mean()
        slope = _flatten(th.autograd.grad(kl, actor, create_graph=True))

        def product(vector: np.ndarray) -> np.ndarray:
            curvature = th.autograd.grad(slope, actor, self._tensor(vector), retain_graph=True, materialize_grads=True)
            return _flatten(curvature).cpu().numpy()

        return product


class AutogradQEngine(AutogradEngine, QEngine):
    @th.no_grad()
    def q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        network = self._policy.q_net_target if target else self._policy.q_net
        # The target network is always in evaluation mode, so it need not switch the policy's.
        return network(self._inputs(observations, training=target and self._policy.training)).cpu().numpy()

    def regress(
        self,
        observations: Observations,
        actions: np.ndarray,
        targets: np.ndarray,
        included: np.ndarray | None,
        max_grad_norm: float,
    ) -> float:
        q = self._policy.q_net(self._inputs(observations, training=True))
        errors = q.gather(1, self._tensor(actions)[:, None])[:, 0] - self._tensor(targets)
        if included is not None:
            errors = errors * self._tensor(included)
        loss = errors.square().mean()
        self._step(loss, max_grad_norm)
        return loss.item()

    def update_target(self, rate: float) -> None:
        network, target = self._policy.q_net, self._policy.q_net_target
        polyak_update(network.parameters(), target.parameters(), rate)
        polyak_update(get_parameters_by_name(network, ["running_"]), get_parameters_by_name(target, ["running_"]), 1.0)


def _overrides(policy: ActorCriticPolicy, method: str) -> bool:
    return getattr(getattr(policy, method), "__func__", None) is not getattr(ActorCriticPolicy, method)


def _flatten(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.reshape(-1) for tensor in tensors])


def _any_element(space: Any) -> Observations:
    """An observation to trace the graph with. Sampling one would advance the space's generator."""
    if isinstance(space, spaces.Dict):
        return {key: _any_element(part) for key, part in space.items()}
    return np.asarray(getattr(space, "start", np.zeros(space.shape, space.dtype)))
