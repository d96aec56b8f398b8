"""Each kind of policy and of prior as a module that takes observations, as ``predict`` does, and masks.

For discrete actions it gives logits, with ``-inf`` where an action is forbidden. For Box actions it gives the flat
action, in [−1, 1]ᵈ if the policy is squashed.
"""

import copy
import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.lstm import one_step
from sb3_softrl.agent.mixture_policy import MixturePolicy
from sb3_softrl.agent.priors import FunctionPrior, ModelPrior, TablePrior, VectorPrior
from sb3_softrl.agent.product import family_of
from sb3_softrl.agent.torch_distributions import params_of, peer_logits
from sb3_softrl.common.observations import arrays_of, map_arrays
from sb3_softrl.deployment.mode_search import ModeSearch
from sb3_softrl.deployment.observations import normalization, to_network
from sb3_softrl.deployment.samples import ROWS, sample_observations


def policy_of(model: Any) -> nn.Module:
    """A copy of all that the model acts with."""
    if isinstance(model.policy, MixturePolicy):
        return ModeSearch(to_network(model.observation_space), _copied(model.policy))
    if hasattr(model, "_network_temperature"):
        return _SoftGreedy(model)
    return _Actor(model) if isinstance(model.policy, ActorCriticPolicy) else _Peer(model)


def _copied(network: Any) -> Any:
    """A deep copy, less what only training needs."""
    holders = [*network.modules(), *([network.action_dist] if hasattr(network, "action_dist") else [])]
    memo: dict[int, Any] = {}
    for name, value in (item for holder in holders for item in vars(holder).items()):
        if isinstance(value, th.Tensor):  # What a forward pass left behind may be part of autograd's graph.
            memo[id(value)] = value.detach().to("cpu", copy=True)
        elif name in ("distribution", "distributions", "weights_dist") or isinstance(value, th.optim.Optimizer):
            memo[id(value)] = None
    try:
        return copy.deepcopy(network, memo)
    except Exception as error:
        raise ValueError(f"Cannot export this model: its {type(network).__name__} cannot be copied: {error}") from error


def _masked(logits: th.Tensor, allowed: th.Tensor | None) -> th.Tensor:
    return logits if allowed is None else th.where(allowed, logits, -math.inf)


def _gaps(logits: th.Tensor, parts: Any) -> th.Tensor:
    """Each less the largest of its part."""
    return th.cat([logits[:, part] - logits[:, part].amax(dim=1, keepdim=True) for part in parts], dim=1)


