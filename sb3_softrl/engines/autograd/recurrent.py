"""sb3-contrib's LSTM policies. Their own methods take one step at a time wherever an episode starts in a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.lstm import Padding, one_step
from sb3_softrl.common.observations import count_rows
from sb3_softrl.engines.autograd.actor_critic import AutogradPolicyEngine
from sb3_softrl.engines.interface import RolloutBatch
from sb3_softrl.engines.sequences import Sequences, observations_in

_REPLACED = ("forward", "evaluate_actions", "get_distribution", "predict_values", "_predict", "_process_sequence")


class RecurrentEngine(AutogradPolicyEngine):
    """Takes :class:`Sequences`. Plain observations are each the first step of an episode."""

    def __init__(self, policy: Any, observation_space: spaces.Space, family: Family) -> None:
        for name in _REPLACED:
            if getattr(type(policy), name) is not getattr(RecurrentActorCriticPolicy, name):
                raise TypeError(
                    f"{type(policy).__name__}.{name} would not be called, since whole sequences go through the layers "
                    "directly. Change the features extractor, mlp_extractor or _get_action_dist_from_latent instead."
                )
        lstm = policy.lstm_actor
        if lstm.bidirectional or lstm.batch_first or lstm.proj_size:
            raise ValueError(f"lstm_kwargs may set only bias and dropout, got {policy.lstm_kwargs}")
        super().__init__(policy, observation_space, family)
        self._own_forward = self._own_evaluation = False
        self.memory_shape = 2 if policy.lstm_critic is None else 4, lstm.num_layers, lstm.hidden_size

    def inputs(self, observations: Any, training: bool) -> tuple[Any, Sequences]:
        if type(observations) is not Sequences:
            observations = Sequences(observations, np.zeros((count_rows(observations), *self.memory_shape), np.float32))
        return super().inputs(observations.observations, training), observations

    def _pieces(self, observations: Any) -> list[slice]:
        return [slice(None)]  # A cut would put a stored memory in place of the present weights' own.

    @th.no_grad()
    def _evaluate(self, observations: Any, masks: np.ndarray | None, actor: bool, critic: bool) -> list[Any]:
        both = self._forward(self.inputs(observations, training=False), masks, actor, critic)
        return [None if one is None else one.cpu().numpy() for one in both]

    def _forward(self, inputs: Any, masks: np.ndarray | None, actor: bool, critic: bool) -> tuple[Any, Any]:
        policy, (tensors, steps) = self._policy, inputs
        features = policy.extract_features(tensors)
        features = (features, features) if policy.share_features_extractor else features
        lstms = policy.lstm_actor, policy.lstm_critic
        if steps.order is None:
            memory = self.tensor(steps.memory.transpose(1, 2, 0, 3))
            after = [one_step(lstms[i], features[i], memory[2 * i], memory[2 * i + 1]) for i in range(len(memory) // 2)]
            steps.after = (
                th.stack([part for state in after for part in state]).detach().cpu().numpy().transpose(2, 0, 1, 3)
            )
            latents: list[Any] = [hidden[-1] for hidden, _ in after]
        else:
            padding, needed = Padding(steps.order, self._device), (actor or policy.shared_lstm, critic and lstms[1])
            latents = [
                padding.run(lstms[i], features[i], steps.memory[:, 2 * i : 2 * i + 2]) if needed[i] else None
                for i in range(2)
            ]
        params = self._masked(self._head(policy.mlp_extractor.forward_actor(latents[0])), masks) if actor else None
        if not critic:
            return params, None
        latent = latents[0].detach() if policy.shared_lstm else latents[1] if lstms[1] else policy.critic(features[1])
        return params, policy.value_net(policy.mlp_extractor.forward_critic(latent)).flatten()

    def act(self, observations: Any, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        params, sde = self.params(observations, masks), self._policy.action_dist
        if not self._policy.use_sde:
            return self.family.sample(params, rng)
        with th.no_grad():
            return self.family.mode(params) + sde.get_noise(sde._latent_sde).cpu().numpy()

    def _loss_at(self, params: Any, values: Any, objective: Any, batch: RolloutBatch, loss: Any) -> Any:
        plain = batch._replace(observations=observations_in(batch.observations))
        return super()._loss_at(params, values, objective, plain, loss)

    def fisher(self, batch: RolloutBatch) -> Callable[[np.ndarray], np.ndarray]:
        with _twice_differentiable():
            return super().fisher(batch)


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """The fused LSTMs of oneDNN and cuDNN have no second derivative."""
    with th.backends.mkldnn.flags(enabled=False, allow_tf32=None), th.backends.cudnn.flags(enabled=False):
        yield
