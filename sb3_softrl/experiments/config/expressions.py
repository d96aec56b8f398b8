"""Read the zoo's Python-like values, such as ``dict(activation_fn=nn.ReLU)``, without running them."""

import ast
import importlib
import pkgutil
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from sb3_softrl.experiments.errors import ExperimentError, blame_setting, closest, is_from_users_code

MAX_EXPRESSION_LENGTH = 10_000

# The names that rl_zoo3 has in scope when it evaluates such a string.
_SHORTHANDS = {
    "nn": "torch.nn",
    "th": "torch",
    "HerReplayBuffer": "stable_baselines3.HerReplayBuffer",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}
BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


class Name(str):
    """The dotted path of a class or function that has not been imported yet."""


def parse_expression(text: str) -> Any:
    """Read literals, lists, tuples, dicts, ``dict(...)`` and ``[64] * 2``. A dotted name becomes a :class:`Name`."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ExperimentError(f"an expression may have {MAX_EXPRESSION_LENGTH:,} characters, got {len(text):,}")
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except ExperimentError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ExperimentError(f"can't read {text[:200]!r}: {getattr(error, 'msg', error)}") from error


def parse_option(text: str) -> Any:
    """Read the value in a command line's ``key:value``. What is not a literal stays text."""
    try:
        value = parse_expression(text)
    except ExperimentError:
        return text
    return text if isinstance(value, Name) else value


def parse_options(text: str) -> list[Any]:
    """Read ``a,b,c`` as :func:`parse_option` reads each. A comma within brackets or quotes separates nothing."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, flags=re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth or not all(part.strip() for part in parts):
        raise ExperimentError(f"expected values with a comma and no space between them, got {text!r}")
    return [parse_option(part.strip()) for part in parts]


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(value=int() | float())):
            return ast.literal_eval(node)
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.BinOp(ast.List(elts=[ast.Constant() as item]), ast.Mult(), ast.Constant(value=int(n))) if n <= 100:
            return [_value(item)] * n
        case ast.Dict(keys=keys, values=values) if all(keys):
            return _mapping([(_value(key), value) for key, value in zip(keys, values, strict=True) if key])
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(k.arg for k in keywords):
            return _mapping([(keyword.arg, keyword.value) for keyword in keywords])
        case ast.Name(id=word) if word == "null" or word.lower() in BOOLEANS:
            return BOOLEANS.get(word.lower())
        case ast.Name() | ast.Attribute() if all(part.isidentifier() for part in ast.unparse(node).split(".")):
            return Name(_expand(ast.unparse(node)))
    raise ExperimentError(f"{ast.unparse(node)[:200]!r} is code; only literals, dict(...) and class names are read")


def _mapping(pairs: list[tuple[Any, ast.expr]]) -> dict[Any, Any]:
    result = {}
    for key, node in pairs:
        if key in result:
            raise ExperimentError(f"duplicate key {key!r}; keep one of the two")
        result[key] = _value(node)
    return result


def _expand(name: str) -> str:
    head, dot, rest = name.partition(".")
    return _SHORTHANDS.get(head, head) + dot + rest


def import_name(name: str) -> Any:
    """Import the class or function at a dotted path."""
    from sb3_softrl.storage.migrations import present_path  # It imports NumPy, which `softrl --help` does without.

    path = present_path(_expand(name.strip()))
    parent, _, last = path.rpartition(".")
    if not parent:
        raise ExperimentError(f"{name!r} needs its module in front, as in 'nn.ReLU' or 'my_package.{name}'")
    with blame_setting(f"can't import {name!r}", ImportError, AttributeError, ValueError, TypeError):
        try:
            owner = importlib.import_module(parent)
        except ModuleNotFoundError as error:
            if is_from_users_code(error):  # an import inside that module, which resolve_name would hide
                raise
            owner = pkgutil.resolve_name(parent)
    if not callable(getattr(owner, last, None)):
        match = closest(last, dir(owner))
        raise ExperimentError(
            f"{parent} has no class or function {last!r}" + (f"; did you mean {match!r}?" if match else "")
        )
    return getattr(owner, last)


def _holds_class(key: object) -> bool:
    return isinstance(key, str) and key.endswith(("_class", "_fn"))


def to_objects(value: Any, key: object = None) -> Any:
    """Copy ``value``, importing each :class:`Name` and each string under a key that ends in ``_class`` or ``_fn``."""
    if isinstance(value, Name) or (isinstance(value, str) and _holds_class(key)):
        return import_name(value)
    if isinstance(value, dict):
        return {k: to_objects(item, k) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(to_objects(item) for item in value)
    return value


def to_plain(value: Any, key: object = None) -> Any:
    """The inverse of :func:`to_objects`: copy ``value`` into data that YAML can hold."""
    if isinstance(value, Name):
        return str(value) if _holds_class(key) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {k: to_plain(item, k) for k, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, PurePath):
        return str(value)
    if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
        return to_plain(Name(f"{value.__module__}.{value.__qualname__}"), key)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ExperimentError(f"{key}: {value!r} can't be written to a config; give plain data or an importable class")


def names_in(value: Any, key: object = None) -> list[str]:
    """List what :func:`to_objects` would import."""
    if isinstance(value, Name) or (isinstance(value, str) and _holds_class(key)):
        return [value]
    if isinstance(value, dict):
        return [name for k, item in value.items() for name in names_in(item, k)]
    if isinstance(value, list | tuple):
        return [name for item in value for name in names_in(item)]
    return []
