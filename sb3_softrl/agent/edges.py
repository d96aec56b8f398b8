"""The layers of a policy that meet the env's units, and how they present standardised weights in those units.

An edge computes ``shift + scale·(W·(x − centre)·gain + b)``. Hooks add all but W and b, so the policy takes the env's
observations and gives its values and actions. Its ``state_dict`` holds the equivalent plain weights, which any SB3
policy can load. The exact ones travel in the dict's metadata.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_softrl.agent.q_networks import Dueling
from sb3_softrl.common.arrays import as_numpy


class Frame(NamedTuple):
    """The units in which the networks work, in float64. One is never changed, only replaced."""

    centre: Any  # of each feature
    gain: Any
    limit: Any  # of a standardised feature's size
    value_shift: Any
    value_scale: Any
    action_shift: Any  # of each of the actor's outputs
    action_scale: Any

    @classmethod
    def identity(cls, n_features: int) -> "Frame":
        return cls(np.zeros(n_features), np.ones(n_features), np.full(n_features, np.inf), 0.0, 1.0, 0.0, 1.0)

    def equals(self, other: "Frame") -> bool:
        return all(map(np.array_equal, self, other))


class Edge:
    """
    :param features: For each of the layer's inputs the feature that it is, or −1. ``None`` if it reads none.
    :param gives: ``"value"``, ``"action"`` or ``None``.
    """

    def __init__(self, normalizer: Any, layer: Any, features: np.ndarray | None, gives: str | None) -> None:
        self._normalizer, self.layer, self.features, self.gives = normalizer, layer, features, gives
        self._names = ("weight_ih_l0", "bias_ih_l0") if isinstance(layer, nn.LSTM) else ("weight", "bias")
        self.hooks = [layer.register_state_dict_post_hook(_Hook(self._save))]
        self.hooks.append(layer.register_load_state_dict_pre_hook(self._load))
        if features is not None:
            self.hooks.append(layer.register_forward_pre_hook(self._before))
        if gives is not None:
            self.hooks.append(layer.register_forward_hook(self._after, prepend=True))

    @property
    def parameters(self) -> list[th.Tensor]:
        return [getattr(self.layer, name) for name in self._names]

    def input_units(self, frame: Frame) -> list[Any]:
        """The centre, the gain and the limit of each input."""
        neutral = [0.0, 1.0, np.inf]
        if self.features is None:
            return neutral
        return [np.append(units, other)[self.features] for units, other in zip(frame, neutral, strict=False)]

    def output_units(self, frame: Frame) -> tuple[Any, Any]:
        """The shift and the scale of each output."""
        return frame[3:5] if self.gives == "value" else frame[5:] if self.gives == "action" else (0.0, 1.0)

    def converted(self, weights: Iterable[th.Tensor], old: Frame, new: Frame) -> list[th.Tensor]:
        """The weight and the bias that compute in the new frame what these do in the old one."""
        weight, bias = (as_numpy(one).astype(np.float64) for one in weights)
        (centre, gain, _), (new_centre, new_gain, _) = self.input_units(old), self.input_units(new)
        (shift, scale), (new_shift, new_scale) = self.output_units(old), self.output_units(new)
        bias += (weight * ((new_centre - centre) * gain)).sum(axis=1)
        weight *= np.reshape(_ratio(scale, new_scale), (-1, 1)) * _ratio(gain, new_gain)
        bias = bias * _ratio(scale, new_scale) + (shift - new_shift) / np.where(new_scale, new_scale, 1)
        own = self.parameters[0]
        return [th.from_numpy(one).to(own.dtype).to(own.device) for one in (weight, bias)]

    # Calls of the policy.

    def _before(self, _: Any, inputs: tuple[Any, ...]) -> Any:
        if self._normalizer.bypassed:
            return None
        first, *rest = inputs
        centre, gain, limit = (first.new_tensor(one) for one in self.input_units(self._normalizer.frame))
        return ((first - centre) * gain).clamp(-limit, limit), *rest

    def _after(self, _: Any, __: Any, outputs: th.Tensor) -> th.Tensor:
        shift, scale = self.output_units(self._normalizer.frame)
        if self.gives == "action":
            return th.addcmul(outputs.new_tensor(shift), outputs, outputs.new_tensor(scale))
        return outputs * scale + shift if shift else outputs * scale

    # The state dict.

    def _save(self, _: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
        keys, normalizer = [prefix + name for name in self._names], self._normalizer
        if isinstance(state[keys[0]], nn.Parameter):  # A tracer asks for the parameters themselves.
            return
        weights, frame = [state[key] for key in keys], normalizer.frame
        exact = {"weights": weights, "frame": [th.tensor(np.array(one)) for one in frame], "new": normalizer.new}
        metadata["standardized"] = exact
        state.update(zip(keys, self.converted(weights, frame, normalizer.identity), strict=True))

    def _load(self, _: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *__: Any) -> None:
        keys, normalizer = [prefix + name for name in self._names], self._normalizer
        pairs = zip(keys, self.parameters, strict=True)
        if not any(given := [getattr(state.get(key), "shape", None) == own.shape for key, own in pairs]):
            return
        frame, new = normalizer.identity, False
        if all(given) and (exact := metadata.get("standardized")) and len(exact["frame"][0]) == len(frame.centre):
            saved = Frame._make(as_numpy(one) if one.ndim else one.item() for one in exact["frame"])
            plain = self.converted(exact["weights"], saved, frame)
            # Unless someone has edited the plain weights, the exact ones stand for them.
            if all(th.allclose(state[key].to(one), one, 1e-6, 0) for key, one in zip(keys, plain, strict=True)):
                frame, new = saved, exact["new"]
                state.update(zip(keys, exact["weights"], strict=True))
        normalizer.move(frame, convert=True)  # The state dict may leave out other weights.
        normalizer.new = new


class _Hook:
    """PyTorch sets an attribute on this kind of hook, which a method does not allow."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        self._method(*arguments)


