"""The classes that a file may name: the stock ones, and those that the program has already imported."""

import gc
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_softrl.storage.migrations import present_path

MappingT = TypeVar("MappingT", bound=Mapping[Any, Any])

_SB3 = "stable_baselines3"
# As prefix: (module, names). The prefixes and names are part of the file format; the modules are not.
_STOCK = {
    "policies": (f"{_SB3}.common.policies", "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy"),
    "recurrent": (
        "sb3_contrib.common.recurrent.policies",
        "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy RecurrentMultiInputActorCriticPolicy",
    ),
    "dqn": (f"{_SB3}.dqn.policies", "DQNPolicy CnnPolicy MultiInputPolicy"),
    "mixture": ("sb3_softrl.agent.mixture_policy", "MixturePolicy MixtureCnnPolicy MixtureMultiInputPolicy"),
    "gaussian": ("sb3_softrl.agent.gaussian_policy", "GaussianPolicy GaussianCnnPolicy GaussianMultiInputPolicy"),
    "layers": (f"{_SB3}.common.torch_layers", "FlattenExtractor NatureCNN CombinedExtractor"),
    "extractors": ("sb3_softrl.agent.extractors", "AnyImageCNN AnyImageCombinedExtractor"),
    "buffers": (f"{_SB3}.common.buffers", "RolloutBuffer DictRolloutBuffer ReplayBuffer DictReplayBuffer"),
    "her": (_SB3, "HerReplayBuffer"),
    "schedules": (f"{_SB3}.common.utils", "ConstantSchedule FloatSchedule LinearSchedule"),
    "noise": (f"{_SB3}.common.noise", "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise"),
    "tf_like": (f"{_SB3}.common.sb2_compat.rmsprop_tf_like", "RMSpropTFLike"),
    "optim": ("torch.optim", "Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop SGD"),
    "nn": (
        "torch.nn",
        "CELU ELU GELU Hardswish Hardtanh Identity LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus "
        "Softsign Tanh",
    ),
    "numpy": ("numpy", "float32 float64"),
}
# Any other class must extend one of these.
BASES = (th.nn.Module, th.optim.Optimizer, BaseBuffer, BaseAlgorithm)
# A class under one of these keys is called with arguments of the file's choice, so it must extend this very base.
_ROLES = {
    "policy_class": BasePolicy,
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": BaseBuffer,
    "rollout_buffer_class": BaseBuffer,
}


class NeedsCodeError(ValueError):
    """Part of a file can be read only by importing or running something on the file's word. The message says what."""


@cache
def stock_classes() -> dict[str, type]:
    return {
        f"{prefix}.{name}": getattr(import_module(module), name)
        for prefix, (module, names) in _STOCK.items()
        for name in names.split()
    }


def stock_name(cls: type) -> str:
    return next((name for name, stock in stock_classes().items() if stock is cls), "")


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _descendants(bases: Iterable[type]) -> Iterator[type]:
    for base in bases:
        yield base
        yield from _descendants(base.__subclasses__())


def find_class(path: str, bases: tuple[type, ...] = BASES, safe: bool = True) -> Any:
    """The class at ``"module:Class"``, which must extend one of ``bases``. Only ``safe=False`` imports its module."""
    path = present_path(path)
    module, _, name = path.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` would let a lazy module import.
    if found is None and "<locals>" in name:
        gc.collect()  # Each call of a function makes its classes anew.
        named = {cls for cls in _descendants(bases) if path_of(cls) == path}
        found = named.pop() if len(named) == 1 else None
    if found is None and not safe:
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise NeedsCodeError(f"names {path}, which cannot be imported ({error})") from None
    if found is None:
        raise NeedsCodeError(f"names {path}, which this program has not imported")
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise NeedsCodeError(f"names {path}, which is code")
    return found


def check_roles(entries: MappingT) -> MappingT:
    """Every mapping that is read from a file passes through this."""
    for key, value in entries.items():
        if key == ":serialized:":  # If SB3 saved this mapping again, it would take the entry for its own pickle.
            raise NeedsCodeError("holds a pickle")
        if isinstance(value, type) and not issubclass(value, _ROLES.get(key, object)):
            raise NeedsCodeError(f"gives {path_of(value)} as {key}, which must be a {_ROLES[key].__name__}")
    return entries


def check_attributes(cls: type, names: Iterable[str]) -> None:
    """An attribute with the name of a method would be called in its place."""
    for name in names:
        known = getattr(cls, name, None)
        if name.startswith("__") or (callable(known) and not isinstance(known, type)):
            raise NeedsCodeError(f"replaces {cls.__name__}.{name}")


def instance_of(cls: Any, attributes: dict[str, Any]) -> Any:
    """An object that is nothing but its attributes."""
    instance = object.__new__(cls)
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(attributes)
    else:
        vars(instance).update(attributes)
    return instance
