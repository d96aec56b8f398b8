"""The networks, optimizers and tensors that a subclass keeps in attributes of its own."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_softrl.common.errors import NonFiniteError

_STATEFUL = th.nn.Module | th.optim.Optimizer


def is_trained(value: Any) -> bool:
    """Whether a value is a network, an optimizer or a trainable tensor, or a list or dict of nothing else."""
    if isinstance(value, list | tuple | dict):
        return bool(value) and all(map(is_trained, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _STATEFUL) or (isinstance(value, th.Tensor) and value.requires_grad and value.is_leaf)


def _within(attributes: Mapping[Any, Any], prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Each network, optimizer and tensor, with a path such as ``"critics.0"``."""
    for key, value in attributes.items():
        if isinstance(value, _STATEFUL | th.Tensor):
            yield f"{prefix}{key}", value
        elif depth and not isinstance(value, BaseAlgorithm | type | ModuleType):
            inner = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            inner = inner if isinstance(inner, dict) else getattr(value, "__dict__", {})
            yield from _within(inner, f"{prefix}{key}.", depth - 1)


def require_finite(attributes: Mapping[str, Any]) -> None:
    for path, value in _within(attributes):
        tensor = [(path, value)] if th.is_tensor(value) and is_trained(value) else []
        for name, weights in value.named_parameters(path) if isinstance(value, th.nn.Module) else tensor:
            if not th.nn.parameter.is_lazy(weights) and not weights.isfinite().all():
                raise NonFiniteError(f"The weights {name} are not finite, so the model was not saved")


def states_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {path: one.detach() if th.is_tensor(one) else one.state_dict() for path, one in _within(attributes)}


def restore_states(attributes: Mapping[str, Any], states: Mapping[str, Any]) -> list[str]:
    """Undo :func:`states_of` in place, since an optimizer holds the very tensors. Returns the paths that are absent."""
    names = {path.partition(".")[0] for path in states}
    present, absent = dict(_within({name: attributes.get(name) for name in names})), []
    for path, state in states.items():
        if isinstance(own := present.get(path), th.Tensor):
            own.data = state.to(own.device)
        elif own is not None:
            own.load_state_dict(state)
        else:
            absent.append(path)
    return absent
