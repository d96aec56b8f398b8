"""The agent of sb3-contrib's LSTM policies, whose own methods take one step at a time wherever an episode starts."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

from sb3_softrl.agent.actor_critic import ActorCriticAgent
from sb3_softrl.agent.sequences import Sequences
from sb3_softrl.common.arrays import as_numpy, is_numpy, like
from sb3_softrl.common.observations import arrays_of, count_rows
from sb3_softrl.common.structures import leaves_of

_REPLACED = ("forward", "evaluate_actions", "get_distribution", "predict_values", "_predict", "_process_sequence")
# Sequences are padded to one length together, for as long as the padding adds no more than their steps and these.
_SPARE_STEPS = 256


class RecurrentAgent(ActorCriticAgent):
    """Takes :class:`Sequences`. Plain observations are each the first step of an episode."""

    _stock_class = RecurrentActorCriticPolicy

    def __init__(self, policy: Any, observation_space: Any, action_space: Any) -> None:
        for name in _REPLACED:
            if getattr(type(policy), name) is not getattr(RecurrentActorCriticPolicy, name):
                raise TypeError(
                    f"{type(policy).__name__}.{name} would not be called, since whole sequences go through the layers "
                    "directly. Change the features extractor, mlp_extractor or _get_action_dist_from_latent instead."
                )
        lstm = policy.lstm_actor
        if lstm.bidirectional or lstm.batch_first or lstm.proj_size:
            raise ValueError(f"lstm_kwargs may set only bias and dropout, got {policy.lstm_kwargs}")
        super().__init__(policy, observation_space, action_space)
        self.memory_shape = 2 if policy.lstm_critic is None else 4, lstm.num_layers, lstm.hidden_size

    def _run_all(self, inputs: Any) -> list[th.Tensor]:
        """As sequences of one step each, since only those go through the LSTM's own ``forward``."""
        memory = np.zeros((n_rows := count_rows(inputs), *self.memory_shape), np.float32)
        return super()._run_all(Sequences(inputs, memory, 2 * np.arange(n_rows)))

    def _forward(self, inputs: Any, actor: bool, critic: bool, actions: th.Tensor | None) -> tuple[Any, Any]:
        policy, steps = self.policy, inputs
        if type(inputs) is not Sequences:
            first: Any = arrays_of(inputs)[0]
            steps = Sequences(inputs, first.new_zeros(first.shape[0], *self.memory_shape, dtype=th.float32))
        features = policy.extract_features(steps.observations)
        features = (features, features) if policy.share_features_extractor else features
        lstms = policy.lstm_actor, policy.lstm_critic
        if steps.order is None:
            memory = like(features[0], steps.memory).permute(1, 2, 0, 3).clone(memory_format=th.contiguous_format)
            after = [one_step(lstms[i], features[i], memory[2 * i], memory[2 * i + 1]) for i in range(len(memory) // 2)]
            steps.after = th.stack([part for state in after for part in state]).permute(2, 0, 1, 3)
            steps.after = as_numpy(steps.after) if is_numpy(steps.memory) else steps.after
            latents: list[Any] = [hidden[-1] for hidden, _ in after]
        else:
            padding, needed = Padding(steps.order, policy.device), (actor or policy.shared_lstm, critic and lstms[1])
            # cuDNN's LSTM has a gradient only in training mode, which a trust region stays out of.
            with (
                th.backends.cudnn.flags(enabled=False)
                if th.is_grad_enabled() and not policy.training
                else nullcontext()
            ):
                latents = [
                    padding.run(lstms[i], features[i], steps.memory[:, 2 * i : 2 * i + 2]) if needed[i] else None
                    for i in range(2)
                ]
        params = self._head(policy.mlp_extractor.forward_actor(latents[0])) if actor else None
        if not critic:
            return params, None
        latent = latents[0].detach() if policy.shared_lstm else latents[1] if lstms[1] else policy.critic(features[1])
        return params, policy.value_net(policy.mlp_extractor.forward_critic(latent))


def lstm_arguments(policy_class: type, arguments: dict[str, Any], observation_space: Any) -> dict[str, Any]:
    """``policy_kwargs``, less two of sb3-contrib's traps."""
    arguments = {"enable_critic_lstm": False, **arguments} if arguments.get("shared_lstm") else arguments
    default = getattr(inspect.signature(policy_class).parameters.get("features_extractor_class"), "default", None)
    extractor = arguments.get("features_extractor_class", default)
    if extractor is None or not any(isinstance(leaf, spaces.MultiDiscrete) for _, leaf in leaves_of(observation_space)):
        return arguments
    return arguments | {"features_extractor_class": partial(_with_plain_size, extractor)}


def _with_plain_size(extractor_class: Any, *args: Any, **kwargs: Any) -> Any:
    """SB3 counts a MultiDiscrete's features in a NumPy integer, which an LSTM refuses."""
    extractor = extractor_class(*args, **kwargs)
    extractor._features_dim = int(extractor.features_dim)
    return extractor


def one_step(lstm: nn.LSTM, inputs: th.Tensor, hidden: th.Tensor, cell: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """From (n, features), and h and c as (layers, n, size), to the next h and c. The output is the last layer's h."""
    states = []
    for layer, weights in enumerate(lstm.all_weights):
        states.append(th.lstm_cell(inputs, (hidden[layer], cell[layer]), *weights))
        inputs = th.dropout(states[-1][0], lstm.dropout, lstm.training) if lstm.dropout else states[-1][0]
    return th.stack([h for h, _ in states]), th.stack([c for _, c in states])


class Padding:
    """Rows as padded blocks of sequences. A row goes on from the one whose ``order`` is lower by 1."""

    def __init__(self, order: np.ndarray, device: th.device) -> None:
        rows = np.argsort(order)
        firsts = np.flatnonzero(np.diff(order[rows], prepend=order.min() - 2) != 1)
        lengths = np.diff(firsts, append=len(rows))
        #: For each block, its sequences' first rows, and the row at each (time, sequence). Padding repeats a row.
        self.blocks: list[tuple[np.ndarray, th.Tensor]] = []
        places, filled = np.empty(len(rows), np.int64), 0
        for group in _groups(lengths):
            times = np.arange(lengths[group[0]])[:, None]
            grid, real = rows[firsts[group] + np.minimum(times, lengths[group] - 1)], times < lengths[group]
            places[grid[real]] = filled + np.flatnonzero(real)
            self.blocks.append((grid[0], th.as_tensor(grid.ravel(), device=device)))
            filled += grid.size
        self._places = th.as_tensor(places, device=device)

    def run(self, lstm: nn.LSTM, inputs: th.Tensor, memory: np.ndarray) -> th.Tensor:
        """Each row's output. ``memory`` is (n, 2, layers, size), of which a sequence's first row counts."""
        outputs = []
        for firsts, grid in self.blocks:
            state: Any = inputs.new_tensor(np.ascontiguousarray(memory[firsts].transpose(1, 2, 0, 3))).unbind()
            outputs.append(lstm(inputs.index_select(0, grid).unflatten(0, (-1, len(firsts))), state)[0].flatten(0, 1))
        return th.cat(outputs).index_select(0, self._places)


def _groups(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The sequences, longest first."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        fits = lengths[left[0]] * np.arange(1, len(left) + 1) <= 2 * np.cumsum(lengths[left]) + _SPARE_STEPS
        count = len(left) if fits.all() else int(fits.argmin())
        yield left[:count]
        left = left[count:]