def _ratio(old: Any, new: Any) -> Any:
    """A unit stays 0 only if it was 0, and the weights behind it then stay as they are."""
    return np.where(new, old, 1) / np.where(new, new, 1)


def is_edge_hook(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), Edge)


def _is_linear(layer: Any) -> bool:
    return (type(layer) is nn.Linear and layer.bias is not None) or (type(layer) is nn.LSTM and layer.bias)


def last_layer(network: nn.Module) -> list[nn.Module]:
    """The network's output layer, if it ends in a plain one."""
    *_, last = (module for module in network.modules() if type(module) is not Dueling)
    return [last] if _is_linear(last) else []


def find_readers(
    policy: nn.Module, rows: th.Tensor, groups: Iterable[slice], run: Callable[[th.Tensor], list[th.Tensor]]
) -> dict[nn.Module, np.ndarray]:
    """The linear layers that receive features unchanged, with the feature at each of their inputs, or −1.

    They are found by watching, so a custom extractor is covered. If it also uses a group of features in another way,
    as an index or a mask perhaps, that group is left as the env gives it.

    :param rows: A few rows of features, in which no two columns are equal.
    :param run: From such rows to the outputs of every network.
    """
    index = {tuple(column): number for number, column in enumerate(rows.T.tolist())}
    found: dict[nn.Module, np.ndarray] = {}
    seen: dict[nn.Module, th.Tensor] = {}

    def watch(layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
        first, *rest = inputs
        if layer in found:  # Show it the same features as before, so that only other paths can change the outputs.
            return th.where(first.new_tensor(found[layer]) >= 0, seen[layer], first), *rest
        if isinstance(first, th.Tensor) and first.shape[:-1].numel() == len(rows):
            columns = np.array([index.get(tuple(one), -1) for one in first.reshape(len(rows), -1).T.tolist()])
            if (columns >= 0).any():
                found[layer], seen[layer] = columns, first.clone()
        return None

    with ExitStack() as undo, th.no_grad():
        for module in policy.modules():
            undo.callback(setattr, module, "training", module.training)
            if _is_linear(module):
                undo.enter_context(module.register_forward_pre_hook(watch, prepend=True))
        policy.eval()
        outputs, elsewhere = run(rows.clone()), np.zeros(rows.shape[1] + 1, bool)
        for group in groups:
            read = [one for columns in found.values() for one in columns if group.start <= one < group.stop]
            shuffled = rows.clone()
            shuffled[:, read] = rows[:, read].roll(1, 0)
            elsewhere[group] = bool(read) and not all(map(th.equal, run(shuffled), outputs))
    found = {layer: np.where(elsewhere[columns], -1, columns) for layer, columns in found.items()}
    return {layer: columns for layer, columns in found.items() if (columns >= 0).any()}