class _Actor(nn.Module):
    """An actor has learned its prior's weights, so only the prior's zeros are left to apply."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inputs, self.policy = to_network(model.observation_space), _copied(model.policy)
        self.own_forward = getattr(self.policy.forward, "__func__", None) is not ActorCriticPolicy.forward
        self.recurrent, family = hasattr(self.policy, "lstm_actor"), family_of(model.action_space)
        self.n_logits, self.n_normals = family.n_logits, family.box.size if family.box else 0
        self.squashed = hasattr(model, "_engine") and model._engine.family.squashed
        self.prior = _prior_of(model, only_zeros=True) if family.parts else None

    def forward(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        if self.recurrent:  # It is a prior, of which only the zeros count, and no memory changes those.
            layers, _, size = self.policy.lstm_hidden_state_shape
            blank = self.policy.action_net.weight.new_zeros(layers, arrays_of(observations)[0].shape[0], size)
            return self.step(observations, masks, blank, blank)[0]
        if self.own_forward:
            self.policy(self.inputs(observations), deterministic=True)
            distribution = self.policy.action_dist
        else:
            distribution = self.policy.get_distribution(self.inputs(observations))
        return self._read(distribution, observations, masks)

    def step(self, observations: PyTorchObs, masks: th.Tensor | None, *state: th.Tensor) -> tuple[th.Tensor, ...]:
        """The same for a recurrent policy, with the next state."""
        policy, features = self.policy, self.policy.extract_features(self.inputs(observations))
        hidden, cell = one_step(policy.lstm_actor, features if policy.share_features_extractor else features[0], *state)
        distribution = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(hidden[-1]))
        return self._read(distribution, observations, masks), hidden, cell

    def _read(self, distribution: Any, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        params = params_of(distribution)
        logits, mean = params[:, : self.n_logits], params[:, self.n_logits : self.n_logits + self.n_normals]
        mean = mean.tanh() if self.squashed else mean
        if not self.n_logits:
            return mean
        allowed = masks if self.prior is None else self.prior(observations, masks)[:, : self.n_logits] > -math.inf
        return th.cat([_masked(logits, allowed), mean], dim=1) if self.n_normals else _masked(logits, allowed)


class _SoftGreedy(nn.Module):
    """``log π = log prior + Q/τ``, up to a constant. At τ = 0 the prior shares the probability among the best."""

    columns: th.Tensor | None

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inputs, self.q_net = to_network(model.observation_space), _copied(model.policy.q_net)
        self.temperature = float(model._network_temperature)
        self.prior, self.parts = _prior_of(model, only_zeros=False), model._layout.parts
        # Where Q lists combinations: the columns of a mask that each is made of, unless the prior lists them too.
        joint = model._layout.joint if len(model._prior.parts) > 1 else None
        self.register_buffer("columns", None if joint is None else th.tensor(joint.mask_columns))

    def forward(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        q = self.q_net(self.inputs(observations))
        if self.prior is not None:
            log_prior = self.prior(observations, masks)
        else:
            log_prior = q.new_zeros(1, 1) if masks is None else _masked(q.new_zeros(1, 1), masks)
        if self.columns is not None and log_prior.shape[1] > 1:
            log_prior = log_prior[:, self.columns].sum(dim=2)
        gaps = _gaps(_masked(q, log_prior > -math.inf), self.parts)  # A large Q/τ would round the prior away.
        return gaps / self.temperature + log_prior if self.temperature > 0 else _masked(log_prior, gaps == 0)


class _Peer(nn.Module):
    """A MaskablePPO or a DQN, which can be a prior."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inputs, self.policy = to_network(model.observation_space), _copied(model.policy)
        self.exploration_final_eps = getattr(model, "exploration_final_eps", None)

    def forward(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        logits = peer_logits(self, self.inputs(observations), masks)
        return _masked(logits, logits > FORBIDDEN / 2)


class _TablePrior(nn.Module):
    """One row of log-probabilities for all observations, or one for each Discrete observation."""

    log_probs: th.Tensor

    def __init__(self, log_probs: np.ndarray, start: int = 0) -> None:
        super().__init__()
        self.register_buffer("log_probs", th.tensor(log_probs))
        self.start = start

    def forward(self, observations: Any, masks: th.Tensor | None) -> th.Tensor:
        rows = self.log_probs if len(self.log_probs) == 1 else self.log_probs[observations.long() - self.start]
        return _masked(rows, masks)


class _FunctionPrior(nn.Module):
    """A user's function, called on raw observations as tensors."""

    def __init__(self, learner: Any) -> None:
        super().__init__()
        self.inputs, self.function = normalization(learner, undo=True), copy.deepcopy(learner.prior)

    def forward(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        probabilities = self.function(map_arrays(th.clone, self.inputs(observations)))  # It may write to them.
        if not isinstance(probabilities, th.Tensor):
            raise TypeError(f"it returns a {type(probabilities).__name__}, not a tensor")
        return _masked(probabilities.double().log().float(), masks)


class _TrainedPrior(nn.Module):
    """Another model's policy, which sees the observations through its own normaliser."""

    def __init__(self, learner: Any) -> None:
        super().__init__()
        self.inputs = nn.Sequential(normalization(learner, undo=True), normalization(learner.prior))
        self.policy = policy_of(learner.prior)
        self.cutoff, self.parts = learner._prior.cutoff, learner._prior.parts

    def forward(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        logits = self.policy(self.inputs(observations), masks)
        if not self.cutoff:
            return logits
        return _masked(logits, _gaps(logits, self.parts) >= math.log(self.cutoff))


def _prior_of(model: Any, only_zeros: bool) -> nn.Module | None:
    """The model's prior, or ``None`` if it has no say. With ``only_zeros``, its other probabilities have none."""
    prior, space = getattr(model, "_prior", None), model.observation_space
    if isinstance(prior, ModelPrior):
        return _TrainedPrior(model)
    if isinstance(prior, VectorPrior):
        return _TablePrior(prior.log_probs(None, None))
    if not isinstance(prior, TablePrior | FunctionPrior):
        return None
    if isinstance(space, spaces.Discrete):
        return _TablePrior(prior.log_probs(np.arange(space.n) + space.start, None), int(space.start))
    module, (_, observations) = _FunctionPrior(model), sample_observations(model)
    try:
        module(map_arrays(th.tensor, observations), None)
        return module
    except Exception as error:
        if not only_zeros or np.isinf(prior.log_probs(observations, None)).any():
            role = "forbids some actions" if only_zeros else "takes part in choosing each action"
            raise ValueError(
                f"Cannot export this model: the function in prior {role}, and does not run on tensors ({error}). "
                "Write it in PyTorch, starting from torch.as_tensor(observations), and assign it to model.prior."
            ) from error
    warnings.warn(
        f"The function in prior does not run on tensors, and is left out. Only its zeros change this model's actions, "
        f"and it gave none for {ROWS} sampled observations. If it has any, write it in PyTorch.",
        stacklevel=2,
    )
    return None
