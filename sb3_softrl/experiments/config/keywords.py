"""Check keyword arguments from a config against the signature that will receive them."""

import collections.abc
import inspect
import re
import types
import typing
from dataclasses import dataclass
from typing import Any

from sb3_softrl.experiments.config.expressions import BOOLEANS
from sb3_softrl.experiments.errors import ExperimentError, closest, suggestion

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SCALARS = {float: "a number", int: "a whole number", bool: "true or false"}
CALLABLE: Any = collections.abc.Callable


@dataclass(frozen=True)
class Keywords:
    """
    The keyword arguments of a class or function.

    :param kinds: For each argument, the types it takes; empty where nothing says.
    :param is_open: Whether it has ``**kwargs``, and so may take names that are not listed.
    """

    kinds: dict[str, set[Any]]
    is_open: bool = False

    @classmethod
    def of(cls, target: Any, passes_on: bool = False) -> "Keywords":
        """
        Read ``target``'s signature, following ``**kwargs`` into its base classes.

        :param passes_on: The class hands all its ``**kwargs`` to its base, as an algorithm does. An env may keep some.
        """
        chain = constructors(target) if isinstance(target, type) else [target]
        kinds: dict[str, set[Any]] = {}
        for function in chain:
            for parameter in inspect.signature(function).parameters.values():
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    kinds.setdefault(parameter.name, _kinds(parameter, function))
        is_open = any(map(_takes_kwargs, chain[-1:] if passes_on else chain))
        return cls({name: kind for name, kind in kinds.items() if name != "self" and name[0] != "_"}, is_open)

    def check_name(self, name: object) -> None:
        """Refuse an unknown name. Where ``**kwargs`` might take it, refuse it only if it looks like a slip."""
        if name in self.kinds:
            return
        if not isinstance(name, str) or not self.is_open or closest(name, self.kinds, cutoff=0.85):
            hint = suggestion(name, self.kinds) if self.kinds else "it takes none"
            raise ExperimentError(f"unknown key {name!r}; {hint}")

    def fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check the names, and convert each value that is only spelled as another type."""
        for name, value in arguments.items():
            self.check_name(name)
            if isinstance(value, bool) and self.kinds.get(name, set()) - {type(None)} == {str}:
                raise ExperimentError(f"{name} takes text, got {value}; put yes, no, on or off in quotes")
        return {name: convert(value, self.kinds.get(name, set())) for name, value in arguments.items()}


def _takes_kwargs(function: Any) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(function).parameters.values())


def constructors(cls: type) -> list[Any]:
    """The ``__init__`` of ``cls``, and those of its bases as far as ``**kwargs`` reaches."""
    chain = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    closed = [index for index, function in enumerate(chain) if not _takes_kwargs(function)]
    return chain[: closed[0] + 1] if closed else chain


def _kinds(parameter: inspect.Parameter, function: Any) -> set[Any]:
    if parameter.annotation is parameter.empty:
        return {type(parameter.default), object} if type(parameter.default) in _SCALARS else set()
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["value"]
    except (NameError, TypeError, AttributeError):  # a name that is imported for type checkers only
        return set()
    return _flatten(hint)


def _flatten(hint: Any) -> set[Any]:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(_flatten, typing.get_args(hint)))
    if origin is typing.Literal:
        return {type(option) for option in typing.get_args(hint)}
    return {origin or hint}


def to_number(value: Any) -> Any:
    """Turn ``"64"`` and ``"1e-3"`` into numbers, inside lists and dicts too. Other text stays."""
    if isinstance(value, dict):
        return {key: to_number(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(to_number(item) for item in value)
    if type(value) is str and _NUMBER.fullmatch(text := value.strip()):
        text = text.replace("_", "")
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value


def convert(value: Any, kinds: set[Any]) -> Any:
    """Give ``value`` one of the types in ``kinds``, if that loses nothing."""
    if type(value) is str:
        if bool in kinds and str not in kinds and value.strip().lower() in BOOLEANS:
            return BOOLEANS[value.strip().lower()]
        if type(None) in kinds and value in ("None", "null"):
            return None
        if kinds & {int, float}:
            value = to_number(value)
    if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
        return int(value)
    if type(value) is int and value in (0, 1) and kinds - {type(None)} == {bool}:
        return bool(value)
    if isinstance(value, list) and tuple in kinds and list not in kinds:
        return tuple(value)
    return value


def check_scalar(name: str, value: Any, kinds: set[Any]) -> None:
    """Where ``kinds`` allows only numbers or booleans, refuse anything else."""
    if not kinds <= {*_SCALARS, type(None), CALLABLE} or not kinds & set(_SCALARS):
        return
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        expected = next(text for kind, text in _SCALARS.items() if kind in kinds)
        raise ExperimentError(f"{name} must be {expected}, got {value!r}")
